"""The environment that a job inherits: its submitter's, or else that of its owner's login."""

import asyncio
import logging
from collections.abc import Callable
from typing import NamedTuple

from spooler.daemon.resources.job_cgroups import JobCgroups
from spooler.daemon.store.job_spec import JobSpec
from spooler.host.account import Account
from spooler.host.login import Login, fingerprint, log_in
from spooler.model.errors import Refused
from spooler.model.states import ReasonCode

log = logging.getLogger(__name__)


class _Cached(NamedTuple):
    """A cached login, with the account and the profile files' timestamps for which it is valid."""

    login: asyncio.Future[Login]
    account: Account
    profiles: list[int]


class LoginCache:
    """Runs each user's login shell once, and again when their account or one of their profile files changes."""

    def __init__(self, job_cgroups: JobCgroups) -> None:
        self._job_cgroups = job_cgroups
        self._cached: dict[str, _Cached] = {}

    def clear(self) -> None:
        self._cached.clear()

    async def for_job(self, account: Account, spec: JobSpec) -> Login:
        if spec.obstacle:
            raise Refused(ReasonCode.CANNOT_START, spec.obstacle)
        if spec.environment is None:
            return await asyncio.shield(self.log_in(account))
        return Login(spec.environment.inherited, spec.umask or 0)

    def log_in(self, account: Account) -> asyncio.Future[Login]:
        """Runs the user's login shell in a thread, unless the cached result is still valid."""
        cached, profiles = self._cached.get(account.name), fingerprint(account)
        has_failed = cached and cached.login.done() and cached.login.exception()
        if not cached or has_failed or (cached.account, cached.profiles) != (account, profiles):
            join_cgroups = self._job_cgroups.joiner_for(account)
            login = asyncio.get_running_loop().run_in_executor(None, _log_in, account, join_cgroups)
            cached = self._cached[account.name] = _Cached(login, account, profiles)
        return cached.login


def _log_in(account: Account, join_cgroups: Callable[[int], None] | None) -> Login:
    login = log_in(account, join_cgroups)
    if login.trouble:
        log.warning("drops of %s run without their login profile: %s", account.name, login.trouble)
    return login
