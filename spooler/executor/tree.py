"""An alias for programs that started under 0.1.0, which import this name when they first log a metric."""

from .system.procfs import identify

__all__ = ["identify"]
