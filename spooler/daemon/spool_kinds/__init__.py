"""Every way in which a personal spool and a shared one differ. No other module of the daemon reads ``shared``."""

from spooler.daemon.spool_kinds.base import SpoolKind
from spooler.daemon.spool_kinds.personal import PersonalSpool
from spooler.daemon.spool_kinds.shared import SharedSpool
from spooler.model.errors import SpoolError
from spooler.model.layout import Layout
from spooler.model.settings import Settings, read_settings

__all__ = ["SpoolKind", "kind_of", "reread_settings"]

_PERSONAL, _SHARED = PersonalSpool(), SharedSpool()


def kind_of(settings: Settings) -> SpoolKind:
    return _SHARED if settings.shared else _PERSONAL


def reread_settings(layout: Layout, kind: SpoolKind) -> Settings:
    """Reads the settings for a daemon that is running. Raises a SpoolError if it cannot take them."""
    settings = read_settings(layout.settings)
    if kind_of(settings) is not kind:
        raise SpoolError(f"{layout.settings}: shared cannot change while the daemon runs")
    return settings
