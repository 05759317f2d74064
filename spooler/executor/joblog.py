"""An alias for jobs that started under 0.1.0, which import this name when they first ask for a logger."""

from .injob.joblog import attach

__all__ = ["attach"]
