"""Logging a fault that may last, such as a full disk: once when it starts, and once when it is over."""

import errno
import logging

from spooler.model.errors import SpoolError, explain

log = logging.getLogger(__name__)

RETRY_AFTER = 1.0

_TRANSIENT = {
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EIO,
    errno.EROFS,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOMEM,
    errno.EAGAIN,
}


def is_transient(error: BaseException) -> bool:
    """True if the machine is at fault and not the job, so that trying again later makes sense."""
    return isinstance(error, OSError) and error.errno in _TRANSIENT


class OngoingFault:
    """Tracks whether one activity is failing, and logs only its first failure and its recovery."""

    def __init__(self, activity: str) -> None:
        self._activity = activity
        self.cause: str | None = None

    def report(self, error: BaseException) -> None:
        is_a_bug = not isinstance(error, OSError | SpoolError)
        if self.cause is None:
            log.error("cannot %s, and will keep trying: %s", self._activity, explain(error), exc_info=is_a_bug)
        self.cause = explain(error)

    @property
    def notice(self) -> str | None:
        return self.cause and f"the daemon cannot {self._activity}, and keeps trying: {self.cause}"

    def clear(self) -> None:
        if self.cause is not None:
            log.info("can %s again", self._activity)
        self.cause = None
