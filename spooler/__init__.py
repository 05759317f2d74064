"""A batch queue for one Linux server. The interface is the spool's files and ``spoolctl``; submodules are private."""

__version__ = "0.1.0"
__all__: list[str] = []
