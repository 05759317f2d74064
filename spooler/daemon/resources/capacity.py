"""What the spool has to give out: the settings, or else what the machine has."""

import math
import time
from dataclasses import replace

from spooler.daemon.resources import visible_devices
from spooler.daemon.resources.gpu_inventory import GpuInventory
from spooler.daemon.scheduling.bookings import Capacity, why_too_large
from spooler.daemon.scheduling.turn import over_cap
from spooler.daemon.scheduling.waits import Wait
from spooler.daemon.spool_kinds import kind_of
from spooler.host import machine
from spooler.model.errors import SpoolError
from spooler.model.layout import Layout
from spooler.model.options import Options
from spooler.model.settings import Settings
from spooler.model.states import ReasonCode
from spooler.model.status import Request, Status
from spooler.model.units import format_duration, format_size

_DETECT_EVERY = 2.0
_LEAST_GPU_WEIGHT = 4
_WHOLE_MACHINE = 1000  # in the units of oom_score_adj, which is also its highest value


class Resources:
    """Knows the spool's capacity and current settings, and turns a job's options into a request."""

    def __init__(self, layout: Layout, settings: Settings, cards: GpuInventory) -> None:
        self.settings = settings
        self.cards = cards
        self.paused_cards: dict[int, str] = {}
        """The reason for each paused card, by its index."""
        self._layout = layout
        self._detect()

    def _detect(self) -> None:
        self._detected = Capacity(machine.usable_cpus(), machine.cores_idle_first(), machine.usable_memory())
        self._detected_at = time.monotonic()

    def capacity(self) -> Capacity:
        if time.monotonic() - self._detected_at > _DETECT_EVERY:
            self._detect()
        settings, found = self.settings, self._detected
        cards = self.cards.chosen(settings.capacity_gpus)
        if settings.capacity_gpu_mem:
            cards = tuple(card if card.mem else replace(card, size_setting=settings.capacity_gpu_mem) for card in cards)
        if self.paused_cards:
            cards = tuple(replace(card, pause=self.paused_cards.get(card.index)) for card in cards)
        cpus = settings.capacity_cpus or found.cpus
        gpu_weight = settings.shares_gpu_weight or max(_LEAST_GPU_WEIGHT, cpus / max(1, len(cards)))
        return Capacity(cpus, found.cores, settings.capacity_mem or found.mem, cards, gpu_weight)

    def visible_devices_warning(self) -> str | None:
        return visible_devices.warning_on_daemons(self.capacity().cards, self.settings, self._layout.settings)

    def most_cpus(self, user: str) -> int:
        """All the CPUs that one user may have."""
        cpus = self.capacity().cpus
        return min(cpus, self.settings.limits_of(user).cpus or cpus)

    def resolve(self, options: Options, job: Status) -> Request:
        """What a job with these options books."""
        capacity, limits = self.capacity(), self.settings.limits_of(job.user)
        if options.gpu_mem and options.gpus == 0:
            raise SpoolError("gpu_mem is given, but gpus is 0")
        gpus = options.gpus or int(bool(options.gpu_mem))
        cpus = 1 if options.cpus is None else options.cpus
        if gpus and options.cpus is None and capacity.cards:
            each = self.settings.capacity_cpus_per_gpu
            each = max(1, capacity.cpus // len(capacity.cards) // 2) if each is None else each
            if options.gpu_mem:  # a part of a card comes with that part of its CPUs
                each = math.ceil(each * options.gpu_mem / max(options.gpu_mem, *(c.size for c in capacity.cards)))
            cpus = min(gpus * each, self.most_cpus(job.user))
        mem = options.mem or limits.mem_for(capacity.mem)
        return Request(cpus, mem, gpus, options.time or limits.time_for(job.interactive), options.gpu_mem)

    def why_too_large(self, job: Status) -> str | None:
        request, capacity, limits = job.booking, self.capacity(), self.settings.limits_of(job.user)
        if reason := why_too_large(request, capacity):
            no_nvml = self.cards.no_nvml
            return f"{reason} ({no_nvml})" if request.gpus and no_nvml and not capacity.cards else reason
        if request.mem and limits.max_mem and request.mem > limits.max_mem:
            return f"asks for {format_size(request.mem)} of memory, and a job may have {format_size(limits.max_mem)}"
        if request.time and limits.max_time and request.time > limits.max_time:
            return f"asks for {format_duration(request.time)}, and a job may have {format_duration(limits.max_time)}"
        return over_cap(job, limits)

    def oom_score(self, booked: int | None) -> int:
        """The ``oom_score_adj`` of a job, which decides who is killed when the machine runs out of memory.

        The kernel adds to it each process's thousandths of the memory, and kills the process with the highest sum. For
        a job within its booking, that sum stays below the score of a job that booked nothing, however small the
        processes of that one are. Every job has more than a launcher, the daemon or a login.
        """
        if not booked:
            return _WHOLE_MACHINE
        total = min(self._detected.mem, self.settings.capacity_mem or self._detected.mem)
        return max(1, min(_WHOLE_MACHINE // 2, _WHOLE_MACHINE - math.ceil(_WHOLE_MACHINE * booked / total)))

    def lack_of_disk(self) -> Wait | None:
        least = self.settings.limits_min_free_disk
        for folder in (kind_of(self.settings).output_folder(self._layout), self._layout.state):
            try:
                if machine.free_disk(folder) < least:
                    return Wait(
                        ReasonCode.DISK, f"waiting for disk space: less than {format_size(least)} is free in {folder}"
                    )
            except (FileNotFoundError, NotADirectoryError):
                continue
        return None
