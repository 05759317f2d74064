"""A job's states, and the only moves between them."""

from enum import StrEnum


class State(StrEnum):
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
        return self not in (State.INCOMPLETE, State.QUEUED, State.HELD, State.RUNNING)


MOVES = {
    State.QUEUED: {State.QUEUED, State.RUNNING, State.CANCELLED},
    State.RUNNING: {State.RUNNING, State.COMPLETED, State.FAILED, State.CANCELLED, State.LOST},
}
