"""Every request that the control socket takes, with its reply. ``daemon/control/handlers.py`` says who may make each.

A released client must keep working with a newer daemon. So no name on the wire ever changes, and a new field has a
default. A job is named as on the command line: by id, by ID.TASK, or by one of the caller's own names or tickets.
"""

from typing import Any

from spooler.model.history import HistoryEntry
from spooler.model.messages import Message, SocketRequest
from spooler.model.status import Status


class Done(Message):
    """A reply that only says that the request was carried out."""


class Jobs(Message):
    """A reply that is a list of statuses."""

    jobs: list[Status]


# The spool as a whole.


class Pid(Message):
    """The daemon's process id."""

    pid: int


class Ping(SocketRequest[Pid], ask="ping"):
    """Asks whether the daemon is up."""


class Enrolled(Message):
    """The name under which the caller's inbox and outbox are kept."""

    user: str


class Enrol(SocketRequest[Enrolled], ask="enrol"):
    """Makes the caller's inbox and outbox, if this is their first contact with a shared spool."""


class Stop(SocketRequest[Done], ask="stop"):
    """Stops the daemon. Running jobs go on."""


class Pause(SocketRequest[Done], ask="pause"):
    """Starts no more jobs until ``Resume``."""

    reason: str


class Resume(SocketRequest[Done], ask="resume"):
    """Ends a pause."""


class Lines(Message):
    """Sentences to show to the user."""

    lines: list[str]


class Notices(SocketRequest[Lines], ask="notices"):
    """Asks what holds up the spool as a whole: a pause, a full disk, or cards that are out of use."""


class Findings(Message):
    """The rows of ``spoolctl doctor``: a subject, and what was found."""

    rows: list[tuple[str, str]]


class Doctor(SocketRequest[Findings], ask="doctor"):
    """Asks which limits are enforced, and by what means."""


class CardLoad(Message):
    """One card, and the jobs that were given it."""

    index: int
    name: str | None
    mem: int | None
    used: int | None
    busy: int | None
    """How busy the card is, in percent."""
    jobs: list[str]
    note: str | None
    """Why the scheduler passes it over."""


class MachineLoad(Message):
    """How much is booked, beside how much there is."""

    cpus: tuple[int, int]
    mem: tuple[int, int]
    cards: list[CardLoad]


class Load(SocketRequest[MachineLoad], ask="load"):
    """Asks how full the machine is."""


class UserLoad(Message):
    """One user's jobs, what the running ones have booked, and the user's fair-share use in CPU-seconds."""

    user: str
    running: int
    waiting: int
    cpus: int
    mem: int
    gpus: int
    use: float


class UserLoads(Message):
    """Every user who has a live job or recent use."""

    users: list[UserLoad]


class Users(SocketRequest[UserLoads], ask="users"):
    """Asks what each user has and has used."""


# Looking at jobs.


class Page(Message):
    """One page of a listing."""

    jobs: list[Status]
    after: int | None
    """The ``after`` that asks for the next page, or None if this is the last."""


class List(SocketRequest[Page], ask="list"):
    """Asks for the live jobs in order of id, and for the finished ones: all, or only the newest."""

    all: bool
    after: int = 0


class Summary(Message):
    """The queue without the middle of each user's long line."""

    jobs: list[Status]
    more: int
    """How many waiting jobs were left out."""


class Overview(SocketRequest[Summary], ask="overview"):
    """Asks for as much of the queue as a person would read."""


class Find(SocketRequest[Jobs], ask="find"):
    """Asks for the status of each of these jobs."""

    jobs: list[str]


class Wait(SocketRequest[Jobs], ask="wait"):
    """Asks for a job's final status, which comes when it has ended."""

    id: int | str


class Tasks(SocketRequest[Jobs], ask="tasks"):
    """Asks for a sweep's tasks from the number ``start`` on. With ``states``, untouched tasks are left out."""

    id: int
    start: int
    most: int
    states: list[str]


class Events(Message):
    """The latest entries of a job's history, oldest first."""

    entries: list[HistoryEntry]


class History(SocketRequest[Events], ask="history"):
    """Asks what has happened to a job."""

    job: str


class Piece(Message):
    """A part of a file."""

    start: int
    """Where it starts. That is past the position asked for if the log has been rotated."""
    data: bytes
    end: int
    """Where the file ends now."""


class Read(SocketRequest[Piece], ask="read"):
    """Asks for a piece of a job's log or result, for an admin, who cannot enter another user's outbox."""

    id: int | str
    attempt: int
    file: str
    position: int


# Changing jobs.


class Accept(SocketRequest[Jobs], ask="accept"):
    """Has a drop taken at once. The reply is the job that it became, or the drop if it has to stay in the inbox."""

    ticket: str


class Kill(SocketRequest[Jobs], ask="kill"):
    """Ends jobs, whether they run or wait. The reply has them as they were before."""

    jobs: list[str]
    grace: float | None


class Cancel(SocketRequest[Jobs], ask="cancel"):
    """Ends a job only if it has not started. The reply has it as it is afterwards."""

    job: str
    waiting_tasks: bool
    """Whether to end the tasks that wait, if it is a sweep that has started."""


class Hold(SocketRequest[Jobs], ask="hold"):
    """Keeps queued jobs from starting."""

    jobs: list[str]


class Release(SocketRequest[Jobs], ask="release"):
    """Queues held jobs again."""

    jobs: list[str]


class Retried(Message):
    """The jobs that are queued again, and those that could not be, each with the cause as its reason."""

    jobs: list[Status]
    left_out: list[Status]


class Retry(SocketRequest[Retried], ask="retry"):
    """Queues ended jobs again. With ``failed`` it takes only failures, and with no jobs all the caller's failures."""

    jobs: list[str]
    failed: bool
    limits: dict[str, Any]
    """New values of the options ``mem`` and ``time``."""


class Candidates(Message):
    """The jobs that can be cleaned with the bytes that each would free, and those that a live job still needs."""

    jobs: list[Status]
    sizes: list[int]
    spared: list[Status]


class Cleanable(SocketRequest[Candidates], ask="cleanable"):
    """Asks what ``Clean`` could delete of these jobs, or of all the caller's."""

    jobs: list[str]
    states: list[str]
    older_than: float


class Clean(SocketRequest[Jobs], ask="clean"):
    """Deletes the folders of finished jobs. The reply has those that were deleted."""

    jobs: list[tuple[int, str | None]]
    """Each id with the end time that the user was shown, so that a job that has been retried since is spared."""
