"""A personal spool: it has one user, who also runs the daemon, so nothing needs to be defended against anyone."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

from spooler.daemon.spool_kinds.base import SpoolKind
from spooler.daemon.store.outbox import Outbox
from spooler.daemon.users import Caller, User, Users
from spooler.host.account import Account
from spooler.model.errors import SpoolError
from spooler.model.layout import Layout
from spooler.model.settings import Settings, UserLimits


class PersonalSpool(SpoolKind):
    """The rules of a personal spool."""

    state_mode = 0o700
    distrusts_launchers = False
    isolates_users = False
    distrusts_folder_names = False
    slows_floods = False
    logs_in_early = True
    most_jobs_without_cpus = None

    def check(self, layout: Layout, account: Account) -> None:
        if layout.users.is_dir():
            raise SpoolError(f"{layout.root} has been a shared spool; put shared = true back in {layout.settings}")

    def folders(self, layout: Layout) -> list[tuple[Path, int]]:
        return [(layout.boxes.inbox, 0o700), (layout.boxes.outbox, 0o755), (layout.boxes.intake, 0o700)]

    def output_folder(self, layout: Layout) -> Path:
        return layout.boxes.outbox

    def max_grace(self, limits: UserLimits) -> float:
        return math.inf

    def advice(self, settings: Settings) -> list[str]:
        return []

    def users(self, layout: Layout, settings: Callable[[], Settings]) -> Users:
        return _Owner(layout)


class _Owner(Users):
    """The spool's one user, who owns every job whatever name the ledger has for it."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._owner = self._add(Outbox(layout.boxes, Account.own()))

    def __iter__(self) -> Iterator[User]:
        return iter([self._owner])

    def __getitem__(self, name: str) -> User:
        return self._owner

    async def caller(self, uid: int) -> Caller:
        account = self._owner.account
        if uid not in (account.uid, 0):
            raise SpoolError("this spool belongs to another user")
        return Caller(account.name if uid == account.uid else "root", self._owner, True, own_names=(account.name,))

    async def refresh(self) -> None:
        pass
