"""A user's login environment, kept until a profile changes."""

import asyncio
import logging
from collections.abc import Callable

from spooler.host.account import Account
from spooler.host.login import Login, fingerprint, log_in

log = logging.getLogger(__name__)


class LoginCache:
    def __init__(self) -> None:
        self._login: asyncio.Future[Login] | None = None
        self._fingerprint: list[int] = []

    def forget(self) -> None:
        self._login = None

    def get(self, account: Account, place: Callable[[], Callable[[int], None] | None]) -> asyncio.Future[Login]:
        has_failed = self._login and self._login.done() and self._login.exception()
        profiles = fingerprint(account)
        if not self._login or has_failed or profiles != self._fingerprint:
            self._fingerprint = profiles
            self._login = asyncio.get_running_loop().run_in_executor(None, _log_in, account, place())
        return asyncio.shield(self._login)


def _log_in(account: Account, place: Callable[[int], None] | None) -> Login:
    login = log_in(account, place)
    if login.trouble:
        log.warning("drops of %s run without their login profile: %s", account.name, login.trouble)
    return login
