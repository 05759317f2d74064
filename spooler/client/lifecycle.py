"""An alias for clients that started under 0.1.0, which import this name when they find the daemon down."""

from spooler.client.admin.daemon_control import start_unasked

__all__ = ["start_unasked"]
