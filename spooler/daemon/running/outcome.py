"""Works out from an attempt's record how it ended, with the cause in plain words. It does no I/O."""

import re
import signal
import time
from collections.abc import Sequence
from typing import Any

from spooler.executor import protocol
from spooler.executor.protocol import Ending, Record, Signalled, Stop, Verdict
from spooler.executor.system.output_span import Doubt
from spooler.model.events import Change, Event
from spooler.model.states import ReasonCode
from spooler.model.status import Status, Usage, seconds_of, timestamp
from spooler.model.units import format_duration, format_size, plural

_UNKNOWN_OUTCOME = (ReasonCode.WORKER_DIED, ReasonCode.RELAY_DIED)
_PYTHON_ERROR = re.compile(r"[\w.]*(Error|Exception)(: .*)?")


def conclude(status: Status, record: Record, rebooted: bool, seen: Usage, more_notes: Sequence[str] = ()) -> Change:
    """The change that ends the attempt. ``seen`` is what the daemon itself measured of the job."""
    ending = record.ending
    if not ending:
        ended = timestamp(min(record.gone.time, time.time()) if record.gone else None)
        known = {"usage": seen, "ended": ended, "notes": _with_notes(status, [*_output_notes(record), *more_notes])}
        return _without_ending(status, record, rebooted, seen)._replace(fields=known)
    ending = ending._replace(peak_mem=max(ending.peak_mem, seen.peak_mem or 0))
    fields: dict[str, Any] = {
        "exit_code": ending.exit_code,
        "signal": ending.signal,
        "ended": timestamp(min(max(ending.time, seconds_of(status.started or timestamp())), time.time())),
        "usage": seen._replace(
            cpu_seconds=ending.cpu_seconds if ending.peak_mem else None, peak_mem=ending.peak_mem or None
        ),
    }
    notes = [
        ending.leftovers and not ending.stopped and f"ended {plural(ending.leftovers, 'process')} that it left running",
        ending.forks_refused and "it reached the limit on processes and threads, and was refused more",
        ending.output_dropped and f"the oldest {format_size(ending.output_dropped)} of its output were rotated away",
        ending.output_unlogged and f"{format_size(ending.output_unlogged)} of its output could not be logged",
        *_output_notes(record),
        status.reason_code != ReasonCode.REQUEUED and _signal_note(status, ending, record.signalled),
        *more_notes,
    ]
    fields["notes"] = _with_notes(status, notes)
    if ending.stopped:
        change = _stopped(status, ending.stopped, record.stop, ending.peak_mem)
        if change.event is Event.TIME_OUT and record.signalled and record.signalled.began_stop:
            limit = format_duration(status.request.time or 0)
            change = change._replace(reason=f"stopped by its signal option ahead of its time limit of {limit}")
        if change.event is not Event.RUN_OUT_OF_MEMORY:
            change = change._replace(reason=f"{change.reason}; {_how(ending)}")
    elif ending.interrupted and rebooted:  # even an exit code of 0 may only mean that it heeded the TERM
        change = Change(Event.LOSE, ReasonCode.REBOOT, f"the machine was shut down under it; {_how(ending)}")
    else:
        change = _by_itself(status, ending, record.verdict)
    return change._replace(fields=fields)


def unless_requeued(ending: Change, status: Status, stop: Stop | None) -> Change:
    """The ending, unless the job was requeued on request and nobody has killed it since.

    A job that asks for that itself often exits at once, before its launcher has seen the order. So how it ended does
    not count. The order is written before the status, and a crash may leave either alone.
    """
    why = stop and stop.why
    was_killed = why == protocol.CANCELLED or status.reason_code == ReasonCode.STOPPING
    if was_killed or not (why == protocol.REQUEUED or status.reason_code == ReasonCode.REQUEUED):
        return ending
    return Change(Event.STOP, ReasonCode.REQUEUED, "stopped to be queued again", fields=ending.fields)


def _with_notes(status: Status, notes: Sequence[object]) -> tuple[str, ...]:
    """The job's notes, followed by those of this attempt that are not empty."""
    prefix = f"attempt {status.attempt}: " if status.attempt > 1 or status.retries_left or status.requeues_left else ""
    return (*status.notes, *(f"{prefix}{note}" for note in notes if note))


def _output_notes(record: Record) -> list[str]:
    """What is in doubt about the job's ``output`` and ``error`` files. What was sent to /dev/null needs no note."""
    files = (("the output file", record.output_doubt), ("the error file", record.error_doubt))
    doubts = [doubt for doubt in Doubt if doubt is not Doubt.NOT_KEPT]
    return [doubt.in_words(file) for file, value in files for doubt in doubts if doubt.value == value]


def _signal_note(status: Status, ending: Ending, sent: Signalled | None) -> str:
    """What a job's owner may not expect of the ``signal`` option."""
    if not sent or ending.stopped:
        return ""
    name = _signal_name(sent.number)
    if sent.number in (ending.signal, (ending.exit_code or 0) - 128):
        return f"it had no handler for {name}, which its signal option sent"
    return f"it ended by itself after {name}, and requeue applies only at the time limit" * bool(status.requeues_left)


def _stopped(status: Status, why: str, stop: Stop | None, peak: int) -> Change:
    request, found = status.request, stop.found if stop and stop.why == why else 0
    if status.reason_code == ReasonCode.STOPPING or why in (protocol.CANCELLED, protocol.REQUEUED):
        return Change(Event.STOP, ReasonCode.CANCELLED, "cancelled")
    if why == protocol.PREEMPTED:
        if not _is_preempted(status, stop):  # it was killed meanwhile, or its owner has forged the ending
            return Change(Event.STOP, ReasonCode.CANCELLED, "cancelled")
        for_job = f" for job {stop.for_job}" if stop and stop.for_job else ""
        return Change(Event.PREEMPT, ReasonCode.PREEMPTED, f"pre-empted{for_job}")
    if why == protocol.TIME:
        return Change(
            Event.TIME_OUT, ReasonCode.TIME, f"ran past its time limit of {format_duration(request.time or 0)}"
        )
    if why == protocol.GPU_MEMORY:
        used = f"used {format_size(found)} of a GPU's memory" if found else "used too much of a GPU's memory"
        return Change(
            Event.RUN_OUT_OF_MEMORY, ReasonCode.GPU_MEM, f"{used}, and had booked {format_size(request.gpu_mem or 0)}"
        )
    if why == protocol.GPU_IDLE:
        reason = f"stopped because another job waited for a GPU that it had left idle for {format_duration(found)}"
        return Change(Event.STOP, ReasonCode.GPU_IDLE, reason)
    if why == protocol.NO_CLIENT:
        return Change(Event.STOP, ReasonCode.NO_CLIENT, "cancelled, since nobody was connected to it")
    if why == protocol.NO_ROOM:
        return Change(
            Event.FAIL, ReasonCode.CANNOT_START, "could not start: there was no room on the disk for its output"
        )
    if why == protocol.PROCESSES:
        return Change(Event.FAIL, ReasonCode.PROCESSES, f"had {found} processes and threads, which is over the limit")
    peak_and_request = (
        f"peak {format_size(max(peak, found))}, requested {format_size(request.mem) if request.mem else 'none'}"
    )
    if request.mem and why == protocol.MEMORY:  # a launcher of 0.1.0 says this of a job with no limit too
        return Change(Event.RUN_OUT_OF_MEMORY, ReasonCode.MEM, f"ran out of memory: {peak_and_request}")
    what = "the spool as a whole" if why == protocol.SPOOL_MEMORY else "the machine"
    return Change(
        Event.RUN_OUT_OF_MEMORY,
        ReasonCode.MACHINE_MEM,
        f"killed when {what} ran out of memory: {peak_and_request}",
    )


def _is_preempted(status: Status, stop: Stop | None) -> bool:
    """Whether the daemon has pre-empted the job, and nobody has killed it since.

    The order is written before the status, so a crash may leave only the order, and a power cut only the status.
    """
    if stop and stop.why in (protocol.PREEMPTED, protocol.CANCELLED):
        return stop.why == protocol.PREEMPTED
    return status.reason_code == ReasonCode.PREEMPTED


def _without_ending(status: Status, record: Record, rebooted: bool, seen: Usage) -> Change:
    if _is_preempted(status, record.stop):
        return _stopped(status, protocol.PREEMPTED, record.stop, 0)
    if record.stop and record.stop.why != protocol.CANCELLED and not rebooted:
        return _stopped(status, record.stop.why, record.stop, seen.peak_mem or 0)
    if record.verdict and not rebooted:
        return _from_verdict(record.verdict)
    if (record.stop and record.stop.why == protocol.CANCELLED) or status.reason_code == ReasonCode.STOPPING:
        never_ran = record.boot and not record.started and not rebooted
        return Change(Event.STOP, ReasonCode.CANCELLED, "cancelled before it started" if never_ran else "cancelled")
    if rebooted:
        return Change(Event.LOSE, ReasonCode.REBOOT, "the machine restarted under it")
    if not record.boot:
        return Change(
            Event.LOSE, ReasonCode.NO_RECORD, "its record is gone, as after a power cut, so its fate is unknown"
        )
    return Change(Event.LOSE, ReasonCode.LAUNCHER_DIED, "its launcher died, so its exit code is unknown")


def _by_itself(status: Status, ending: Ending, verdict: Verdict | None) -> Change:
    if verdict and not verdict.ok:
        return _from_verdict(verdict)
    if verdict and ending.exit_code == 0:
        return _from_verdict(verdict)
    code, how = ReasonCode.SIGNAL if ending.signal else ReasonCode.EXIT_CODE, _how(ending)
    if verdict:
        return Change(Event.FAIL, code, f"{verdict.reason}, but then its process failed: {how}")
    if status.kind == "function" and not ending.signal:
        evidence = f": {ending.last_words}" if ending.last_words else ""
        return Change(Event.FAIL, ReasonCode.NO_RESULT, f"its process ended with no result, {how}{evidence}")
    if ending.exit_code == 0:
        return Change(Event.COMPLETE, code, how)
    words = ending.last_words
    if ending.exit_code == 127 and re.search("not found|No such file", words):
        return Change(Event.FAIL, ReasonCode.MISSING_COMMAND, f"{how}: {words}")
    if re.search(r"^ModuleNotFoundError: |: No module named \S+$", words):
        return Change(Event.FAIL, ReasonCode.MISSING_MODULE, f"{how}: {words}")
    if _PYTHON_ERROR.fullmatch(words):
        return Change(Event.FAIL, code, f"{how}: {words}")
    if ending.exit_code and ending.exit_code - 128 in range(1, signal.SIGSYS + 1):
        return Change(Event.FAIL, code, f"{how}, which a shell gives for {_signal_name(ending.exit_code - 128)}")
    return Change(Event.FAIL, code, how)


def _from_verdict(verdict: Verdict) -> Change:
    """The ending that the job's own process reported."""
    code = ReasonCode.parse(verdict.code, ReasonCode.RETURNED if verdict.ok else ReasonCode.EXCEPTION)
    event = Event.COMPLETE if verdict.ok else Event.LOSE if code in _UNKNOWN_OUTCOME else Event.FAIL
    return Change(event, code, verdict.reason)


def _how(ending: Ending) -> str:
    if ending.signal is None and ending.exit_code is None:
        return "its relay has ended, and its worker kills what is left"
    return f"killed by {_signal_name(ending.signal)}" if ending.signal else f"exit code {ending.exit_code}"


def _signal_name(number: int) -> str:
    try:
        return f"{signal.Signals(number).name} ({(signal.strsignal(number) or '').lower()})"
    except (ValueError, OverflowError):
        return f"signal {number}"
