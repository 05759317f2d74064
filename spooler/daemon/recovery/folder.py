"""Reads what a job's folder says about the job, for a rebuild.

It is called with the owner's rights. The owner and the job can write anything here, so a saved status is taken only if
every field has its type, and even then it is not trusted. A transient fault of the machine is raised, so that it is not
held against a job.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from spooler.daemon.faults import is_transient
from spooler.daemon.inbox.reader import Drop, read_drop, read_each, with_cwd_pattern
from spooler.daemon.store.environments import GONE, Environments
from spooler.host.account import Account
from spooler.model import durable
from spooler.model.errors import SpoolError, explain
from spooler.model.following import Following
from spooler.model.layout import Boxes, JobFolder, disk_name
from spooler.model.options import Options
from spooler.model.slurm_ids import TaskIds
from spooler.model.states import ReasonCode, State
from spooler.model.status import ATTEMPT_KEYS, EARLIER_ATTEMPTS, Status, seconds_of, timestamp
from spooler.model.submission import Submission
from spooler.model.sweep import MAX_TASKS
from spooler.model.target import Key
from spooler.model.text import read_start
from spooler.model.update import UPDATABLE

_MOST_STATUS = 16 << 20


class FolderEvidence(NamedTuple):
    """What the folder of a job or a task shows: its saved status, and signs of attempts that began."""

    saved: Status | None = None
    """The saved status. None if status.json is missing, or is not a status."""
    text: bytes = b""
    has_output: bool = False
    """Whether it has logs or a result. A job's process makes its logs before it runs anything of the user's."""
    begun: int = 0
    """The number of the highest attempt that has left files."""
    leased: range = range(0)
    """For a sweep, the tasks that its latest leases may have passed over."""

    def is_copy_of(self, status: Status) -> bool:
        return self.text.rstrip() == status.encode().encode()


@contextlib.contextmanager
def _unless_unreadable() -> Iterator[None]:
    try:
        yield
    except (OSError, SpoolError, ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        _raise_if_transient(error)


def _raise_if_transient(error: BaseException) -> None:
    """Raises the error, or its cause, if that is a transient fault of the machine.

    EAGAIN does not count. A read gets it while someone holds a lease on the file, which its owner can do for ever.
    """
    for cause in (error, error.__context__):
        if cause and is_transient(cause) and not isinstance(cause, BlockingIOError):
            raise cause


def names_in(folder: Path) -> list[str]:
    with _unless_unreadable(), Following(folder):
        return os.listdir(folder)
    return []


def _numbers_in(folder: Path) -> list[int]:
    return [int(name) for name in names_in(folder) if name.isascii() and name.isdecimal() and len(name) < 10]


def read_evidence(folder: JobFolder) -> FolderEvidence:
    saved, text = None, b""
    with _unless_unreadable():
        text = read_start(folder.status, _MOST_STATUS)
        saved = _checked(Status.from_json(json.loads(text)))
    names = names_in(folder.path)
    has_output = _has_output(folder, names)
    begun = int(has_output)
    for number in _numbers_in(folder.attempts) if folder.attempts.name in names else ():
        kept = names_in(folder.attempt(number).path)
        if _has_output(folder, kept):
            begun = max(begun, number + has_output)
        elif folder.status.name in kept:
            begun = max(begun, number)
    return FolderEvidence(saved, text, has_output, begun, _leased(folder) if folder.leased.name in names else range(0))


def _leased(folder: JobFolder) -> range:
    with _unless_unreadable():
        first, last = map(int, read_start(folder.leased, 20).split())
        return range(first, last + 1)
    return range(0)


def _has_output(folder: JobFolder, names: list[str]) -> bool:
    return any(path.name in names for path in (folder.stdout, folder.stderr, folder.result))


def read_tasks(folder: JobFolder) -> Iterator[tuple[int, FolderEvidence]]:
    """Yields the number and the evidence of each task that has a folder. A task gets one when it starts."""
    for thousand in _numbers_in(folder.tasks):
        for number in _numbers_in(folder.tasks / str(thousand)):
            if number // 1000 == thousand and number < MAX_TASKS:
                evidence = read_evidence(folder.task(number))
                yield (
                    number,
                    evidence if evidence.saved and evidence.saved.task == number else evidence._replace(saved=None),
                )


def _checked(status: Status) -> Status:
    """Validates a saved status, and returns it with its times in standard form.

    Raises a ValueError, or the like, for a status that would cause an error in the daemon later.
    """
    command = status.command or ()
    texts = [status.name, status.drop, status.reason, status.reason_code, status.kind or "", *status.notes]
    texts += [*([command] if isinstance(command, str) else command), *dict(status.inputs or {}).values()]
    texts += [text for text in (status.cwd, status.locked_by, status.renamed_from, status.snapshot) if text is not None]
    texts += dict(status.updated or {}).values()
    whole = [status.id, status.attempt, status.retries_left, status.request.cpus, status.request.gpus]
    whole += [*status.allocation.cpus, *status.allocation.gpus, *dict(status.tasks or {}).values()]
    unless_none = status.exit_code, status.signal, status.task, status.request.mem, status.request.gpu_mem
    usage = status.usage
    whole += [number for number in (*unless_none, usage.peak_mem, usage.peak_gpu_mem) if number is not None]
    whole += [status.requeues_left or 0, *(status.task_ids or ())]
    real = [number for number in (status.request.time, usage.cpu_seconds, usage.gpu_busy) if number is not None]
    if not (
        all(type(text) is str for text in texts)
        and all(type(number) is int for number in whole)
        and all(type(number) in (int, float) and 0 <= number < 2**62 for number in (*whole, *real))
        and all(type(part) is tuple for part in (status.notes, status.after, status.after_any))
        and all(type(part) in (dict, type(None)) for part in (status.tasks, status.inputs, status.updated))
        and all(key in UPDATABLE for key in status.updated or ())
        and all(Key.of(job).plain() == job for job in (*status.after, *status.after_any))
        and all(map(State, status.tasks or ()))
        and status.state is not State.INCOMPLETE
        and (status.ended or not status.state.is_final)
        and status.attempt
        and (status.task_ids is None or len(status.task_ids) == len(TaskIds._fields))
        and len(os.fsencode(status.name + status.drop + (status.renamed_from or ""))) < 12000
    ):
        raise ValueError
    times = ("submitted", "started", "ended", "retry_at", "begin")
    stamps: dict[str, Any] = {
        name: timestamp(seconds_of(at)) if (at := getattr(status, name)) else None for name in times
    }
    attempts = list(filter(_is_plain, (status.earlier_attempts or ())[-EARLIER_ATTEMPTS:]))
    return status._replace(**stamps, earlier_attempts=attempts or None, slurm=None)  # that comes from the script


def _is_plain(attempt: dict[str, Any]) -> bool:
    """Whether a saved item of ``attempts`` holds only short, plain values. The daemon just passes these on."""
    usage = attempt.get("usage")
    if type(usage) is not dict or attempt.keys() != {*ATTEMPT_KEYS, "ended", "usage"} or len(usage) > 10:
        return False
    values = [*(value for value in attempt.values() if value is not usage), *usage, *usage.values()]
    return all(
        value is None
        or (len(value) < 4000 if type(value) is str else type(value) in (int, float) and 0 <= value < 2**62)
        for value in values
    )


def read_anew(folder: JobFolder, job: Status, account: Account, environments: Environments) -> Drop:
    """The drop that the folder was made from. Raises a SpoolError that says why it cannot run as it is now."""
    try:
        with Following(folder.path):
            folder = JobFolder(Path(os.path.realpath(folder.path)))  # its owner may have moved it to a larger disk
        entry = _entry(folder, job)
        drop = read_drop(entry, account.uid, _since_accepted)
        each = drop.spec.options.each
        listed = drop.spec.options._replace(each=_since_accepted(each) if each and entry.is_dir() else each)
        spec = with_cwd_pattern(entry, replace(drop.spec, lines=read_each(entry, listed, account)), account)
        digest = Submission.read(folder.submission).environment if spec.python else None
    except Exception as error:  # one bad folder must not stop the rebuild at each start
        _raise_if_transient(error)
        raise SpoolError(explain(error)) from None
    if digest and not environments.is_login(account.name, job.id, job.drop):
        if not (environment := environments.read(account.name, digest)):
            return replace(drop, spec=replace(spec, obstacle=GONE))
        secrets = Options(env=environment.given, notify=environment.notify)
        spec = replace(spec, options=spec.options.overridden_by(secrets), environment=environment)
    return replace(drop, spec=spec)


def _since_accepted(name: str) -> str:
    """The present name of a drop's file. The intake renames files whose names the spool reserves."""
    top, slash, rest = os.path.normpath(name).partition("/")
    return f"{JobFolder.aside(top)}{slash}{rest}" if top in JobFolder.RESERVED else name


def _entry(folder: JobFolder, job: Status) -> Path:
    """The path to read the drop from: the job's folder, or the file in it if the drop was one file.

    The job may since have written other files beside that one.
    """
    names = names_in(folder.path)
    if folder.submission.name in names or job.kind == "function":
        return folder.path
    dropped = JobFolder.aside(job.drop) if job.drop in JobFolder.RESERVED else job.drop
    if dropped in names and (job.kind == "script" or dropped.lower().endswith(".toml")):
        return folder.path / dropped
    if job.kind or folder.manifest.name in map(str.lower, names) or folder.function.name in names:
        return folder.path
    own = [name for name in names if name not in JobFolder.RESERVED and not name.startswith(".")]
    own = [name for name in own if disk_name(name) == job.name] or own
    return folder.path / own[0] if len(own) == 1 else folder.path


def return_environments(boxes: Boxes, account: Account, environments: Environments) -> None:
    """Writes the environment file back into each half-accepted drop, or refuses the drop if that is lost.

    The intake may have removed the file already, and these drops are about to be read again.
    """
    for number in _numbers_in(boxes.intake):
        for name in names_in(Path(boxes.stage(number))):
            folder = JobFolder(f"{boxes.stage(number)}/{name}")
            with _unless_unreadable():
                if os.path.lexists(folder.environment) or environments.is_login(account.name, number, name):
                    continue
                if environment := environments.read(account.name, Submission.read(folder.submission).environment):
                    durable.create(folder.environment, environment.data, 0o400)
                    durable.sync(folder.path)
                else:
                    durable.create(boxes.refusal(number), f"{ReasonCode.BAD_DROP} {GONE}".encode())
                    durable.sync(boxes.intake)
