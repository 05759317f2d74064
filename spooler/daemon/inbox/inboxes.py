"""Keeps a pickup and an intake for each user's inbox."""

import asyncio
from collections.abc import Iterator
from typing import NamedTuple

from spooler.daemon.context import Context
from spooler.daemon.inbox.admission import Admission
from spooler.daemon.inbox.fetched import Fetcher
from spooler.daemon.inbox.inotify import Observer
from spooler.daemon.inbox.intake import Intake
from spooler.daemon.inbox.pickup import Pickup
from spooler.daemon.users import User


class Inbox(NamedTuple):
    """The two stages that serve one user's inbox."""

    pickup: Pickup
    intake: Intake


class Inboxes:
    """Gives every user an ``Inbox``, also those who come while the daemon runs."""

    def __init__(self, context: Context, admission: Admission, observer: Observer) -> None:
        self._context = context
        self._admission = admission
        self._observer = observer
        self._inboxes: dict[str, Inbox] = {}

    def of(self, user: User) -> Inbox:
        """Returns a user's inbox. The first call also finds the drops that the last daemon left half accepted."""
        if (name := user.account.name) not in self._inboxes:
            fetcher = Fetcher(self._context.paths, self._context.store.ledger, user.outbox)
            intake = Intake(self._context.store, user.outbox, self._admission, fetcher)
            with user.account.acting():
                intake.recover()
            self._inboxes[name] = Inbox(Pickup(self._context, user, intake, self._observer), intake)
        return self._inboxes[name]

    def open(self) -> None:
        for user in self._context.users:
            self.of(user)

    def half_accepted(self) -> Iterator[int]:
        """The ids of the jobs whose folders are not in the outbox yet."""
        return (job_id for user in self._context.users for job_id in self.of(user).intake.unfinished)

    def finish_accepting(self) -> None:
        for user in self._context.users:
            with user.account.acting():
                self.of(user).intake.resume()

    async def run(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            tasks.create_task(self.of(await self._context.users.added.get()).pickup.run())
