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
_COMMANDS_AT_ONCE = 2


class _Channel:
    """The messages that wait for one user's set of URLs. They are sent in order."""

    def __init__(self) -> None:
        self.waiting: deque[Owed] = deque()
        self.allowance = Allowance(time.monotonic())
        self.last_news = 0.0
        self.is_served = False


class Notifications:
    """The stage that serves the ledger's table of notifications. While that is empty, it only sleeps."""

    def __init__(self, context: Context, tasks: asyncio.TaskGroup) -> None:
        self._context = context
        self._store = context.store
        self._tasks = tasks
        self._deliveries = Deliveries(context)
        self._channels: defaultdict[tuple[str, tuple[str, ...]], _Channel] = defaultdict(_Channel)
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
        for (user, _), channel in list(self._channels.items()):
            if channel.waiting and not channel.is_served:
                channel.is_served = True
                self._tasks.create_task(self._serve(user, channel))
        for user, commands in self._commands.items():
            for _ in range(min(len(commands), _COMMANDS_AT_ONCE - self._runners[user])):
                self._runners[user] += 1
                self._tasks.create_task(self._run_commands(user))

    def _sort(self, owed: Owed) -> None:
        has_record = self._left_over.pop(label_of([owed]), None)
        if owed.kind == ON_END:
            self._commands[owed.user].append(owed)
        elif has_record:
            self._tasks.create_task(self._deliveries.send([owed], asyncio.Event()))
        else:
            urls: tuple[str, ...] = ()
            with contextlib.suppress(SpoolError):  # the delivery meets it too, and notes it
                urls = self._deliveries.urls_for(owed)
            channel = self._channels[owed.user, urls]
            channel.waiting.append(owed)
            channel.last_news = time.monotonic()

    async def _run_commands(self, user: str) -> None:
        while self._commands[user]:
            await self._deliveries.run_on_end(self._commands[user].popleft())
        self._runners[user] -= 1

    async def _serve(self, user: str, channel: _Channel) -> None:
        """Sends each message by itself while the allowance covers them all, and otherwise a summary."""
        while waiting := channel.waiting:
            now, is_idle = time.monotonic(), not self._has_live_jobs(user)
            if pause := channel.allowance.wait(now, channel.last_news if is_idle else None):
                await asyncio.sleep(min(pause, allowance.QUIET_FOR))
                continue
            count = 1 if len(waiting) <= channel.allowance.left(now) else len(waiting)
            channel.allowance.take(now, is_summary=count > 1)
            self._tasks.create_task(
                self._deliveries.send([waiting.popleft() for _ in range(count)], tried := asyncio.Event())
            )
            await tried.wait()
        channel.is_served = False

    def _has_live_jobs(self, user: str) -> bool:
        return bool(self._store.waiting[user]) or any(job.user == user for job in self._store.live.values())

    async def _remove_left_over(self, label: str, user: str) -> None:
        """Lets the notifier of a notification that is no longer known end, and removes its record."""
        process = NotifierProcess(self._context, self._context.users[user], label, delivery.ON_END_TAKES)
        with contextlib.suppress(OSError):
            await process.adopt()
        process.remove()
