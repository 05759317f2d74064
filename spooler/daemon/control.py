"""The control socket. It takes a client's identity from the kernel, and trusts nothing in a request's shape."""

import asyncio
import contextlib
import json
import logging
import os
import socket
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

from spooler.daemon.desk import Desk
from spooler.model import wire
from spooler.model.errors import SpoolError, explain
from spooler.model.units import parse_count, parse_duration

log = logging.getLogger(__name__)


class Control:
    def __init__(self, path: Path, uid: int, desk: Desk, stop: Callable[[], None]) -> None:
        self._path = path
        self._uid = uid
        self._desk = desk
        self._stop = stop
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
            return await self._carry_out(json.loads(line), uid)
        except (SpoolError, OSError) as error:
            return {"error": explain(error)}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            log.debug("a request that was not understood", exc_info=True)
            return {"error": f"the daemon does not understand the request ({error!r}); after an upgrade, restart it"}

    async def _carry_out(self, request: dict[str, Any], uid: int) -> dict[str, Any]:
        desk = self._desk
        match request["ask"]:
            case "ping":
                return {"pid": os.getpid()}
            case "stop":
                log.info("uid %d asks the daemon to stop", uid)
                self._stop()
                return {"pid": os.getpid()}
            case "list":
                jobs = desk.listing(bool(request["all"]))
            case "find":
                jobs = [desk.find(job) for job in request["jobs"]]
            case "accept":
                jobs = [await desk.accept(request["ticket"])]
            case "wait":
                jobs = [await desk.wait(parse_count(request["id"], most=2**62))]
            case "kill":
                grace = None if request["grace"] is None else parse_duration(request["grace"])
                jobs = await desk.kill(request["jobs"], grace)
            case other:
                raise KeyError(other)
        return {"jobs": [status.to_json() for status in jobs]}


async def _hang_up(reader: asyncio.StreamReader) -> None:
    with contextlib.suppress(ConnectionError):
        await reader.read(1)
