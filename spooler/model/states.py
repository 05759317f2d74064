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
        return self not in _LIVE


_LIVE = frozenset({State.INCOMPLETE, State.QUEUED, State.HELD, State.RUNNING})
RETRIED = frozenset({State.FAILED, State.TIMEOUT, State.LOST})
"""What the ``retries`` option answers. More of the same memory would not help."""
FAILURES = RETRIED | {State.OUT_OF_MEMORY}

_ENDINGS = FAILURES | {State.COMPLETED, State.CANCELLED}

MOVES: dict[State, frozenset[State]] = {
    State.QUEUED: frozenset({State.QUEUED, State.HELD, State.RUNNING, State.CANCELLED}),
    State.HELD: frozenset({State.QUEUED, State.CANCELLED}),
    State.RUNNING: _ENDINGS | {State.RUNNING},
    **dict.fromkeys(_ENDINGS, frozenset({State.QUEUED})),  # a retry
}
