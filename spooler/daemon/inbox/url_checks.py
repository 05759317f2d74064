"""Finds out, before a drop is accepted, whether its ``notify`` URLs can be used.

Only Apprise knows that, and the daemon never imports it, so a helper process of the drop's owner is asked. That takes
half a second, so the answers are kept.
"""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from spooler.daemon.resources.job_cgroups import JobCgroups
from spooler.host import apprise_urls, helper
from spooler.host.account import Account
from spooler.model.errors import SpoolError

log = logging.getLogger(__name__)

_MOST_ANSWERS = 256
_REFUSAL_HOLDS = 3.0  # long enough for the intake to read it; after that, Apprise may have been installed


class _Answer(NamedTuple):
    """Why some URLs cannot be used, or None if they can."""

    problem: str | None
    valid_until: float


class UrlChecks:
    """The answers for each user's latest sets of URLs. One check at a time runs for a user."""

    def __init__(self, job_cgroups: JobCgroups) -> None:
        self._job_cgroups = job_cgroups
        self._answers: defaultdict[str, dict[tuple[str, ...], _Answer]] = defaultdict(dict)
        self._running: dict[str, asyncio.Task[None]] = {}

    def problem_with(self, user: str, urls: tuple[str, ...]) -> str | None:
        answer = self._answers[user].get(urls)
        return answer.problem if answer else None

    def is_checked(self, account: Account, urls: tuple[str, ...], on_done: Callable[[], None]) -> bool:
        """Whether ``problem_with`` has the answer. If not, ask again later, or when ``on_done`` is called."""
        if (answer := self._answers[account.name].get(urls)) and time.monotonic() < answer.valid_until:
            return True
        if account.name not in self._running:
            self._running[account.name] = asyncio.create_task(self._check(account, urls, on_done))
        return False

    async def check(self, account: Account, urls: tuple[str, ...]) -> None:
        """Waits until ``problem_with`` has the answer."""
        while urls and not self.is_checked(account, urls, on_done=lambda: None):
            await asyncio.shield(self._running[account.name])

    async def _check(self, account: Account, urls: tuple[str, ...], on_done: Callable[[], None]) -> None:
        problem = None
        try:
            joiner, path = self._job_cgroups.joiner_for(account), apprise_urls.import_path()
            problem = await helper.call_as(account, joiner, apprise_urls.why_unusable, urls, path)
        except (SpoolError, OSError) as error:  # the job must not wait for ever; a message that fails is noted
            log.warning("cannot check the notify URLs of %s: %s", account.name, type(error).__name__)
        answers = self._answers[account.name]
        holds = _REFUSAL_HOLDS if problem else math.inf
        answers[urls] = _Answer(str(problem)[:1000] if problem else None, time.monotonic() + holds)
        if len(answers) > _MOST_ANSWERS:
            del answers[next(iter(answers))]
        del self._running[account.name]
        on_done()
