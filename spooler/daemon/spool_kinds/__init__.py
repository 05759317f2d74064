"""Every way in which a personal spool and a shared one differ. No other module of the daemon reads ``shared``."""

from spooler.daemon.spool_kinds.base import SpoolKind
from spooler.daemon.spool_kinds.personal import PersonalSpool
from spooler.daemon.spool_kinds.shared import SharedSpool
from spooler.model.settings import Settings

__all__ = ["SpoolKind", "kind_of"]

_PERSONAL, _SHARED = PersonalSpool(), SharedSpool()


def kind_of(settings: Settings) -> SpoolKind:
    return _SHARED if settings.shared else _PERSONAL
