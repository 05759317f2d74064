"""Finds and connects to a Dask cluster, and tells the daemon whether it can be reached.

It reads the user's files and uses the network, so it runs in a process of that user and never in the daemon.
"""

from __future__ import annotations

import contextlib
import difflib
import importlib
import json
import logging
import os
import re
import select
import sys
from typing import Any

_CONNECT_TIMEOUT, _PROBE_EVERY = 5.0, 1.0


class Unreachable(Exception):
    """The cluster's address cannot be found, or its scheduler does not answer. The message is for the job's status."""


def connect(name: str) -> Any:
    distributed = importlib.import_module("distributed")
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # it would write into the job's stderr
    address = _address(name)
    try:
        return distributed.Client(address, timeout=_CONNECT_TIMEOUT, set_as_default=False, name="spooler")
    except Exception as error:
        cause = "no answer" if isinstance(error, OSError) else " ".join(str(error).split())[:200]
        raise Unreachable(f"cannot reach {address}: {cause}") from None


def _address(name: str) -> str:
    """Returns the scheduler's address, given an address, a scheduler file, or a name in the user's clusters.toml."""
    if not re.search(r"[:/]|\.json$", name):
        home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        path = os.path.join(home, "spooler", "clusters.toml")
        toml = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")
        name = _read_field(path, toml.loads, name)
    if name.startswith(("/", "~")):
        return _read_field(os.path.expanduser(name), json.loads, "address")
    return name


def _read_field(path: str, parse: Any, key: str) -> str:
    """Returns the text under ``key`` in a TOML or JSON file. The key's case need not match.

    The executor has only the standard library, so it cannot use ``model.text.decode``.
    """
    try:
        with open(path, "rb") as file:
            data = file.read(1 << 20)
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
        table = dict(parse(re.sub("\r\n?", "\n", text)).items())
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise Unreachable(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    spelled = {known.casefold(): known for known in table}
    value = table.get(key if key in table else spelled.get(key.casefold()))
    if not isinstance(value, str) or not value.strip():
        nearest = difflib.get_close_matches(key.casefold(), spelled, n=1) if value is None else []
        hint = f"; did you mean {spelled[nearest[0]]}?" if nearest else ""
        raise Unreachable(f'{path} has no line such as {key} = "tcp://host:8786"{hint}')
    return value.strip()


def workers(client: Any) -> list[tuple[int, dict[str, float]]]:
    """Returns the number of threads and the resources of each worker."""
    found = client.sync(client.scheduler.identity, callback_timeout=_CONNECT_TIMEOUT)["workers"].values()
    return [(worker["nthreads"], dict(worker["resources"])) for worker in found]


def probe(name: str) -> None:
    """Polls the cluster, and writes a line of JSON to the daemon's socket whenever what it finds changes.

    It exits when the daemon closes that socket.
    """
    client, reported = None, None
    while True:
        try:
            client = client or connect(name)
            found: dict[str, Any] = {
                "workers": [[n, {k.upper(): v for k, v in has.items()}] for n, has in workers(client)]
            }
        except ImportError:
            sys.exit(1)  # the job's own relay will say what to install
        except Exception as error:
            found = {"trouble": str(error) if isinstance(error, Unreachable) else "the connection was lost"}
            if client:
                with contextlib.suppress(Exception):
                    client.close(timeout=1)
            client = None
        if found != reported:
            reported = found
            with contextlib.suppress(OSError):
                os.write(0, json.dumps(found).encode() + b"\n")
        if select.select([0], [], [], _PROBE_EVERY)[0]:
            os._exit(0)
