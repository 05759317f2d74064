"""Works out from NVML's lists what each job uses of a card, and what is used from outside the queue."""

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from spooler.host import processes
from spooler.host.gpus import Card
from spooler.model.settings import Settings
from spooler.model.states import ReasonCode
from spooler.model.status import Status
from spooler.model.target import Key

_NAME_LENGTH = 15  # the kernel cuts a program's name there
_MPS_SERVER = "nvidia-cuda-mps-server"[:_NAME_LENGTH]
_MOST_UNEXPLAINED = 50  # percent; much, since a card's load and its processes' are measured over different times


class GpuSample(NamedTuple):
    """What a job was using of one card, or of all its cards, at one look. None means that NVML does not tell."""

    busy: float | None
    """From 0 to 1. For several cards it is their mean."""
    mem: int | None
    """For several cards, the most on any one."""

    @classmethod
    def of_all(cls, samples: Sequence["GpuSample"]) -> "GpuSample":
        loads = [sample.busy for sample in samples if sample.busy is not None]
        sizes = [sample.mem for sample in samples if sample.mem is not None]
        return cls(sum(loads) / len(loads) if len(loads) == len(samples) else None, max(sizes, default=None))


class CardUsers:
    """The processes on one card, sorted into those of the jobs that were given it and the outsiders.

    A job's process is an outsider too on a card that the job does not have.
    """

    def __init__(
        self,
        card: Card,
        given: Sequence[Status],
        jobs_by_pid: Mapping[int, Status],
        settings: Settings,
        name_of: Callable[[int], str] = processes.name_of,
    ) -> None:
        self._card = card
        self._given = given
        self._jobs_by_pid = jobs_by_pid
        self._small = settings.gpus_small_context
        self._sizes = dict(card.graphics) | dict(card.mps_clients) | dict(card.processes)  # one may be in two lists
        keys = {job.key for job in given}
        self._owners = {pid: job.key for pid in self._sizes if (job := jobs_by_pid.get(pid)) and job.key in keys}
        names = {pid: name_of(pid) for pid in self._sizes}
        self._mps_servers = {pid for pid, name in names.items() if name == _MPS_SERVER}
        for pid in self._mps_servers:
            self._sizes[pid] = max(0, self._sizes[pid] - self._explained_under_mps(self._owners.get(pid)))
        self._outside = {pid: size for pid, size in self._sizes.items() if pid not in self._owners}
        ignored = {name[:_NAME_LENGTH] for name in settings.gpus_ignored_programs}
        computing = {pid for pid, _ in (*card.processes, *card.mps_clients)}
        self._computing_outside = {pid for pid in computing & self._outside.keys() if names[pid] not in ignored}
        self._may_work_for_jobs = self._computing_outside | self._mps_servers
        """The processes that may compute for a job that they are not in, as an MPS server or a container does."""

    def _explained_under_mps(self, started_by: Key | None) -> int:
        """How much of an MPS server's memory may be that of its clients, which some drivers charge to the server.

        Where the driver does not list the clients, the jobs that have the card are taken to use what they booked.
        The rest stays with the job that started the server, if one did.
        """
        if self._card.mps_clients:
            return sum(size for _, size in self._card.mps_clients)
        return sum(job.booking.gpu_mem or self._card.size for job in self._given if job.key != started_by)

    @property
    def outside_mem(self) -> int:
        return sum(self._outside.values())

    @property
    def holder(self) -> str | None:
        """The largest of the outsiders that compute, unless all of them together are small."""
        sizes = {pid: self._outside[pid] for pid in self._computing_outside}
        unknown = sorted(pid for pid, size in sizes.items() if not size and pid not in self._mps_servers)
        if not unknown and sum(sizes.values()) <= self._small:
            return None
        pid = unknown[0] if unknown else max(sorted(sizes), key=sizes.__getitem__)
        if not (job := self._jobs_by_pid.get(pid)):
            clients = "a client of " if pid in self._mps_servers else ""
            return f"{clients}{processes.describe(pid)}, outside the queue"
        has_lent = job.reason_code == ReasonCode.DISK and self._card.index in job.allocation.gpus
        return f"job {job.key}, which {'waits for room on the disk' if has_lent else 'was not given it'}"

    def samples(self) -> dict[Key, GpuSample]:
        """What each of the jobs that have the card is using of it."""
        if self._card.trouble:
            return {job.key: GpuSample(None, None) for job in self._given}
        sizes = Counter[Key]()
        for pid, key in self._owners.items():
            sizes[key] += self._sizes[pid]
        return {job.key: GpuSample(self._busy(job), self._mem(job, sizes)) for job in self._given}

    def _mem(self, job: Status, sizes: Mapping[Key, int]) -> int | None:
        if job.key in sizes:
            return sizes[job.key] or None
        is_hidden = self._may_work_for_jobs or (self._card.busy and not self._sizes)
        return None if is_hidden else 0

    def _busy(self, job: Status) -> float | None:
        """The job's own part of the card's load where that can be told, and never 0 for a job that may be working."""
        card, own = self._card, {pid for pid, key in self._owners.items() if key == job.key}
        own_load = min(1.0, self._load_of(own) / 100)
        if card.busy == 0:  # that is of the last second at most, while the processes' loads go back to the last look
            return own_load
        whole_card = None if card.busy is None else card.busy / 100
        if not self._may_work_for_jobs:
            if self._owners and not own:
                return 0.0
            if own and own == self._sizes.keys():
                return whole_card
            if not card.mps_clients and (own_load or self._is_load_explained()):
                return own_load
        return whole_card if len(self._given) == 1 else None

    def _load_of(self, pids: Container[int]) -> float:
        return sum(load for pid, load in self._card.loads or () if pid in pids)

    def _is_load_explained(self) -> bool:
        """Whether the listed processes account for the card's load, so that one with no sample has been idle.

        A driver that has no samples says the same as one whose processes did nothing.
        """
        listed = self._load_of(self._sizes)
        return listed > 0 and (self._card.busy or 0) - listed <= _MOST_UNEXPLAINED
