"""The owner's login environment, kept until a profile changes."""

import asyncio
import logging

from spooler.host.account import Account
from spooler.host.login import Login, fingerprint, log_in

log = logging.getLogger(__name__)


class Logins:
    def __init__(self, account: Account) -> None:
        self._account = account
        self.refresh()

    def refresh(self) -> None:
        """Begins at once, so that a drop seldom has to wait for a slow profile."""
        self._fingerprint = fingerprint(self._account)
        self._login = asyncio.get_running_loop().run_in_executor(None, self._log_in)

    async def get(self) -> Login:
        has_failed = self._login.done() and self._login.exception()
        if has_failed or fingerprint(self._account) != self._fingerprint:
            self.refresh()
        return await asyncio.shield(self._login)

    def _log_in(self) -> Login:
        login = log_in(self._account)
        if login.trouble:
            log.warning("drops of %s run without their login profile: %s", self._account.name, login.trouble)
        return login
