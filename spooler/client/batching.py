"""Speeds up a loop of similar submits, by not waiting for the daemon to accept each one.

The daemon can then accept them in groups. Each drop is safe in the inbox all the same, and the daemon is unlikely to
object to one, since it has just accepted others with the same options.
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
    """Decides, for each submit of one ``Spool``, whether to wait until the daemon has accepted it.

    In a quick run of submits with the same options, it waits for the first 16 and then for every 64th.
    """

    def __init__(self, client: SpoolClient) -> None:
        self._client = client
        self._options: Options | None = None
        self._notes: tuple[str, ...] = ()
        """Those of the last job that was waited for. A note that every job gets does not end a run."""
        self._count, self._last_at = 0, 0.0
        self._last_deferred: str | None = None

    def submitted(self, ticket: str, options: Options) -> Submitted:
        """Has a new drop accepted, or defers that. Raises a SpoolError if it waited and the job was rejected."""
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
            has_no_news = not status.notes or status.notes == self._notes
            self._options, self._notes = options if status.id and has_no_news else None, status.notes
        self._last_at = time.monotonic()
        return Submitted(status, is_deferred)

    def catch_up(self) -> None:
        """Waits until the last deferred drop is accepted, so that a name means the newest job submitted under it."""
        ticket, self._last_deferred = self._last_deferred, None
        if ticket:
            self._client.accepted(ticket)
