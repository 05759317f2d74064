"""Defines every path in a spool, each in one place, and finds the spool to use."""

import os
import pwd
import re
import stat
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple, overload

from spooler.model.errors import SpoolError
from spooler.model.target import Key

SYSTEM_SPOOL = Path("/var/spool/spooler")
MAX_NAME_BYTES = 200
STORE = ".store"
"""The folder in an inbox that keeps files by their digest, for clients to link into their drops."""

PAUSE = "pause"
"""The file in ``Layout.facts`` that holds the reason for a pause, as JSON."""

_INTAKE = ".intake"
_ADDRESS = r"[A-Za-z][\w+.-]*://|[\w.-]+@[\w.-]+:|[\w.-]+:[/~]"  # a URL, or a path on a host as scp writes it
_IGNORED_NAMES = (
    r"(?is)\..*|#.*#|.*~|.*\.(sw[a-p]|bak|orig|save|te?mp|part|partial|filepart|crdownload|opdownload|download|aria2)"
    r"|.*___jb_(tmp|old)___"
)


def is_drop(name: str) -> bool:
    """Tells whether an inbox entry with this name is a drop.

    Hidden names, editors' swap and backup files, and partial downloads are not.
    """
    return not re.fullmatch(_IGNORED_NAMES, name)


@lru_cache(maxsize=64)
def disk_name(name: str) -> str:
    """Returns a job's name as the outbox spells it, with unsafe characters replaced and its length limited."""
    safe = re.sub(r"^\.|[@/\x00-\x1f\x7f-\x9f]", "_", name)[:MAX_NAME_BYTES]
    while len(os.fsencode(safe)) > MAX_NAME_BYTES:
        safe = safe[:-1]
    return safe


def id_in(folder_name: str) -> int | None:
    """Returns the id in a job folder's name, ``NAME@ID``, or None for any other name."""
    match = re.fullmatch(r"[^@]+@([1-9][0-9]{0,17})", folder_name)
    return int(match[1]) if match else None


def attempt_in(record_name: str) -> tuple[Key, int] | None:
    """Returns the job and the attempt that a record's file name stands for. It is the reverse of ``Layout.record``."""
    match = re.fullmatch(r"([0-9]+(?:_[0-9]+)?)-([0-9]+)", record_name)
    return (Key.of(match[1].replace("_", ".")), int(match[2])) if match else None


class _Entry:
    """A descriptor for a path within a job's folder, which builds the path on first use."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __set_name__(self, _: type, attribute: str) -> None:
        self._attribute = attribute

    @overload
    def __get__(self, folder: None, _: object) -> "_Entry": ...

    @overload
    def __get__(self, folder: "JobFolder", _: object) -> Path: ...

    def __get__(self, folder: "JobFolder | None", _: object) -> "Path | _Entry":
        if folder is None:
            return self
        path = vars(folder)[self._attribute] = folder.path / self.name
        return path


class JobFolder:
    """The paths within a job's folder, a task's folder, or a bundle that will become a job's folder."""

    RESERVED = (
        *("status.json", "result", "tasks", "attempts"),
        *("stdout.log", "stdout.log.1", ".stdout.log.offset", "stderr.log", "stderr.log.1", ".stderr.log.offset"),
        *(".stdout.log.span", ".stderr.log.span"),
    )
    manifest = _Entry("job.toml")
    submission = _Entry(".submission.json")
    environment = _Entry(".spool-environment")
    function = _Entry("function")
    argument = _Entry("argument")
    map = _Entry("map")
    each = _Entry("each.txt")
    """The client's copy of the ``each`` list."""
    inputs = _Entry(".inputs")
    sources = _Entry(".sources")
    snapshot = _Entry(".snapshot")
    """The index of the copy of the project. Its packs are beside it."""
    kept = _Entry("kept-files")
    """This has the files that a job wrote in its copy of the project, and that could not go to the real one."""
    replaced = _Entry("replaced-files")
    """This has the project's earlier versions of the files that such a job has replaced."""
    cleaned_script = _Entry(".spool-script")
    verdict = _Entry(".spool-verdict")
    relay_progress = _Entry(".spool-note")
    """The progress file of a Dask job's relay."""
    leased = _Entry(".spool-leased")
    """In a sweep's folder, the first and the last task of those that leases may have started out of order."""
    tasks = _Entry("tasks")
    attempts = _Entry("attempts")
    status = _Entry("status.json")
    result = _Entry("result")
    stdout = _Entry("stdout.log")
    stderr = _Entry("stderr.log")
    on_end_log = _Entry("on_end.log")
    span = _Entry(".stdout.log.span")
    """With ``output``, this says which bytes of that file are the attempt's own."""
    error_span = _Entry(".stderr.log.span")
    """The same for ``error``."""

    def __init__(self, path: Path | str) -> None:
        self.where = str(path)

    @cached_property
    def path(self) -> Path:
        return Path(self.where)

    def at(self, entry: _Entry) -> str:
        """Returns an entry's path as text, for code in which making a Path would cost too much.

        ``folder.at(JobFolder.result)`` equals ``str(folder.result)``.
        """
        return f"{self.where}/{entry.name}"

    def attempt(self, number: int) -> "JobFolder":
        """Returns the folder that keeps an earlier attempt's logs, result and status."""
        return JobFolder(self.attempts / str(number))

    def steps(self, attempt: str) -> str:
        """Returns the file through which the calls of ``srun`` in one attempt share its CPUs and GPUs."""
        return f"{self.where}/.spool-steps-{attempt}"

    def metrics(self, call: int | None) -> Path:
        return self.path / ("metrics.csv" if call is None else f"calls/{call}/metrics.csv")

    def task(self, number: int) -> "JobFolder":
        return JobFolder(f"{self.where}/tasks/{number // 1000}/{number}")

    @staticmethod
    def aside(name: str) -> str:
        """Returns the name that a dropped file gets if the job's folder needs its name for something else."""
        return f"{name}.dropped"


class Boxes(NamedTuple):
    """One user's inbox and outbox."""

    inbox: Path
    outbox: Path

    @property
    def intake(self) -> Path:
        """The folder that holds a drop, as ``ID/NAME``, after it has left the inbox and until it is a job's folder."""
        return self.outbox / _INTAKE

    @property
    def trash(self) -> Path:
        """The folder that holds the job folders which ``clean`` is about to delete."""
        return self.outbox / ".trash"

    @property
    def copies(self) -> Path:
        """The folder that holds the copies of projects in which jobs with a snapshot run."""
        return self.outbox / ".copies"

    @property
    def scratch(self) -> Path:
        """The folder that holds each running script's ``$SLURM_TMPDIR``."""
        return self.outbox / ".scratch"

    def scratch_of(self, job: Key, attempt: int) -> str:
        return f"{self.scratch}/{job}-{attempt}"

    def copy_base(self, job: Key) -> str:
        """Returns the folder beneath which a job's or a task's copy has the project's own absolute path."""
        return f"{self.copies}/{job}"

    def spare_copies(self, sweep_id: int) -> str:
        return f"{self.copies}/{sweep_id}.spares"

    def stage(self, job_id: int) -> str:
        return f"{self.outbox}/{_INTAKE}/{job_id}"

    def refusal(self, job_id: int) -> str:
        """Returns the path of the file that says why the drop in ``stage(job_id)`` must not run."""
        return f"{self.stage(job_id)}.refusal"

    def folder(self, name: str, job_id: int, task: int | None = None) -> JobFolder:
        folder = JobFolder(f"{self.outbox}/{disk_name(name)}@{job_id}")
        return folder if task is None else folder.task(task)

    def link(self, name: str) -> str:
        """Returns the path of the symbolic link to the newest job with this name."""
        return f"{self.outbox}/{disk_name(name)}"


class Layout:
    """The paths of one spool."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.settings = root / "spooler.toml"
        self.boxes = Boxes(root / "inbox", root / "outbox")
        """The inbox and outbox of a personal spool. A shared spool has them for each user; see ``boxes_of``."""
        self.users = root / "users"
        self.logs = root / "logs"
        self.all_log = self.logs / "all.log"
        self.err_log = self.logs / "err.log"
        self.state = root / "state"
        self.lock = self.state / "daemon.lock"
        self.socket = self.state / "control.sock"
        self.ledger = self.state / "ledger.sqlite"
        self.ledger_log = self.state / "ledger.sqlite-wal"
        self.ledger_copies = self.state / "copies"
        """This holds the copies of the ledger that ``spoolctl backup`` has asked for."""
        self.tally = self.state / "tally"
        self.owners = self.state / "owners"
        self.facts = self.state / "facts"
        self.environments = self.state / "environments"
        self.damaged = self.state / "damaged"
        """This holds a folder for each damaged ledger that was set aside."""
        self.service = self.state / "service"
        """If systemd starts the daemon, this file says which instance of it does: --system or --user."""
        self.records = self.state / "attempts"
        self.notifier_records = self.state / "notifiers"

    def boxes_of(self, user: str) -> Boxes:
        return Boxes(self.users / user / "inbox", self.users / user / "outbox")

    def record(self, job: Key, attempt: int) -> Path:
        return self.records / f"{job}-{attempt}".replace(".", "_")

    def launcher_socket_prefix(self, job: Key, attempt: int) -> str:
        """Returns how the name of the abstract socket begins on which an attempt's launcher serves its owner."""
        return f"spooler-job-{self._short_name}-{job}-{attempt}-"

    @cached_property
    def _short_name(self) -> str:
        """Tells this spool from the others on the machine, by whatever path it is reached."""
        found = self.state.stat()
        return f"{found.st_dev}-{found.st_ino}"


def personal_spool() -> Path:
    state_home = os.environ.get("XDG_STATE_HOME", "")
    return Path(os.path.expanduser(state_home if os.path.isabs(state_home) else "~/.local/state"), "spooler")


def find_spool(given: str | None) -> Layout:
    chosen = given or os.environ.get("SPOOL_DIR") or (SYSTEM_SPOOL if SYSTEM_SPOOL.exists() else personal_spool())
    if ":" in str(chosen) and re.match(_ADDRESS, str(chosen)) and not os.path.isdir(chosen):
        raise SpoolError(
            f"{chosen} looks like an address, but a spool is a folder on this machine; log in there to use it"
        )
    return Layout(Path(os.path.realpath(os.path.expanduser(chosen))))


def hidden_spool(given: str | None) -> Path | None:
    """Returns the caller's personal spool, if it has been used and the system's spool is now found in its place."""
    if given or os.environ.get("SPOOL_DIR") or not SYSTEM_SPOOL.exists():
        return None
    return personal_spool() if os.path.exists(Layout(personal_spool()).ledger) else None


def own_name() -> str:
    return _name_of(os.geteuid())


@lru_cache(maxsize=1)
def _name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def check_only_root_can_change(path: Path) -> None:
    """Raises if anyone but root can change a part of this path.

    Whoever can replace a part of a shared spool's path can send the daemon anywhere.
    """
    for part in (*reversed(path.parents), path):
        if os.path.lexists(part):
            found = part.lstat()
            is_guarded = found.st_mode & stat.S_ISVTX and part != path  # such as /tmp
            if found.st_uid != 0 or (found.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not is_guarded):
                raise SpoolError(f"others than root can change {part}; a shared spool must lie where only root can")


def has_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def systemd_bus(uid: int) -> str:
    """The socket of the bus on which a daemon of this user asks systemd for a cgroup."""
    return f"/run/user/{uid}/bus" if uid else "/run/dbus/system_bus_socket"


def lingers(user: str) -> bool:
    """Tells whether the user's own systemd keeps running after their last logout."""
    return os.path.exists(f"/var/lib/systemd/linger/{user}")
