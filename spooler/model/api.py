"""Every request that the control socket takes, with its reply. ``daemon/control/handlers.py`` says who may make each.

A released client must keep working with a newer daemon. So no name on the wire ever changes, and a new field has a
default. A job is named as on the command line: by id, by ID.TASK, or by one of the caller's own names or tickets.
"""

from typing import Any

from spooler.model.history import HistoryEntry
from spooler.model.messages import Message, SocketRequest
from spooler.model.selector import Selector
from spooler.model.status import Status

MAX_FORECASTS = 2000
MAX_NAMED = 10_000
"""How many jobs one request may name."""
MAX_REPORT_ROWS = 20_000
MAX_REPORT_PERIODS = 1000
MAX_SPANS = 5000
OUTCOMES = "completed", "failed", "timeout", "out_of_memory", "lost", "cancelled", "preempted", "requeued"
"""How an attempt can end, for the usage history."""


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


class WindowSet(Message):
    """The new maintenance window in words, the one that it replaced, and the running jobs that may run into it."""

    window: str
    replaced: str | None
    is_paused: bool
    """Whether there is a plain pause as well, which goes on."""
    jobs: list[Status]


class PauseAt(SocketRequest[WindowSet], ask="pause_at"):
    """Sets the maintenance window. It is no field of ``Pause``, which an earlier daemon would carry out at once."""

    start: str
    """A moment, as for the option ``begin``."""
    seconds: float | None
    """How long it lasts, or None for until ``Resume``."""
    reason: str


class Resumed(Message):
    """The maintenance window that was called off, in words."""

    window: str | None = None


class Resume(SocketRequest[Resumed], ask="resume"):
    """Ends a pause, and calls off the maintenance window."""


class PauseCard(SocketRequest[Jobs], ask="pause_card"):
    """Gives one card to no more jobs until ``ResumeCard``. The reply has the jobs that still run on it."""

    index: int
    reason: str


class ResumeCard(SocketRequest[Done], ask="resume_card"):
    """Ends a card's pause."""

    index: int


class Lines(Message):
    """Sentences to show to the user."""

    lines: list[str]


class Notices(SocketRequest[Lines], ask="notices"):
    """Asks what holds up the spool as a whole: a pause, maintenance, a full disk, or cards that are out of use."""


class Reload(SocketRequest[Lines], ask="reload"):
    """Reads the settings, accounts and groups again. Bad settings are an error, and the reply has any warnings."""


class LedgerCopy(Message):
    """A copy of the ledger in ``Layout.ledger_copies``, which the caller must delete."""

    name: str
    last_id: int
    """The highest id that the copy knows of."""


class CopyLedger(SocketRequest[LedgerCopy], ask="copy_ledger"):
    """Has the ledger copied as it is at one moment, for a backup."""


class Enforcement(Message):
    """Which limits the daemon enforces, and by what means. An earlier daemon does not say, so all is 0 or False."""

    has_cgroups: bool = False
    has_cpuset: bool = False
    denies_devices: bool = False
    """Whether a job can open only its own cards."""
    polls_cards: bool = False
    processes: int = 0
    output: int = 0
    min_free_disk: int = 0


class Findings(Message):
    """The rows of ``spoolctl doctor``: a subject, and what was found."""

    rows: list[tuple[str, str]]
    problems: list[str] = []  # noqa: RUF012
    """What needs an admin's attention."""
    enforcement: Enforcement = Enforcement()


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
    notifications: int = 0
    """How many messages and runs of ``on_end`` are owed or under way."""
    blocker: str | None = None
    """Why no job can start, such as a pause."""
    default_time: float | None = None
    max_time: float | None = None
    """The settings of these names, as they hold for the caller."""
    default_mem: int | None = None
    """What a job of the caller's books if it asks for no memory."""
    cpus_cap: int | None = None
    mem_cap: int | None = None
    gpus_cap: int | None = None
    """The most that all of the caller's running jobs may have together."""


class Load(SocketRequest[MachineLoad], ask="load"):
    """Asks how full the machine is."""


class JobUse(Message):
    """What a running job, a task, or all of a sweep's running tasks use right now. None means that it is not known."""

    job: str
    cpus: float | None
    """How many CPUs it keeps busy."""
    mem: int
    gpu_busy: float | None
    """The mean load of its cards, from 0 to 1."""
    gpu_mem: int | None
    """The most memory that it has on any one card."""


class JobUses(Message):
    """The use of every job that runs on this machine."""

    jobs: list[JobUse]


class Use(SocketRequest[JobUses], ask="use"):
    """Asks what the running jobs use. The answer may take a quarter of a second, over which the CPUs are measured."""


class JobForecast(Message):
    """When a queued job is likely to start, within what range, and when it or a running one is likely to end."""

    job: str
    start: str | None
    earliest: str | None
    latest: str | None
    end: str | None
    why_none: str | None
    """Why none of the times is known."""


class Forecasts(Message):
    """The forecasts of those jobs that are queued or running."""

    forecasts: list[JobForecast]


class Forecast(SocketRequest[Forecasts], ask="forecast"):
    """Asks when these jobs will start and end. They are given by id. The answer may take half a second."""

    jobs: list[str]


class PlannedRun(Message):
    """When and where a job or a task runs, or is likely to."""

    job: Status
    is_under_way: bool
    """Otherwise it is still to start. A running job that is likely to be pre-empted has a run of each kind."""
    start: str
    end: str | None
    """None if nothing like it has ended and it has no time limit."""
    is_predicted: bool
    """Whether like jobs tell its end, which is otherwise its time limit."""
    cards: list[int]


class Planned(Message):
    """The running attempts, followed by the likely starts in order of time, and the maintenance window."""

    runs: list[PlannedRun]
    known_until: str | None
    """If the queue was too long to plan, the time from which starts may be missing."""
    maintenance: list[tuple[str, str | None, str]]
    """The start, the end and the reason of the window, if there is one."""


class Plan(SocketRequest[Planned], ask="plan"):
    """Asks what is likely to run on which cards. The answer may take a fifth of a second."""


class UserLoad(Message):
    """One user's jobs, what the running ones have booked, and the user's fair-share use in CPU-seconds."""

    user: str
    running: int
    waiting: int
    cpus: int
    mem: int
    gpus: int
    use: float
    weight: float = 1.0


class UserLoads(Message):
    """Every user who has a live job or recent use."""

    users: list[UserLoad]


class Users(SocketRequest[UserLoads], ask="users"):
    """Asks what each user has and has used."""


class UserDisk(Message):
    """How much one user's finished jobs take on the disk."""

    user: str
    jobs: int
    size: int
    oldest: str | None
    """When the first of them ended."""
    keep_for: float | None


class DiskUse(Message):
    """The users whose jobs the caller may see."""

    users: list[UserDisk]


class Disk(SocketRequest[DiskUse], ask="disk"):
    """Asks how much ``Clean`` could free for each user."""


# The usage history. A period is given in seconds since the epoch, and excludes its end.


class UsageRow(Message):
    """What one user's jobs, or those of one name, booked and used in a period. None means that it is not known.

    ``docs/reference/usage.md`` defines the fields, which are also the keys of ``spoolctl report --json``.
    """

    user: str
    name: str | None
    """None if the row is for all of the user's jobs, as it always is where the caller may not see their names."""
    since: str
    until: str
    jobs: int
    attempts: int
    completed: int
    failed: int
    timeout: int
    out_of_memory: int
    lost: int
    cancelled: int
    preempted: int
    requeued: int
    running: int
    mean_wait: float | None
    max_wait: float | None
    cpu_hours: float
    cpu_hours_used: float | None
    cpu_hours_unmeasured: float
    gpu_hours: float
    gpu_hours_used: float | None
    gpu_hours_idle: float | None
    gpu_hours_unmeasured: float


class UsageReport(Message):
    """The rows in order of period, user and name. The period ends no later than the report was made."""

    since: str
    until: str
    complete_from: str
    """Attempts from before this time may be missing."""
    rows: list[UsageRow]
    total: UsageRow
    """The sum of the rows, with no user."""


class Report(SocketRequest[UsageReport], ask="report"):
    """Asks what was used between each of these times and the next. The last three fields are as in ``Selector``."""

    edges: list[float]
    by_name: bool = False
    user: str | None = None
    mine: bool = False
    name: str | None = None


class Span(Message):
    """One attempt on a timeline, or several short ones of one user on the same cards."""

    user: str
    job: str | None
    """This field and the next three are None for merged attempts, and the name also where the caller may not see it."""
    attempt: int | None
    name: str | None
    outcome: str | None
    """One of the counts of ``UsageRow`` from ``completed`` to ``running``."""
    count: int
    start: float
    end: float
    """The present, if it runs. Both times may lie outside the period."""
    cpus: float
    """What it booked. For merged attempts, this and ``gpus`` are the mean from ``start`` to ``end``."""
    gpus: float
    cards: list[int]
    gpu_busy: float | None


class Spans(Message):
    """A timeline, in order of start."""

    spans: list[Span]
    complete_from: str


class Timeline(SocketRequest[Spans], ask="timeline"):
    """Asks for the running attempts, the ``most`` longest ended ones, and about as many spans for all the rest."""

    since: float
    until: float
    most: int


class UserMeasures(Message):
    """One user's live jobs, of which each task is one, and what all their ended attempts add up to."""

    user: str
    queued: int
    held: int
    running: int
    longest_wait: float
    cpus_used: float | None
    mem_used: int | None
    waits: int
    """How many ended attempts have a known wait."""
    wait: float
    """The sum of those waits."""
    ended: UsageRow


class Measures(Message):
    """What ``spoolctl metrics`` shows besides ``Load`` and ``Users``: every user who has had a job, and the daemon."""

    users: list[UserMeasures]
    version: str
    started: float
    mem: int
    cpu_seconds: float
    is_paused: bool
    problems: int
    free_disk: int | None


class Measure(SocketRequest[Measures], ask="measure"):
    """Asks for figures to monitor. The answer may take a quarter of a second, as that of ``Use`` does."""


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
    where: Selector = Selector()
    """An earlier daemon passes this over, so a client checks the jobs again."""


class Search(SocketRequest[Page], ask="search"):
    """Asks for the first jobs that match, at a small cost for each that does not. Drops come on the last page."""

    where: Selector
    most: int
    newest_first: bool
    after: int | None
    """The id to go on from, in that direction, or None for the first page."""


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
    skips_unknown: bool = False
    """Whether to leave out those that do not exist, which are otherwise an error."""


class Wait(SocketRequest[Jobs], ask="wait"):
    """Asks for a job's final status, which comes when it has ended."""

    id: int | str


class Tasks(SocketRequest[Jobs], ask="tasks"):
    """Asks for a sweep's tasks from the number ``start`` on. With ``states``, untouched tasks are left out."""

    id: int
    start: int
    most: int
    states: list[str]


class SweepOutline(Message):
    """A stretch of a sweep's tasks, as they were at one moment."""

    tasks: list[Status]
    """Those that have a status of their own."""
    untouched: list[Status]
    """The first of the others, if there are any. The rest are in the same state."""
    spans: list[tuple[int, int, int]]
    """The numbers of the untouched tasks, as the arguments of ``range``."""
    stop: int | None
    """The ``start`` that asks for the next stretch, or None if this is the last."""


class Outline(SocketRequest[SweepOutline], ask="outline"):
    """Asks for a sweep's tasks in these states from the number ``start`` on, at no cost for each untouched one."""

    id: int
    start: int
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
    are_selected: bool = False
    """True if a selector chose the jobs. One that cannot be changed is then left as it is, and is no error."""


class Release(SocketRequest[Jobs], ask="release"):
    """Queues held jobs again."""

    jobs: list[str]
    are_selected: bool = False


class Updated(Message):
    """The jobs that an update changed, with a sentence on what it changed of each."""

    jobs: list[Status]
    changes: list[str]
    left_out: list[str]
    """Why each of the other jobs, or a task of one of these, could not be changed."""
    notes: list[str]


class Update(SocketRequest[Updated], ask="update"):
    """Changes options of waiting jobs, or the time limit of running ones."""

    jobs: list[str]
    options: dict[str, Any]
    """The new values, as ``update.parse_update`` reads them."""
    are_selected: bool = False


class DryRun(SocketRequest[Jobs], ask="dry_run"):
    """Asks how a job with these options would be accepted, and queues nothing. A refusal comes as an error."""

    options: dict[str, Any]
    inherited: dict[str, Any]
    """Those of the submitter's variables that can get a job a note."""
    is_for_slurm: bool
    ulimits: list[int]
    header: dict[str, Any] = {}  # noqa: RUF012
    """What its script's header asks for besides options, as ``Status.slurm`` has it."""


class Advice(Message):
    """How little a job used of each resource that it asked far too much of, and the flags to give next time."""

    used: list[str]
    flags: list[str]


class Advise(SocketRequest[Advice], ask="advise"):
    """Asks what a job like this one should ask for. Most jobs get empty lists."""

    job: str


class Retried(Message):
    """The jobs that are queued again, and those that could not be, each with the cause as its reason."""

    jobs: list[Status]
    left_out: list[Status]


class Retry(SocketRequest[Retried], ask="retry"):
    """Queues ended jobs again. With ``failed`` it takes only failures, and with no jobs all the caller's failures."""

    jobs: list[str]
    failed: bool
    limits: dict[str, Any]
    """New values of the options ``mem``, ``gpu_mem`` and ``time``."""
    are_selected: bool = False


class Requeue(SocketRequest[Jobs], ask="requeue"):
    """Runs jobs again under their ids. A running one is stopped first, and shows no final state in between.

    The SIGTERM may come before the reply, so a caller inside the job should ignore it.
    """

    jobs: list[str]


class Candidates(Message):
    """The jobs that can be cleaned with the bytes that each would free, and those that a live job still needs."""

    jobs: list[Status]
    sizes: list[int]
    spared: list[Status]
    undelivered: list[tuple[int, str]] = []  # noqa: RUF012
    """The jobs with files that are not in their project, each with where those are. Only named ones are in ``jobs``."""


class Cleanable(SocketRequest[Candidates], ask="cleanable"):
    """Asks what ``Clean`` could delete of these jobs, or of all the caller's."""

    jobs: list[str]
    states: list[str]
    older_than: float
    where: Selector = Selector()


class Cleaned(Message):
    """The jobs whose folders were deleted, and a sentence on each folder that could not be."""

    jobs: list[Status]
    passed_over: list[str] = []  # noqa: RUF012
    notifying: list[int] = []  # noqa: RUF012
    """The jobs that stay for now, since they have a message to send or their ``on_end`` to run."""


class Clean(SocketRequest[Cleaned], ask="clean"):
    """Deletes the folders of finished jobs."""

    jobs: list[tuple[int, str | None]]
    """Each id with the end time that the user was shown, so that a job that has been retried since is spared."""
