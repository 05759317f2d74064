"""A job's status: what status.json, the ledger and ``spoolctl status --json`` all hold."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from spooler.model.checkout import Git
from spooler.model.errors import SpoolError
from spooler.model.options import DEFAULT_GRACE, Options
from spooler.model.states import ReasonCode, State
from spooler.model.target import Key
from spooler.model.units import format_duration, format_size, plural

FORMAT = 1
ATTEMPT_KEYS = "attempt", "state", "reason", "reason_code", "exit_code", "signal", "started"
EARLIER_ATTEMPTS = 20
"""How many a status keeps, since it is written at every change. The job's history has them all."""


class Request(NamedTuple):
    """The resources that a job asks for. A limit of None means that it has none."""

    cpus: int = 1
    mem: int | None = None
    gpus: int = 0
    time: float | None = None
    gpu_mem: int | None = None
    """The memory that it needs on each card, if it shares its cards. It is in JSON only where it is set."""

    @classmethod
    def as_written(cls, options: Options) -> "Request":
        """What these options ask for, without this machine's defaults."""
        cpus = 1 if options.cpus is None else options.cpus
        return cls(cpus, options.mem, options.gpus or int(bool(options.gpu_mem)), options.time, options.gpu_mem)

    @property
    def cards_in_words(self) -> str:
        cards = plural(self.gpus, "GPU")
        return f"{format_size(self.gpu_mem)} on {cards}" if self.gpu_mem else cards

    def __str__(self) -> str:
        parts = (
            plural(self.cpus, "CPU"),
            self.mem and f"{format_size(self.mem)} of memory",
            self.gpus and self.cards_in_words,
            self.time and f"up to {format_duration(self.time)}",
        )
        return ", ".join(str(part) for part in parts if part)


_RELAY = Request(cpus=0, mem=256 << 20)
"""What a job that runs on other machines books here, for the process that relays it."""


class Allocation(NamedTuple):
    """The cores and the cards that a running attempt was given, by number."""

    cpus: tuple[int, ...] = ()
    gpus: tuple[int, ...] = ()


class Usage(NamedTuple):
    """What an attempt has used, where that was measured."""

    cpu_seconds: float | None = None
    peak_mem: int | None = None
    gpu_busy: float | None = None
    """The mean load of its cards, from 0 to 1."""
    peak_gpu_mem: int | None = None
    """The most memory that it had on any one card."""
    gpu_sampled: float | None = None
    """How many seconds ``gpu_busy`` is the mean of. It is in the ledger, never in JSON."""

    def plus(self, other: "Usage") -> "Usage":
        """What a sweep has used after one more attempt of one of its tasks."""
        cpu_seconds = round((self.cpu_seconds or 0) + (other.cpu_seconds or 0), 3)
        total = self._replace(cpu_seconds=cpu_seconds, peak_mem=max(self.peak_mem or 0, other.peak_mem or 0) or None)
        if other.peak_gpu_mem is not None:
            total = total._replace(peak_gpu_mem=max(self.peak_gpu_mem or 0, other.peak_gpu_mem))
        if other.gpu_busy is not None:
            loads = [(each.gpu_busy, each.gpu_sampled or 1) for each in (self, other) if each.gpu_busy is not None]
            seconds = sum(span for _, span in loads)
            total = total._replace(gpu_busy=sum(busy * span for busy, span in loads) / seconds, gpu_sampled=seconds)
        return total

    def to_json(self, has_gpus: bool) -> dict[str, Any]:
        data = {"cpu_seconds": self.cpu_seconds, "peak_mem": self.peak_mem}
        if has_gpus:
            data |= {"gpu_busy": self.gpu_busy and round(self.gpu_busy, 3), "peak_gpu_mem": self.peak_gpu_mem}
        return data


class Status(NamedTuple):
    """All that is shown of a job, a sweep or a task. Only ``events.transition`` changes its state.

    The ledger keeps the values in this order, so a new field goes last. Other users do not see a new field unless it
    is added to ``_PUBLIC_FIELDS``.
    """

    id: int
    """The job's id. It is 0 for a drop that has not been accepted, which JSON shows as null."""
    name: str
    user: str
    state: State
    reason: str
    reason_code: str
    """A ``ReasonCode``, or one that a later release has added. Compare it with ``==``."""
    exit_code: int | None = None
    signal: int | None = None
    attempt: int = 1
    submitted: str | None = None
    started: str | None = None
    ended: str | None = None
    request: Request = Request()
    allocation: Allocation = Allocation()
    usage: Usage = Usage()
    drop: str = ""
    """The name in the inbox: a ticket, if a client made the drop."""
    kind: str | None = None
    command: tuple[str, ...] | str | None = None
    notes: tuple[str, ...] = ()
    grace: float = DEFAULT_GRACE
    priority: int = 0
    after: tuple[int | str, ...] = ()
    after_any: tuple[int | str, ...] = ()
    retries_left: int = 0
    retry_at: str | None = None
    tasks: Mapping[str, int] | None = None
    """How many of a sweep's tasks are in each state. From here on, a field is in JSON only where it is set."""
    at_once: int | None = None
    task: int | None = None
    """A task's number. Its ``id`` is that of its sweep."""
    inputs: Mapping[str, str] | None = None
    pool: tuple[str, int] | None = None
    """A name that the jobs of one executor share, and how many of them may run at once."""
    dask: str | None = None
    task_directory: Sequence[str] | None = None
    """The fields of a ``Directory``, for a sweep whose ``cwd`` has placeholders. It is in the ledger, never in JSON."""
    cwd: str | None = None
    """The directory that it runs in. A job that an earlier release accepted has none."""
    locked_by: str | None = None
    """The admin who held or killed another user's job. Only an admin can then release or retry it."""
    preemptible: bool | None = None
    """True if it gives way to other jobs, and otherwise None."""
    begin: str | None = None
    """The time before which it does not start."""
    updated: Mapping[str, str] | None = None
    """For each option that ``spoolctl update`` has set, when it last did."""
    renamed_from: str | None = None
    """The name that it had before the last change. Its folder has that name until just after the commit."""
    requeues_left: int | None = None
    """How many more attempts the ``requeue`` option allows, if the job has it."""
    earlier_attempts: Sequence[dict[str, object]] | None = None
    """The latest of them, from ``attempt_json``. JSON has them as ``attempts``, followed by the present one."""
    git: Git | None = None
    """The checkout that it was submitted from, as that was then."""
    snapshot: str | None = None
    """The top folder of the project, if the job runs in a copy of it."""
    notify_on: Sequence[str] | None = None
    """When a message is sent, if the job has ``notify``. The URLs are secrets, and are never in a status."""
    on_end: str | None = None
    interactive: bool | None = None
    """True for a job of ``spoolctl run``, and otherwise None."""
    slurm: Mapping[str, Any] | None = None
    """For a script with ``#SBATCH`` lines, the fields of a ``SlurmJob``."""
    task_ids: Sequence[int] | None = None
    """For an array with ``#SBATCH`` lines and for its tasks, the fields of ``slurm_ids.TaskIds``."""
    growing: bool | None = None
    """True for a sweep with ``chunksize = "auto"`` that may still get more tasks, and otherwise None."""

    @property
    def booking(self) -> Request:
        """The resources that it reserves on this machine while it runs."""
        return _RELAY if self.dask else self.request

    @property
    def usage_here(self) -> Usage:
        """What it has used of this machine. That is nothing if it runs on other machines."""
        return Usage(cpu_seconds=0.0) if self.dask else self.usage

    @property
    def groups(self) -> tuple[int | str, ...]:
        """The groups that it counts in while it runs: those in ``caps``, and then its ``backend_group``."""
        capped = tuple(self.caps) if self.at_once or self.pool else ()
        return (*capped, group) if (group := self.backend_group) else capped

    @property
    def backend_group(self) -> str | None:
        """A name shared by the jobs that ask the same of the same remote cluster, which has room for only so many."""
        return self.dask and f"{self.dask} {self.request}"

    @property
    def caps(self) -> dict[int | str, int]:
        """How many may run at once in each group that it belongs to: its sweep, by id, and its pool, by name."""
        caps: dict[int | str, int] = {self.id: self.at_once} if self.at_once else {}
        return caps | ({self.pool[0]: self.pool[1]} if self.pool else {})

    @property
    def key(self) -> Key:
        return Key(self.id) if self.task is None else Key(self.id, self.task)

    @property
    def dependencies(self) -> dict[Key, bool]:
        """The jobs that it comes after, and whether each must complete."""
        return dict.fromkeys(map(Key.of, self.after_any), False) | dict.fromkeys(map(Key.of, self.after), True)

    @property
    def has_held(self) -> bool:
        """Whether it is held, or is a sweep with a held task."""
        return State.HELD in (self.tasks or [self.state])

    @property
    def was_withdrawn(self) -> bool:
        """Whether it was killed while still in the inbox. The intake then stamps it submitted and ended at once."""
        return self.reason_code == ReasonCode.CANCELLED and self.ended == self.submitted and not self.started

    @property
    def is_redacted(self) -> bool:
        """Whether it came from ``public``, which leaves out the drop's name that every job has."""
        return not self.drop

    def public(self) -> "Status":
        """What other users may know: who, what resources and how long, but nothing that tells what it does."""
        is_final = self.state.is_final
        has_public_reason = self.reason_code in _PUBLIC_REASONS and not is_final and not self.dask
        return Status(
            name="-",
            reason=self.reason if has_public_reason else self.state.value,
            reason_code=self.state.value if is_final else self.reason_code,
            dask=self.dask and "-",
            **{name: getattr(self, name) for name in _PUBLIC_FIELDS},
        )

    def encode(self) -> str:
        """The text of status.json."""
        return json.dumps(self.to_json())

    def pack(self) -> str:
        """The text that the ledger keeps: a JSON list of the values."""
        return _pack(self)

    @classmethod
    def unpack(cls, values: list[Any]) -> "Status":
        """The reverse of ``pack``, from the parsed list, which it changes.

        Values that many jobs have alike are shared between them, since the daemon may hold a hundred thousand.
        """
        alike = _unpacked(values[_KIND], values[_GRACE], *values[_USER_TO_CODE], *values[_REQUEST])
        values[_USER_TO_CODE], values[_REQUEST], values[_KIND], values[_GRACE] = alike
        (cpus, gpus), usage = values[_ALLOCATION], values[_USAGE]
        values[_ALLOCATION] = Allocation(tuple(cpus), tuple(gpus)) if cpus or gpus else _NO_ALLOCATION
        values[_USAGE] = _NO_USAGE if usage.count(None) == len(usage) else Usage(*usage)
        for index in _TUPLES:
            if type(values[index]) is list:
                values[index] = tuple(values[index])
        if len(values) > _CWD:
            values[_CWD] = shared_text(values[_CWD])
        if len(values) > _GIT and values[_GIT]:
            values[_GIT] = Git.checked(*values[_GIT])
        return tuple.__new__(cls, values) if len(values) == len(cls._fields) else cls(*values)

    def to_json(self) -> dict[str, Any]:
        data = {"format": FORMAT, **self._asdict(), "id": self.id or None}
        del data["task_directory"]
        request, allocation = self.request, self.allocation
        data["request"] = {"cpus": request.cpus, "mem": request.mem, "gpus": request.gpus, "time": request.time}
        data["request"] |= {"gpu_mem": request.gpu_mem} if request.gpu_mem else {}
        data["allocation"] = {"cpus": allocation.cpus, "gpus": allocation.gpus}
        data["usage"] = self.usage.to_json(has_gpus=bool(self.booking.gpus))
        data["pool"] = self.pool and {"name": self.pool[0], "at_once": self.pool[1]}
        data["git"] = self.git and self.git._asdict()
        for name in _ONLY_IF_SET:
            if data[name] is None:
                del data[name]
        if data.pop("earlier_attempts", None):
            data["attempts"] = self.attempts_json()
        return data

    def attempts_json(self) -> list[dict[str, Any]]:
        """The earlier attempts that it keeps, and the present one if that has started."""
        return [*(self.earlier_attempts or ()), *([self.attempt_json()] if self.started else ())]

    def attempt_json(self) -> dict[str, Any]:
        """The present attempt, as an item of ``attempts``."""
        usage = self.usage.to_json(has_gpus=bool(self.booking.gpus))
        return {key: getattr(self, key) for key in ATTEMPT_KEYS} | {"ended": self.ended, "usage": usage}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Status":
        """Fields that a later release added are passed over; those that an earlier one lacked take their defaults."""
        if data["format"] > FORMAT:
            raise SpoolError(
                f"job {data.get('id')} has a status of format {data['format']}; upgrade Spooler to read it"
            )
        known = {**cls._field_defaults, **data, "id": data["id"] or 0, "task_directory": None}
        request, allocation, usage = data["request"], data["allocation"], data["usage"]
        known["request"] = [*_asked(request), request.get("gpu_mem")]
        known["allocation"] = allocation["cpus"], allocation["gpus"]
        known["usage"] = [usage["cpu_seconds"], usage["peak_mem"], usage.get("gpu_busy"), usage.get("peak_gpu_mem")]
        known["pool"] = (pool := known["pool"]) and (pool["name"], pool["at_once"])
        known["git"] = (git := known["git"]) and (git["commit"], git["branch"], git["dirty"])
        earlier = [each for each in data.get("attempts") or () if each["attempt"] < data["attempt"]]
        known["earlier_attempts"] = earlier or None
        return cls.unpack(list(_in_order(known)))


_PUBLIC_FIELDS = (
    *("id", "task", "user", "state", "attempt", "submitted", "started", "ended"),
    *("request", "allocation", "usage", "grace", "priority", "tasks", "at_once", "pool"),
    *("after", "after_any", "retries_left", "retry_at", "preemptible"),
    *("begin", "task_ids", "growing"),
)
"""The fields of a job that other users may see."""
_PUBLIC_REASONS = frozenset(
    {
        *(ReasonCode.QUEUE, ReasonCode.CPUS, ReasonCode.MEM, ReasonCode.GPUS, ReasonCode.JOB_LIMIT),
        *(ReasonCode.USER_CAP, ReasonCode.ACCOUNT, ReasonCode.AT_ONCE, ReasonCode.RESERVED, ReasonCode.TOO_LARGE),
        *(ReasonCode.BEGIN, ReasonCode.MAINTENANCE, ReasonCode.PREEMPTING),
        *(ReasonCode.PAUSED, ReasonCode.DISK, ReasonCode.HELD, ReasonCode.REBUILT),
        *(ReasonCode.RUNNING, ReasonCode.STOPPING, ReasonCode.LAUNCHER_DIED, ReasonCode.UNKILLABLE),
        *(ReasonCode.GPU_IDLE, ReasonCode.PREEMPTED, ReasonCode.REQUEUED),
    }
)
"""The codes of a live job whose reason other users may read, since it quotes nothing of the job's own."""

_index = Status._fields.index
_ONLY_IF_SET = tuple(name for name in Status._fields[_index("tasks") :] if name != "task_directory")
_CWD, _GIT = _index("cwd"), _index("git")
_USER_TO_CODE = slice(_index("user"), _index("reason_code") + 1)
_REQUEST, _ALLOCATION, _USAGE, _KIND, _GRACE = map(_index, ("request", "allocation", "usage", "kind", "grace"))
_TUPLES = tuple(map(_index, ("command", "notes", "after", "after_any", "pool")))
_NO_ALLOCATION, _NO_USAGE = Allocation(), Usage()
_in_order, _asked = itemgetter(*Status._fields), itemgetter("cpus", "mem", "gpus", "time")
_pack = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@lru_cache(maxsize=256, typed=True)
def _unpacked(kind: str | None, grace: float, user: str, state: str, reason: str, code: str, *request: Any) -> Any:
    return (user, State(state), reason, code), Request(*request), kind, grace


@lru_cache(maxsize=1024)
def shared_text(text: str | None) -> str | None:
    """Returns one object for equal texts. ``sys.intern`` would keep each of them for ever under Python 3.12."""
    return text


def incomplete(drop: str, user: str, reason_code: str, reason: str) -> Status:
    """The status of a drop that has not been accepted yet."""
    return Status(0, drop, user, State.INCOMPLETE, reason, reason_code, drop=drop)


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.now(timezone.utc) if seconds is None else datetime.fromtimestamp(seconds, timezone.utc)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def seconds_of(stamp: str) -> float:
    """Parses an ISO 8601 time, which is local unless it has an offset. Python 3.10 does not read "Z" by itself."""
    return datetime.fromisoformat(stamp.replace("Z", "+00:00")).timestamp()
