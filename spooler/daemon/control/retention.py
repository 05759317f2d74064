"""Deletes finished jobs' folders once they are older than ``keep_for``, and reports how much each user's take."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable

from spooler.daemon.context import Context
from spooler.daemon.control.clean import Cleaner, has_ended_before
from spooler.daemon.faults import OngoingFault
from spooler.daemon.turns import in_turns
from spooler.daemon.wakeup import Wakeup
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.status import Status

log = logging.getLogger(__name__)

_EVERY = 3600.0


class Retention:
    """Does what ``spoolctl clean --older-than`` would, for each user who has ``keep_for``."""

    def __init__(self, context: Context, cleaner: Cleaner) -> None:
        self.wake = Wakeup()
        """An event to set when the settings have changed."""
        self._context = context
        self._cleaner = cleaner
        self._fault = OngoingFault("delete old jobs")

    async def run(self) -> None:
        while True:
            self.wake.clear()
            settings = self._context.resources.settings
            if any(limits.keep_for for limits in (settings.users, *settings.exceptions.values())):
                try:
                    await self._clean_old_jobs()
                    self._fault.clear()
                except (OSError, SpoolError) as error:
                    self._fault.report(error)
            await self.wake.wait(_EVERY)

    async def _clean_old_jobs(self) -> None:
        settings, now = self._context.resources.settings, time.time()

        def is_old(job: Status) -> bool:
            keep_for = settings.limits_of(job.user).keep_for
            return bool(keep_for and has_ended_before(job, now - keep_for) and not self._cleaner.undelivered(job))

        if old := await self._context.store.finished(is_old):
            for line in (await self._cleaner.clean(old)).passed_over:
                log.warning("%s", line)


async def disk_use(context: Context, cleaner: Cleaner, may_see: Callable[[str], bool]) -> list[api.UserDisk]:
    by_user = defaultdict(list)
    async for job in in_turns(await context.store.finished(lambda job: may_see(job.user))):
        by_user[job.user].append(job)
    return [
        api.UserDisk(
            user=user,
            jobs=len(jobs),
            size=sum(await cleaner.sizes(jobs)),
            oldest=min(job.ended or "" for job in jobs),
            keep_for=context.resources.settings.limits_of(user).keep_for,
        )
        for user, jobs in by_user.items()
    ]
