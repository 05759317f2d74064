"""Turns the URLs of ``notify`` into Apprise's services. These functions run only in a process of the URLs' owner.

Apprise's own messages may quote a URL, so its logging is switched off and none of its text is passed on.
"""

import logging
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from spooler.executor.paths import IMPORT_FOLDER
from spooler.model.extras import install_line

if TYPE_CHECKING:
    from apprise import NotifyBase

_OLDEST = (2, 4)
_WEBHOOKS = {"http": "json", "https": "jsons"}


def import_path() -> list[str]:
    """The folders from which a process that the daemon starts gets the daemon's own packages."""
    return [*filter(os.path.isabs, sys.path), IMPORT_FOLDER]


def name_of(url: str, position: int) -> str:
    """How a message refers to a URL without giving it away."""
    return f"URL {position} ({url.partition('://')[0]}://...)"


def service_for(url: str) -> "NotifyBase | None":
    import apprise

    logging.disable()
    try:
        return apprise.Apprise.instantiate(url)
    except Exception:  # a plugin's parser may raise anything
        return None


def why_unusable(urls: Sequence[str], path: Sequence[str]) -> str | None:
    """Why no message could be sent to one of these URLs. It sends nothing. ``path`` is from ``import_path``."""
    sys.path[:] = path
    try:
        import apprise
    except ImportError:
        return f"the daemon's Python lacks Apprise, which sends the messages; run {install_line('notify')}"
    if tuple(map(int, apprise.__version__.split(".")[:2])) < _OLDEST:
        return f"the daemon's Python has Apprise {apprise.__version__}, which is too old; run {install_line('notify')}"
    for position, url in enumerate(urls, 1):
        if service_for(url) is None:
            scheme = _WEBHOOKS.get(url.partition("://")[0].lower())
            way_out = f"for a plain webhook, start it with {scheme}://" if scheme else "check its scheme and its parts"
            return f"Apprise does not understand {name_of(url, position)}; {way_out}"
    return None
