"""The states that a job can be in, and the reason codes that say why it is there.

``events.py`` has the moves between the states.
"""

from enum import auto

from spooler.model.backports import StrEnum


class State(StrEnum):
    """Where a job is in its life."""

    INCOMPLETE = "incomplete"  # a drop that is still in the inbox: it has no id and no folder yet
    QUEUED = "queued"
    HELD = "held"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    LOST = "lost"
    REJECTED = "rejected"

    @property
    def is_final(self) -> bool:
        return self not in _LIVE

    @property
    def predicate(self) -> str:
        """The words that follow a job's name in a sentence, as in "job 7 timed out"."""
        return _PREDICATES.get(self) or f"is {self}"


_LIVE = frozenset({State.INCOMPLETE, State.QUEUED, State.HELD, State.RUNNING})
_PREDICATES = {
    State.COMPLETED: "completed",
    State.FAILED: "failed",
    State.CANCELLED: "was cancelled",
    State.TIMEOUT: "timed out",
    State.OUT_OF_MEMORY: "ran out of memory",
    State.LOST: "was lost",
    State.REJECTED: "was rejected",
}
WAITING = frozenset({State.QUEUED, State.HELD})
RETRIED = frozenset({State.FAILED, State.TIMEOUT, State.LOST})
"""The endings after which the ``retries`` option runs a job again. More of the same memory would not help."""
REQUEUED = frozenset({State.TIMEOUT, State.LOST})
"""The endings after which the ``requeue`` option runs a job again. They say nothing against its code."""
FAILURES = RETRIED | {State.OUT_OF_MEMORY}


class ReasonCode(StrEnum):
    """Why a job is in its state, for programs. Code decides by this, and never by the text of the reason."""

    # A drop that is still in the inbox.
    ARRIVING = auto()
    STUCK = auto()
    DAEMON_DOWN = auto()

    # A drop that was rejected. TOO_LARGE is also a queued job for which the capacity has since become too small.
    BAD_DROP = auto()
    INCOMPLETE = auto()
    TOO_LARGE = auto()
    TOO_MANY = auto()
    TOO_FAST = auto()

    # What a job waits for. MEM and DEPENDENCY also end a job. DISK, DASK and PATH also hold up a running one.
    QUEUE = auto()
    CPUS = auto()
    MEM = auto()
    GPUS = auto()
    JOB_LIMIT = auto()
    USER_CAP = auto()
    ACCOUNT = auto()
    AT_ONCE = auto()
    RESERVED = auto()
    PREEMPTING = auto()
    DEPENDENCY = auto()
    BEGIN = auto()
    BACKOFF = auto()
    PAUSED = auto()
    MAINTENANCE = auto()
    DISK = auto()
    DASK = auto()
    PATH = auto()
    HELD = auto()

    # A running job. LAUNCHER_DIED and GPU_IDLE also end one, and the last two end an attempt.
    RUNNING = auto()
    STOPPING = auto()
    LAUNCHER_DIED = auto()
    UNKILLABLE = auto()
    GPU_IDLE = auto()
    PREEMPTED = auto()
    REQUEUED = auto()

    # How an attempt ended, as the daemon saw it.
    EXIT_CODE = auto()
    SIGNAL = auto()
    CANCELLED = auto()
    TIME = auto()
    GPU_MEM = auto()
    MACHINE_MEM = auto()
    PROCESSES = auto()
    MISSING_COMMAND = auto()
    MISSING_INTERPRETER = auto()
    BAD_INTERPRETER = auto()
    NO_RESULT = auto()
    REBOOT = auto()
    NO_RECORD = auto()
    NO_CLIENT = auto()
    NOT_DELIVERED = auto()

    # How an attempt ended, as its own process told. The executor cannot import this, and spells these as text.
    RETURNED = auto()
    NO_CALLS_LEFT = auto()  # as RETURNED, and every call of its growing sweep has now been claimed
    SYS_EXIT = auto()
    EXCEPTION = auto()
    BAD_CWD = auto()
    CANNOT_START = auto()
    BAD_BUNDLE = auto()
    MISSING_MODULE = auto()
    PYTHON_MISMATCH = auto()
    UNPICKLABLE_RESULT = auto()
    UNPICKLABLE_EXCEPTION = auto()
    WORKER_DIED = auto()
    RELAY_DIED = auto()

    TASKS = auto()  # a sweep, by how its tasks ended
    REBUILT = auto()  # the ledger was rebuilt, and the job's folder left a doubt

    @classmethod
    def parse(cls, text: str, default: "ReasonCode") -> "ReasonCode":
        """Reads a code from a file that a user, or a later release, may have written."""
        try:
            return cls(text)
        except ValueError:
            return default
