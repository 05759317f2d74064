"""Tells the user how to install the optional packages that an integration needs."""

import contextlib
import json
import shlex
import sys
from collections.abc import Iterator

from spooler.model.errors import SpoolError


class MissingExtra(SpoolError, ImportError):
    """An integration's library is not installed. Users' pickles can name this class, so it cannot move."""


@contextlib.contextmanager
def needs(extra: str) -> Iterator[None]:
    """Turns a failed import in its block into a ``MissingExtra`` that says how to install ``extra``."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(f"{error.name} is not installed; run {install_line(extra)}") from None


def install_line(extra: str) -> str:
    """Returns the command that installs an extra: pip's, or uv's in an environment that uv made without pip.

    It installs from wherever this copy came, since the name on PyPI is not ours.
    """
    from importlib import metadata
    from importlib.util import find_spec
    from urllib.parse import unquote, urlsplit

    try:
        package = metadata.distribution("batch-spooler")
        origin, installer = json.loads(package.read_text("direct_url.json") or "{}"), package.read_text("INSTALLER")
    except metadata.PackageNotFoundError:
        origin, installer = {}, None
    url, flags = origin.get("url", "PATH_TO_THE_CLONE"), ["-e"] * origin.get("dir_info", {}).get("editable", False)
    if vcs := origin.get("vcs_info"):
        # Debian 12's pip refuses a URL with no host, and one with the spaces that it has recorded itself.
        url = url.replace("file:///", "file://localhost/", 1).replace(" ", "%20")
        what = f"batch-spooler[{extra}] @ {vcs['vcs']}+{url}@{vcs['commit_id']}"
    elif url.startswith("http"):
        what = f"batch-spooler[{extra}] @ {url}"
    else:
        what = f"{unquote(urlsplit(url).path)}[{extra}]"
    if (installer or "").strip() == "uv" and not find_spec("pip"):
        return shlex.join(["uv", "pip", "install", "--python", sys.executable, *flags, what])
    return shlex.join([sys.executable, "-m", "pip", "install", *flags, what])
