"""A job's status: what status.json, the ledger and ``spoolctl status --json`` all hold."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from spooler.model.errors import SpoolError
from spooler.model.options import DEFAULT_GRACE
from spooler.model.states import MOVES, State
from spooler.model.target import Key
from spooler.model.units import format_duration, format_size, plural

FORMAT = 1
IN_LINE = "waiting for its turn"
"""The reason of a queued job that the scheduler has not spoken of."""
ON_HOLD = "held until spoolctl release"


class Request(NamedTuple):
    cpus: int = 1
    mem: int | None = None
    gpus: int = 0
    time: float | None = None
    gpu_mem: int | None = None
    """Of each card. In JSON only where it is set."""

    @property
    def cards_in_words(self) -> str:
        cards = plural(self.gpus, "GPU")
        return f"{format_size(self.gpu_mem)} on {cards}" if self.gpu_mem else cards

    def as_dask_resources(self) -> dict[str, int]:
        return {name: n for name, n in (("CPU", self.cpus), ("MEMORY", self.mem), ("GPU", self.gpus)) if n}

    def __str__(self) -> str:
        parts = (
            plural(self.cpus, "CPU"),
            self.mem and f"{format_size(self.mem)} of memory",
            self.gpus and self.cards_in_words,
            self.time and f"up to {format_duration(self.time)}",
        )
        return ", ".join(str(part) for part in parts if part)


_RELAY = Request(cpus=0, mem=256 << 20)


class Allocation(NamedTuple):
    cpus: tuple[int, ...] = ()
    gpus: tuple[int, ...] = ()


class Usage(NamedTuple):
    cpu_seconds: float | None = None
    peak_mem: int | None = None


class Status(NamedTuple):
    id: int
    """0 for a drop that has not been accepted, which JSON shows as null."""
    name: str
    user: str
    state: State
    reason: str
    reason_code: str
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
    """Of a sweep: how many are in each state. This and the fields below are in JSON only where they are set."""
    at_once: int | None = None
    task: int | None = None
    """Of a task, whose ``id`` is its sweep's."""
    inputs: Mapping[str, str] | None = None
    pool: tuple[str, int] | None = None
    """A name that the jobs of one executor share, and how many of them may run at once."""
    dask: str | None = None

    @property
    def booking(self) -> Request:
        """What it takes of this machine."""
        return _RELAY if self.dask else self.request

    @property
    def groups(self) -> tuple[int | str, ...]:
        """Those whose running jobs are counted: the ones in ``caps``, and those that ask the same of its cluster."""
        capped = tuple(self.caps) if self.at_once or self.pool else ()
        return (*capped, f"dask {self.dask} {self.request}") if self.dask else capped

    @property
    def caps(self) -> dict[int | str, int]:
        """How many may run at once in each group that it belongs to: its sweep, by id, and its pool, by name."""
        caps: dict[int | str, int] = {self.id: self.at_once} if self.at_once else {}
        return caps | ({self.pool[0]: self.pool[1]} if self.pool else {})

    @property
    def key(self) -> Key:
        return Key(self.id) if self.task is None else Key(self.id, self.task)

    @property
    def followed(self) -> dict[Key, bool]:
        """The jobs that it comes after, and whether each must complete."""
        return dict.fromkeys(map(Key.of, self.after_any), False) | dict.fromkeys(map(Key.of, self.after), True)

    def becomes(self, state: State, reason_code: str, reason: str, **changes: Any) -> "Status":
        if state not in MOVES.get(self.state, ()):
            raise AssertionError(f"job {self.key} cannot go from {self.state} to {state}")
        if state.is_final:
            changes["ended"] = changes.get("ended") or timestamp()
        return self._replace(state=state, reason_code=reason_code, reason=reason, **changes)

    def again(self, reason_code: str, reason: str, **changes: Any) -> "Status":
        """An ended job, queued once more. An attempt that never started does not use up a number."""
        unknown = dict.fromkeys(("exit_code", "signal", "started", "ended", "retry_at"))
        fresh = {"attempt": self.attempt + bool(self.started), "allocation": Allocation(), "usage": Usage()}
        return self.becomes(State.QUEUED, reason_code, reason, **unknown | fresh | changes)

    def public(self) -> "Status":
        """What other users may know: who, what resources and how long, but nothing that tells what it does."""
        is_telling = self.state.is_final or self.dask or self.reason_code in ("backoff", "dependency")
        reason = self.state.value if is_telling else self.reason
        code = self.state.value if self.state.is_final else self.reason_code
        hidden: dict[str, Any] = dict.fromkeys(("exit_code", "signal", "kind", "command", "inputs"))
        return self._replace(
            name="-", drop="", notes=(), reason=reason, reason_code=code, dask=self.dask and "-", **hidden
        )

    def encode(self) -> str:
        """As status.json holds it."""
        return json.dumps(self.to_json())

    def pack(self) -> str:
        """As the ledger holds it: the values alone, in the order of the fields, so a new field goes last."""
        return _pack(self)

    @classmethod
    def unpack(cls, values: list[Any]) -> "Status":
        """Uses up the list. What many jobs have alike is kept once, since the daemon may hold a hundred thousand."""
        alike = _unpacked(values[_KIND], values[_GRACE], *values[_STANDING], *values[_REQUEST])
        values[_STANDING], values[_REQUEST], values[_KIND], values[_GRACE] = alike
        (cpus, gpus), usage = values[_ALLOCATION], values[_USAGE]
        values[_ALLOCATION] = Allocation(tuple(cpus), tuple(gpus)) if cpus or gpus else _NO_ALLOCATION
        values[_USAGE] = _NO_USAGE if usage == [None, None] else Usage(*usage)
        for index in _TUPLES:
            if type(values[index]) is list:
                values[index] = tuple(values[index])
        return tuple.__new__(cls, values) if len(values) == len(cls._fields) else cls(*values)

    def to_json(self) -> dict[str, Any]:
        data = {"format": FORMAT, **self._asdict(), "id": self.id or None}
        request, allocation, usage = self.request, self.allocation, self.usage
        data["request"] = {"cpus": request.cpus, "mem": request.mem, "gpus": request.gpus, "time": request.time}
        data["request"] |= {"gpu_mem": request.gpu_mem} if request.gpu_mem else {}
        data["allocation"] = {"cpus": allocation.cpus, "gpus": allocation.gpus}
        data["usage"] = {"cpu_seconds": usage.cpu_seconds, "peak_mem": usage.peak_mem}
        data["pool"] = self.pool and {"name": self.pool[0], "at_once": self.pool[1]}
        for name in _ONLY_IF_SET:
            if data[name] is None:
                del data[name]
        return data

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Status":
        """Fields that a later release added are passed over; those that an earlier one lacked take their defaults."""
        if data["format"] > FORMAT:
            raise SpoolError(
                f"job {data.get('id')} has a status of format {data['format']}; upgrade Spooler to read it"
            )
        known = {**cls._field_defaults, **data, "id": data["id"] or 0}
        request, allocation, usage = data["request"], data["allocation"], data["usage"]
        known["request"] = [*_asked(request), request.get("gpu_mem")]
        known["allocation"] = allocation["cpus"], allocation["gpus"]
        known["usage"] = [usage["cpu_seconds"], usage["peak_mem"]]
        known["pool"] = (pool := known["pool"]) and (pool["name"], pool["at_once"])
        return cls.unpack(list(_in_order(known)))


_ONLY_IF_SET = Status._fields[Status._fields.index("tasks") :]
_place = Status._fields.index
_STANDING = slice(_place("user"), _place("reason_code") + 1)
_REQUEST, _ALLOCATION, _USAGE, _KIND, _GRACE = map(_place, ("request", "allocation", "usage", "kind", "grace"))
_TUPLES = tuple(map(_place, ("command", "notes", "after", "after_any", "pool")))
_NO_ALLOCATION, _NO_USAGE = Allocation(), Usage()
_in_order, _asked = itemgetter(*Status._fields), itemgetter("cpus", "mem", "gpus", "time")
_pack = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@lru_cache(maxsize=256, typed=True)
def _unpacked(kind: str | None, grace: float, user: str, state: str, reason: str, code: str, *request: Any) -> Any:
    return (user, State(state), reason, code), Request(*request), kind, grace


def incomplete(drop: str, user: str, reason_code: str, reason: str) -> Status:
    return Status(0, drop, user, State.INCOMPLETE, reason, reason_code, drop=drop)


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def seconds_of(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()
