"""The control socket. It takes a client's identity from the kernel, and trusts nothing in a request's shape."""

import asyncio
import contextlib
import json
import logging
import socket
import struct
from collections import Counter, defaultdict
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from spooler.daemon.control import handlers
from spooler.daemon.control.caller_view import CallerView
from spooler.daemon.control.services import Services
from spooler.daemon.control.subscriptions import Subscription
from spooler.model import wire
from spooler.model.errors import SpoolError, explain

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 256
"""How many connections each user may have open."""
_PATIENCE = 30.0
_MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


class ControlServer:
    """Accepts connections on the control socket, and limits how much of the daemon each user can take up."""

    def __init__(self, path: Path, daemon: Services) -> None:
        self._path = path
        self._daemon = daemon
        self._connections: Counter[int] = Counter()
        self._subscribed: Counter[int] = Counter()
        self._turns: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._clients: set[asyncio.Task[None]] = set()

    async def open(self) -> None:
        self._path.unlink(missing_ok=True)  # we hold the lock, so any socket here is a dead daemon's
        listener = socket.socket(socket.AF_UNIX)
        with wire.address(self._path) as address:
            listener.bind(address)
        self._path.chmod(0o666)  # its folder's permissions decide who may reach it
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
        """Serves one connection, which carries either a single request or a subscription."""
        credentials = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        _, uid, _ = struct.unpack("iII", credentials)
        self._connections[uid] += 1
        try:
            with contextlib.suppress(OSError, ValueError):
                if self._connections[uid] > MAX_CONNECTIONS:
                    await _send(writer, _error(f"you have {MAX_CONNECTIONS} requests open already"))
                    return
                async with asyncio.timeout(_PATIENCE):
                    line = await reader.readline()
                if line == wire.FOLLOW:
                    await self._subscribe(uid, reader, writer)
                elif line:
                    await _unless_hung_up(reader, self._reply(line, uid, writer))
        finally:
            self._connections[uid] -= 1
            writer.transport.abort()

    async def _subscribe(self, uid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            caller = CallerView(await self._daemon.context.users.caller(uid), self._daemon)
            await Subscription(caller, self._daemon.context.store, self._subscribed, uid).serve(reader, writer)
        except (SpoolError, *_MISSHAPEN) as error:
            await _send(writer, _error(explain(error)))

    async def _reply(self, line: bytes, uid: int, writer: asyncio.StreamWriter) -> None:
        """Answers one request.

        A user's costly requests are served one at a time, so a flood or an unread answer holds up only that user.
        """
        if _is_light(line):
            await _send(writer, await self._answer(line, uid))
            return
        async with self._turns[uid]:
            answer = asyncio.create_task(self._answer(line, uid))
            try:
                await _send(writer, await asyncio.shield(answer))
            finally:
                await asyncio.wait([answer])  # a hang-up would not stop its thread, so it must not end the turn

    async def _answer(self, line: bytes, uid: int) -> bytes:
        try:
            return await handlers.answer(json.loads(line), uid, self._daemon)
        except (SpoolError, OSError) as error:
            return _error(explain(error))
        except _MISSHAPEN as error:
            log.debug("a request that was not understood", exc_info=True)
            return _error(f"the daemon does not understand the request ({error!r}); after an upgrade, restart it")


def _is_light(line: bytes) -> bool:
    try:
        return len(line) < 200 and handlers.is_light(json.loads(line))
    except (ValueError, LookupError, TypeError):
        return True


def _error(cause: str) -> bytes:
    return wire.encode({"error": cause})


async def _send(writer: asyncio.StreamWriter, answer: bytes) -> None:
    writer.transport.set_write_buffer_limits(0)
    writer.write(answer)
    with contextlib.suppress(OSError):
        async with asyncio.timeout(_PATIENCE):
            await writer.drain()


async def _unless_hung_up(reader: asyncio.StreamReader, work: Coroutine[Any, Any, None]) -> None:
    """Runs ``work``, and cancels it if the client hangs up first."""

    async def hang_up() -> None:
        with contextlib.suppress(ConnectionError):
            await reader.read(1)

    tasks = asyncio.create_task(work), asyncio.create_task(hang_up())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if tasks[0].done():
            tasks[0].result()
    finally:
        for task in tasks:
            task.cancel()
