"""Opens the page's port on loopback, says how to reach it, and serves until it is interrupted."""

import contextlib
import os
import secrets
import shlex
import socket
import sys

import uvicorn

from spooler.client.connection import DaemonDown, send
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.layout import Layout, own_name
from spooler.model.selector import Selector
from spooler.web.app import make_app

_ADDRESS = "127.0.0.1"
"""Never "localhost", which may also mean ::1, where another user could listen on the same port and get the token."""
_PATIENCE = 2.0


def _check_daemon(layout: Layout) -> None:
    """Raises if the daemon refuses the caller, or is too old to answer what the views ask."""
    send(layout, api.Ping(), _PATIENCE)
    try:
        send(layout, api.Search(where=Selector(), most=1, newest_first=True, after=1), _PATIENCE)
    except DaemonDown:
        raise
    except SpoolError:
        raise SpoolError("the daemon is of an earlier release than the page needs; restart it") from None


def serve(layout: Layout, port: int) -> None:
    """The token exists only in this process's memory and in the URL that it prints."""
    with contextlib.suppress(DaemonDown):  # the page says that
        _check_daemon(layout)
    token = secrets.token_hex(24)
    app = make_app(layout, token)
    try:
        listener = socket.create_server((_ADDRESS, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0).lower()
        raise SpoolError(f"cannot listen on port {port}: {cause}; leave out --port to get a free one") from None
    port = listener.getsockname()[1]
    print(f"http://{_ADDRESS}:{port}/?token={token}", flush=True)
    tunnel = shlex.join(["ssh", "-N", "-L", f"{port}:{_ADDRESS}:{port}", f"{own_name()}@{socket.gethostname()}"])
    print(f"From another machine, run this there and open the same URL:\n  {tunnel}", flush=True)
    print("Anyone who has the URL can act as you. Ctrl-C stops the page, and no job.", file=sys.stderr, flush=True)
    config = uvicorn.Config(
        app,
        log_level="error",
        access_log=False,  # it would show the token
        proxy_headers=False,
        server_header=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=30,
        timeout_graceful_shutdown=1,
    )
    uvicorn.Server(config).run([listener])
