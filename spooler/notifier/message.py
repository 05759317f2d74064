"""Words a message: what happened to a job, what it used, and the end of its log. Or a summary of many jobs.

A message is plain text. Names, reasons and logs are users' own, so each of their lines is made printable.
"""

import contextlib
import re
import shlex
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from spooler.client.output import EVIDENCE_BYTES, EVIDENCE_LINES, state_in_words, tails
from spooler.client.spool_client import SpoolClient
from spooler.model.errors import SpoolError
from spooler.model.layout import Layout
from spooler.model.notification import NotifierRequest, is_failure
from spooler.model.notify import Occasion
from spooler.model.states import FAILURES, State
from spooler.model.status import Status, seconds_of
from spooler.model.text import printable
from spooler.model.units import format_duration, format_size, plural

_READING_TAKES = 10.0
_MOST_FAILED_TASKS, _MOST_NOTES = 5, 3
_LONGEST_NAME, _LONGEST_LINE = 60, 300
_TERMINAL_CODE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\))")


class Log(NamedTuple):
    """The last lines of one log."""

    heading: str
    lines: Sequence[str]


class Message(NamedTuple):
    """A message, whose body is still to be fitted to each service."""

    title: str
    tone: str
    """One of Apprise's types, which a service may show as a colour or an icon."""
    lines: Sequence[str]
    logs: Sequence[Log] = ()

    def body(self, room: int) -> str:
        """The text in at most so many characters. The logs lose their oldest lines first."""
        for kept in range(EVIDENCE_LINES, -1, -1):
            ends = ["\n".join([log.heading, *log.lines[-kept:]]) for log in self.logs if kept]
            if len(text := "\n\n".join(["\n".join(self.lines), *ends])) <= room:
                break
        return text[: max(room, 1)]


def compose(request: NotifierRequest) -> Message:
    client = SpoolClient(Layout(Path(request.spool)), warn=lambda _: None)
    news = [(kind, Status.from_json(status)) for kind, status in request.news]
    kind, job = news[0]
    is_summary = sum(request.counts.values()) > 1
    has_log = is_failure(job) if is_summary else kind != Occasion.START
    # An interactive job's log is all that its terminal showed, which may be a password or a token.
    failed_tasks, logs = _look_up(client, job) if has_log and not job.interactive else ([], [])
    tone = "failure" if is_failure(job) else "warning" if kind in (Occasion.LIMIT, Occasion.IDLE) else "info"
    tone = "success" if job.state is State.COMPLETED else tone
    if is_summary:
        title, lines = _summary(news, request.counts)
    else:
        title = f"{_called(job).capitalize()} ({_cut(job.name, _LONGEST_NAME)}) {_in_brief(kind, job)}"
        lines = [_sentence(kind, job), *_facts(kind, job, failed_tasks), f"folder: {client.folder(job).where}"]
    return Message(printable(f"{title} on {socket.gethostname()}"), tone, list(map(printable, lines)), logs)


def _summary(news: Sequence[tuple[str, Status]], counts: Mapping[str, int]) -> tuple[str, list[str]]:
    title = "Jobs: " + ", ".join(f"{count} {what.removeprefix('was ')}" for what, count in counts.items())
    lines = ["So much has happened that it comes as one summary.", *(_sentence(kind, job) for kind, job in news)]
    more = sum(counts.values()) - len(news)
    return title, [*lines, *([f"and {more} more; see spoolctl status --all"] if more else ())]


def _called(job: Status) -> str:
    return f"{'sweep' if job.tasks else 'job' if job.task is None else 'task'} {job.key}"


def _in_brief(kind: str, job: Status) -> str:
    if job.state.is_final:
        return job.state.predicate
    return {Occasion.START: "started", Occasion.LIMIT: "is near its time limit"}.get(Occasion(kind), "has an idle GPU")


def _sentence(kind: str, job: Status) -> str:
    if job.state.is_final:
        what = state_in_words(job)
    elif kind == Occasion.LIMIT:
        what = f"has used 90% of its time limit of {format_duration(job.request.time or 0)}"
    else:
        what = "started" if kind == Occasion.START else f"is running, but {job.reason}"
    return f"{_called(job)} ({_cut(job.name, _LONGEST_NAME)}) {_cut(what, _LONGEST_LINE)}"


def _facts(kind: str, job: Status, failed_tasks: Sequence[Status]) -> Iterator[str]:
    if kind == Occasion.LIMIT and not job.state.is_final:
        yield f"for more time: spoolctl update {job.key} --time +1h"
    if job.task is not None:
        yield f"there is no such message for the other tasks of sweep {job.id}"
    if job.tasks:
        yield "tasks: " + ", ".join(f"{count} {state.replace('_', ' ')}" for state, count in job.tasks.items())
    for task in failed_tasks:
        yield _cut(f"task {task.key}{_inputs(task)} {state_in_words(task)}", _LONGEST_LINE)
    if job.started and job.ended:
        attempt = f" in attempt {job.attempt}" if job.attempt > 1 and not job.tasks else ""
        yield f"ran: {format_duration(max(0, seconds_of(job.ended) - seconds_of(job.started)))}{attempt}"
    if use := _use(job):
        yield f"used: {use}"
    yield f"asked for: {job.request}{' for each task' * bool(job.tasks)}"
    if job.command:
        yield "command: " + _cut(job.command if isinstance(job.command, str) else shlex.join(job.command), 200)
    if stamp := job.ended or job.started:
        at = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds_of(stamp)))
        yield f"{'ended' if job.ended else 'started'}: {at}"
    for note in job.notes[-_MOST_NOTES:] if job.ended else ():
        yield f"note: {_cut(note, _LONGEST_LINE)}"


def _inputs(task: Status) -> str:
    return f" ({', '.join(f'{name}={value}' for name, value in task.inputs.items())})" if task.inputs else ""


def _use(job: Status) -> str:
    usage = job.usage
    parts = (
        usage.cpu_seconds is not None and f"{format_duration(usage.cpu_seconds)} of CPU time",
        usage.peak_mem and f"{format_size(usage.peak_mem)} of memory at its peak",
        usage.gpu_busy is not None and f"{plural(job.request.gpus, 'GPU')} {usage.gpu_busy:.0%} busy",
        usage.peak_gpu_mem and f"{format_size(usage.peak_gpu_mem)} of GPU memory at its peak",
    )
    return ", ".join(str(part) for part in parts if part)


def _look_up(client: SpoolClient, job: Status) -> tuple[list[Status], list[Log]]:
    """A sweep's first failed tasks, and the ends of the logs. The message goes without what cannot be read in time."""
    failed: list[Status] = []
    logs: list[Log] = []

    def read() -> None:
        with contextlib.suppress(SpoolError, OSError):
            failed.extend(client.some_tasks(job, FAILURES, _MOST_FAILED_TASKS) if job.tasks else ())
            for shown in (failed[:1] or client.some_tasks(job, [State.COMPLETED], 1)) if job.tasks else [job]:
                for file, text in tails(client, shown, EVIDENCE_BYTES) if shown.started else ():
                    logs.append(Log(f"The end of {file} of {_called(shown)}:", lines_of(text)))

    (reader := threading.Thread(target=read, daemon=True)).start()
    reader.join(_READING_TAKES)
    return list(failed), list(logs)


def lines_of(log: str) -> list[str]:
    """A log's last lines as a terminal would leave them: with no colours, and each progress bar in its last state."""
    lines = _TERMINAL_CODE.sub("", log).split("\n")[-EVIDENCE_LINES:]
    return [_cut(printable(line.rstrip("\r").rpartition("\r")[2].expandtabs()), _LONGEST_LINE) for line in lines]


def _cut(text: str, most: int) -> str:
    """The text with its middle left out if it is too long. The end of a log's line often says the most."""
    return text if len(text) <= most else f"{text[: most // 2 - 2]}...{text[-(most // 2 - 1) :]}"
