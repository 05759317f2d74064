"""Imports ``pathlib`` without ``urllib.parse``, which takes twice as long to load as the rest of it.

``pathlib`` needs that only for ``as_uri``. From Python 3.13 on, it waits for such a call by itself.
"""

import sys
from types import ModuleType

_NAME = "urllib.parse"


def import_pathlib() -> None:
    """Call this before the process has threads, since one of those could get the stand-in for ``urllib.parse``."""
    if sys.version_info >= (3, 13) or _NAME in sys.modules:
        return
    stand_in = sys.modules[_NAME] = ModuleType(_NAME)
    vars(stand_in)["quote_from_bytes"] = _quote_from_bytes
    try:
        import pathlib  # noqa: F401
    except ImportError:  # a patched one, which wants more of it, is imported later in the usual way
        pass
    finally:
        del sys.modules[_NAME]


def _quote_from_bytes(data: bytes) -> str:
    from urllib.parse import quote_from_bytes

    return quote_from_bytes(data)
