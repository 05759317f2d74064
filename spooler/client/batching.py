"""A loop of like submits does not wait for each to be accepted, so that the daemon can accept them in groups.

Each is safe in the inbox all the same. What the daemon would say of one, it has just said of those before it.
"""

import time
from typing import NamedTuple

from spooler.client.spool_client import SpoolClient
from spooler.client.subscriber import Subscriber
from spooler.model.layout import own_name
from spooler.model.options import Options
from spooler.model.states import ReasonCode
from spooler.model.status import Status, incomplete

_ONE_BY_ONE = 16
_MOST_AHEAD = 64
_LONGEST_GAP = 0.25


class Submitted(NamedTuple):
    """What is known of a drop just after its submit."""

    status: Status
    is_deferred: bool
    """True if the daemon has not been asked to accept the drop yet, so that the status is only a placeholder."""


class SubmitBatcher:
    def __init__(self, client: SpoolClient) -> None:
        self._client = client
        self._options: Options | None = None
        self._count, self._last_at = 0, 0.0
        self._last_deferred: str | None = None

    def submitted(self, ticket: str, options: Options) -> Submitted:
        options = options._replace(name=None)
        is_same_loop = options == self._options and time.monotonic() < self._last_at + _LONGEST_GAP
        self._count = count = self._count + 1 if is_same_loop else 1
        may_defer = count > _ONE_BY_ONE and count % _MOST_AHEAD != 0
        if is_deferred := may_defer and Subscriber.of(self._client.layout).is_connected():
            status = incomplete(ticket, own_name(), ReasonCode.ARRIVING, "being accepted")
            self._last_deferred = ticket
        else:
            self._options = None  # if the job is rejected, the next line raises and the count starts again
            status = self._client.submitted(ticket)
            self._options = options if status.id and not status.notes else None
        self._last_at = time.monotonic()
        return Submitted(status, is_deferred)

    def catch_up(self) -> None:
        """So that a name means the newest job that was submitted under it."""
        ticket, self._last_deferred = self._last_deferred, None
        if ticket:
            self._client.accepted(ticket)
