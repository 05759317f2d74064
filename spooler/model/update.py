"""What ``spoolctl update`` can change of a job: it parses such a change, and finds each option's value in a status."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from spooler.model import moment
from spooler.model.errors import SpoolError, quote
from spooler.model.options import Options, find_option, parse_options
from spooler.model.status import Request, Status, seconds_of
from spooler.model.sweep import parse_array
from spooler.model.units import format_duration, format_size, parse_time_limit

RESOURCES = frozenset(Request._fields)
CARDS = frozenset({"gpus", "gpu_mem"})
"""The options that a job's default number of CPUs follows."""
UPDATABLE = ("name", "cpus", "mem", "gpus", "gpu_mem", "time", "priority", "array", "begin")


class Update(NamedTuple):
    """The new values of some options."""

    values: Mapping[str, Any]
    """The parsed values. None takes an option away, and ``array`` is the number of tasks that may run at once."""
    adds_time: bool = False
    """Whether the value of ``time``, which may then be negative, is added to each job's limit."""

    def only(self, keys: Collection[str]) -> "Update":
        return self._replace(values={key: value for key, value in self.values.items() if key in keys})

    def spelled(self) -> dict[str, Any]:
        """Plain values that ``parse_update`` reads back."""
        spelled = dict.fromkeys(self.values) | Options(**self.values).spelled()
        if at_once := self.values.get("array"):
            spelled["array"] = f"%{at_once}"
        if self.adds_time:
            spelled["time"] = f"{self.values['time']:+.3f}s"
        return spelled


def updatable(spelling: str) -> str:
    """The name of an option, if it can be updated. Otherwise it raises a SpoolError that says what to do."""
    if (key := find_option(spelling)) in UPDATABLE:
        return key
    if key == "hold":
        raise SpoolError("update does not hold or release a job; use spoolctl hold or spoolctl release")
    raise SpoolError(f"{key} cannot be changed, so submit the job anew; update changes {', '.join(UPDATABLE)}")


def parse_update(given: Mapping[str, object]) -> Update:
    """Parses options as a submit does, and fixes ``begin`` as of here and now."""
    if not (values := {updatable(spelling): value for spelling, value in given.items()}):
        raise SpoolError(f"nothing to change; give any of {', '.join(UPDATABLE)}")
    if "name" in values and values["name"] is None:
        raise SpoolError("a job cannot be without a name")
    removed = [key for key, value in values.items() if value is None or (value == "none" and key != "name")]
    added = _added_time(values.get("time"))
    options = parse_options({k: v for k, v in values.items() if k not in removed and not (added and k == "time")})
    parsed: dict[str, Any] = dict.fromkeys(removed) | options.given() | ({"time": added} if added else {})
    if options.begin:
        parsed["begin"] = moment.fixed(options.begin)
    if options.array:
        numbers, parsed["array"] = parse_array(options.array)
        if numbers:
            raise SpoolError("a sweep's tasks cannot be changed, only how many run at once; write --array %4 for 4")
    return Update(parsed, adds_time=bool(added))


def _added_time(value: object) -> float:
    """The seconds in ``+2h`` or ``-30m``, and 0 for any other value."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("+", "-")):
        return 0
    try:
        return parse_time_limit(text[1:]) * (1 if text[0] == "+" else -1)
    except ValueError:
        raise SpoolError(f"time = {quote(value)} is not a change of the limit; write +2h or -30m") from None


def value_in(job: Status, key: str) -> Any:
    """The value that an updatable option has for this job, in the form of ``Update.values``."""
    return getattr(job.request if key in RESOURCES else job, _field_of(key))


def fields_for(job: Status, values: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of the status that give the job these values."""
    request = job.request._replace(**{key: value for key, value in values.items() if key in RESOURCES})
    return {"request": request} | {_field_of(key): value for key, value in values.items() if key not in RESOURCES}


def _field_of(key: str) -> str:
    return "at_once" if key == "array" else key


def with_sweeps_updates(task: Status, ended: Status, sweep: Status) -> Status:
    """Gives a task that is queued again what was changed of its sweep while the task ran, or after it had ended.

    A limit that the retry itself has changed stays. ``ended`` is the task before that.
    """
    own = task.updated or {}
    if not (missed := {key: time for key, time in (sweep.updated or {}).items() if time > own.get(key, "")}):
        return task
    keys = {*missed, "cpus"} if CARDS & missed.keys() and "cpus" not in own else missed.keys()
    values = {key: value_in(sweep, key) for key in keys if value_in(task, key) == value_in(ended, key)}
    return task._replace(**fields_for(task, values), updated={**own, **missed})


def describe(before: Status, after: Status, asked: Collection[str]) -> str:
    """Says what an update has changed, as in "cpus from 1 to 4, time stays 2h"."""
    parts = []
    for key in UPDATABLE:
        old, new = value_in(before, key), value_in(after, key)
        if old != new:
            parts.append(f"{key} from {_in_words(key, old)} to {_in_words(key, new)}")
        elif key in asked:
            parts.append(f"{key} stays {_in_words(key, old)}")
    return ", ".join(parts)


def _in_words(key: str, value: Any) -> str:
    if value is None:
        return "none"
    if key == "time":  # days come with hours only, which would hide a change by minutes
        days, rest = divmod(value, 86400)
        return f"{days:.0f}d{format_duration(rest)}" if days and rest else format_duration(value)
    if key == "begin":
        return moment.format_moment(seconds_of(value))
    return format_size(value) if key.endswith("mem") else f"%{value}" if key == "array" else quote(value)
