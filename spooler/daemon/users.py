"""The users of a spool, and the callers on its socket. ``spool_kinds/`` says who they are on each kind of spool."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from spooler.daemon.store.outbox import Outbox
from spooler.host.account import Account


@dataclass
class User:
    """Someone who has an inbox and an outbox here."""

    outbox: Outbox
    barred: str | None = None
    """Why their drops are not accepted and their jobs not started. None if they are."""

    @property
    def account(self) -> Account:
        return self.outbox.account


@dataclass(frozen=True)
class Caller:
    """The account at the other end of a connection to the control socket."""

    name: str
    user: User | None
    """The caller as a user. None for root on a shared spool, and for an account that the spool does not serve."""
    is_admin: bool
    why_no_user: str = ""
    own_names: tuple[str, ...] = ()
    """The names under which the caller has jobs. An account that was renamed has its earlier names too."""

    def may_see(self, owner: str) -> bool:
        return self.is_admin or owner in self.own_names


class Users(ABC):
    """All the users that the daemon knows of."""

    def __init__(self) -> None:
        self.added = asyncio.Queue[User]()
        """A queue that gets each user once, as they become known, for the stage that serves their inbox."""
        self.warnings: list[str] = []
        """A sentence on each account or group that the settings name, and that does not exist."""

    def _add(self, outbox: Outbox) -> User:
        self.added.put_nowait(user := User(outbox))
        return user

    @abstractmethod
    def __iter__(self) -> Iterator[User]: ...

    @abstractmethod
    def __getitem__(self, name: str) -> User:
        """Returns the owner of a job in the ledger, even one whose account is gone."""

    @abstractmethod
    async def caller(self, uid: int) -> Caller:
        """Identifies the caller with this uid. Raises a SpoolError if they may make no request at all."""

    @abstractmethod
    async def refresh(self) -> None:
        """Catches up with changes to the machine's accounts and groups."""
