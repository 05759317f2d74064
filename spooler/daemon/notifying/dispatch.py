"""Reads the owed notifications from the ledger, and decides when each is carried out, and which go as one summary."""

import asyncio
import contextlib
import os
import time
from collections import defaultdict, deque

from spooler.daemon.context import Context
from spooler.daemon.notifying import allowance, delivery
from spooler.daemon.notifying.allowance import Allowance
from spooler.daemon.notifying.delivery import Deliveries, label_of
from spooler.daemon.notifying.notifier_process import NotifierProcess
from spooler.daemon.store.owed import Owed
from spooler.daemon.turns import in_turns
from spooler.model.errors import SpoolError
from spooler.model.notification import ON_END

_PAGE = 1000


class Channel:
    """The messages that wait for one user's set of URLs. They are sent in order. It does no I/O."""

    def __init__(self, now: float) -> None:
        self.waiting: deque[Owed] = deque()
        self.is_served = False
        self._allowance = Allowance(now)
        self._last_news = now
        self._is_urgent = False

    def add(self, owed: Owed, now: float) -> None:
        self._is_urgent = owed.is_failure or owed.is_warning or (self._is_urgent and bool(self.waiting))
        self.waiting.append(owed)
        self._last_news = now

    def wait(self, now: float) -> float:
        return self._allowance.wait(now, self._last_news, self._is_urgent)

    def take(self, now: float) -> list[Owed]:
        """The next message by itself while the allowance covers them all, and otherwise all of them for a summary."""
        count = 1 if len(self.waiting) <= self._allowance.left(now) else len(self.waiting)
        self._allowance.take(now, is_summary=count > 1)
        return [self.waiting.popleft() for _ in range(count)]


class Notifications:
    """The stage that serves the ledger's table of notifications. While that is empty, it only sleeps."""

    def __init__(self, context: Context, tasks: asyncio.TaskGroup) -> None:
        self._context = context
        self._store = context.store
        self._tasks = tasks
        self._deliveries = Deliveries(context)
        self._channels: dict[tuple[str, tuple[str, ...]], Channel] = {}
        self._commands: defaultdict[str, deque[Owed]] = defaultdict(deque)
        self._runners: defaultdict[str, int] = defaultdict(int)
        self._read_up_to = 0
        self._left_over: dict[str, str] = {}
        """The records that the last daemon left and no notification has claimed yet, by label, with their users."""

    async def run(self) -> None:
        wake = self._store.has_owed
        with contextlib.suppress(OSError):
            names = os.listdir(self._context.layout.notifier_records)
            self._left_over = dict(name.split(".", 1) for name in names if "." in name)
        while True:
            wake.clear()
            with contextlib.suppress(SpoolError):  # the ledger is damaged, and the daemon is about to rebuild it
                await self._deliveries.persist(self._read_new)
                while self._left_over:
                    self._tasks.create_task(self._remove_left_over(*self._left_over.popitem()))
            await wake.wait()

    async def _read_new(self) -> None:
        """Sorts the new notifications into their queues. It serves those last, so that a backlog is seen whole."""
        while page := self._store.ledger.notifications(self._read_up_to, _PAGE):
            async for owed in in_turns(page):
                self._sort(owed)
                self._read_up_to = owed.number
        for channel in self._channels.values():
            if channel.waiting and not channel.is_served:
                channel.is_served = True
                self._resume(channel)
                self._tasks.create_task(self._serve(channel))
        for user, commands in self._commands.items():
            for _ in range(min(len(commands), delivery.AT_ONCE - self._runners[user])):
                self._runners[user] += 1
                self._tasks.create_task(self._run_commands(user))

    def _sort(self, owed: Owed) -> None:
        if owed.kind == ON_END:
            self._left_over.pop(label_of([owed]), None)
            self._commands[owed.user].append(owed)
            return
        urls: tuple[str, ...] = ()
        with contextlib.suppress(SpoolError):  # the delivery meets it too, and notes it
            urls = self._deliveries.urls_for(owed)
        now = time.monotonic()
        self._channels.setdefault((owed.user, urls), Channel(now)).add(owed, now)

    def _resume(self, channel: Channel) -> None:
        """Goes on with the messages that the last daemon had begun, in the same batches, so that none comes twice."""
        while self._left_over and (batch := self._begun_batch(channel.waiting)):
            del self._left_over[label_of(batch)]
            for _ in batch:
                channel.waiting.popleft()
            self._tasks.create_task(self._deliveries.send(batch, asyncio.Event()))

    def _begun_batch(self, waiting: deque[Owed]) -> list[Owed]:
        """The first of these notifications, as many as have one record together."""
        batch = []
        for owed in waiting:
            batch.append(owed)
            if label_of(batch) in self._left_over:
                return batch
        return []

    async def _run_commands(self, user: str) -> None:
        while self._commands[user]:
            await self._deliveries.run_on_end(self._commands[user].popleft())
        self._runners[user] -= 1

    async def _serve(self, channel: Channel) -> None:
        while channel.waiting:
            if pause := channel.wait(now := time.monotonic()):
                await asyncio.sleep(min(pause, allowance.QUIET_FOR))  # something urgent may come meanwhile
                continue
            self._tasks.create_task(self._deliveries.send(channel.take(now), tried := asyncio.Event()))
            await tried.wait()
        channel.is_served = False

    async def _remove_left_over(self, label: str, user: str) -> None:
        """Lets the notifier of a notification that is no longer known end, and removes its record."""
        process = NotifierProcess(self._context, self._context.users[user], label, delivery.ON_END_TAKES)
        with contextlib.suppress(OSError):
            await process.adopt()
        process.remove()
