"""The control socket. It takes a client's identity from the kernel, and trusts nothing in a request's shape."""

import asyncio
import contextlib
import json
import logging
import socket
import struct
from pathlib import Path
from typing import Any

from spooler.daemon.requests import Requests
from spooler.model import wire
from spooler.model.errors import SpoolError, explain

log = logging.getLogger(__name__)


class Control:
    def __init__(self, path: Path, uid: int, requests: Requests) -> None:
        self._path = path
        self._uid = uid
        self._requests = requests
        self._clients: set[asyncio.Task[None]] = set()

    async def open(self) -> None:
        self._path.unlink(missing_ok=True)  # a dead daemon's: we hold the lock
        listener = socket.socket(socket.AF_UNIX)
        with wire.address(self._path) as address:
            listener.bind(address)
        self._server = await asyncio.start_unix_server(
            self._on_connection, sock=listener, limit=wire.MAX_REQUEST, backlog=1024
        )

    def close(self) -> None:
        self._server.close()
        for client in self._clients:
            client.cancel()

    def _on_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = asyncio.create_task(self._serve(reader, writer))
        self._clients.add(client)
        client.add_done_callback(self._clients.discard)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """One request a connection. A client that hangs up takes its request with it."""
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, ValueError):
            credentials = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            _, uid, _ = struct.unpack("iII", credentials)
            if not (line := await reader.readline()):
                return
            answer = asyncio.create_task(self._answer(line, uid))
            hang_up = asyncio.create_task(_hang_up(reader))
            try:
                await asyncio.wait((answer, hang_up), return_when=asyncio.FIRST_COMPLETED)
                if answer.done():
                    writer.write(wire.encode(answer.result()))
                    await writer.drain()
            finally:
                answer.cancel()
                hang_up.cancel()

    async def _answer(self, line: bytes, uid: int) -> dict[str, Any]:
        if uid not in (self._uid, 0):
            return {"error": "this spool belongs to another user"}
        try:
            return await self._requests.carry_out(json.loads(line), uid)
        except (SpoolError, OSError) as error:
            return {"error": explain(error)}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            log.debug("a request that was not understood", exc_info=True)
            return {"error": f"the daemon does not understand the request ({error!r}); after an upgrade, restart it"}


async def _hang_up(reader: asyncio.StreamReader) -> None:
    with contextlib.suppress(ConnectionError):
        await reader.read(1)
