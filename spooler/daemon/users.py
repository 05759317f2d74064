"""The spool's users, each with their pair of boxes and the stages that serve it. A personal spool has one."""

import asyncio
import contextlib
import grp
import logging
import os
import pwd
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from spooler.daemon.store.outbox import Outbox
from spooler.host.account import Account
from spooler.host.rights import Rights
from spooler.model import durable
from spooler.model.errors import SpoolError, explain
from spooler.model.layout import Layout
from spooler.model.settings import Settings

log = logging.getLogger(__name__)

_NOBODY = 65534


@dataclass
class User:
    outbox: Outbox
    barred: str | None = None
    """Why nothing of theirs is taken or started."""

    @property
    def account(self) -> Account:
        return self.outbox.account


@dataclass(frozen=True)
class Caller:
    name: str
    user: User | None
    is_admin: bool
    why_no_user: str = ""

    def may_see(self, owner: str) -> bool:
        return self.is_admin or bool(self.user and self.user.account.name == owner)


class Users:
    def __init__(self, layout: Layout, settings: Callable[[], Settings]) -> None:
        self._layout = layout
        self._settings = settings
        self.added = asyncio.Queue[User]()
        """Each user once, as they become known, for the stage that serves their inbox."""
        self._users: dict[str, User] = {}
        self._owner: User | None = None
        self._groups: dict[str | None, int | None] = {}

    def __iter__(self) -> Iterator[User]:
        return iter([self._owner] if self._owner else list(self._users.values()))

    def open(self) -> None:
        if not self._settings().shared:
            self._owner = self._add(Outbox(self._layout.boxes, Account.own()))
            return
        self._apply(*self._look_up_all(os.listdir(self._layout.users)))

    def __getitem__(self, name: str) -> User:
        """Of any job in the ledger, even if its owner has left."""
        return self._owner or self._users.get(name) or self._enrol(name, Account.look_up(name))

    async def caller(self, uid: int) -> Caller:
        if self._owner:
            if uid not in (self._owner.account.uid, 0):
                raise SpoolError("this spool belongs to another user")
            return Caller(self._owner.account.name if uid == self._owner.account.uid else "root", self._owner, True)
        if uid == 0:
            return Caller("root", None, True, "nothing runs as root on a shared spool; submit as an ordinary user")
        user = next((user for user in self if user.account.uid == uid and not user.barred), None)
        account = user.account if user else await asyncio.to_thread(Account.look_up, uid)
        if not account:
            return Caller(str(uid), None, False, f"uid {uid} has no account on this machine")
        is_admin = self._is_in(account, self._settings().admin_group)
        if not user and not self._why_barred(account.name, account):
            user = self._enrol(account.name, account)
        user = user or next((user for user in self if user.account.uid == uid), None)
        return Caller(account.name, user, is_admin, self._why_barred(account.name, account) or "")

    async def refresh(self) -> None:
        """Catch up with accounts and groups, and make a pair for each member of the allowed group."""
        if not self._owner:
            self._apply(*await asyncio.to_thread(self._look_up_all, list(self._users)))

    def _look_up_all(self, names: list[str]) -> tuple[dict[str | None, int | None], dict[str, Account | None]]:
        settings = self._settings()
        groups: dict[str | None, int | None] = {}
        for name in filter(None, (settings.admin_group, settings.allowed_group)):
            groups[name] = None
            with contextlib.suppress(KeyError):
                group = grp.getgrnam(name)
                groups[name] = group.gr_gid
                if name == settings.allowed_group:
                    members = [*group.gr_mem, *(e.pw_name for e in pwd.getpwall() if e.pw_gid == group.gr_gid)]
                    names = names + [member for member in members if (found := Account.look_up(member)) and found.uid]
        return groups, {name: Account.look_up(name) for name in sorted(set(names))}

    def _apply(self, groups: dict[str | None, int | None], accounts: dict[str, Account | None]) -> None:
        for name, gid in groups.items():
            if gid is None and self._groups.get(name, 0) is not None:
                log.error("%s names the group %s, which does not exist", self._layout.settings, name)
        self._groups = groups
        for name, account in accounts.items():
            self._enrol(name, account)

    def _is_in(self, account: Account, group: str | None) -> bool:
        return bool(account.rights and self._groups.get(group) in account.rights.groups)

    def _why_barred(self, name: str, account: Account | None) -> str | None:
        settings, owner = self._settings(), self._pair_owner(name)
        if not account:
            return f"there is no account called {name} any more"
        if account.uid == 0 or "/" in name or name.startswith("."):
            return f"nothing runs as {name} on a shared spool"
        if owner not in (None, account.uid):
            return f"{self._layout.users / name} was made for uid {owner}, and {name} is now uid {account.uid}"
        if settings.allowed_group and not any(
            self._is_in(account, g) for g in (settings.allowed_group, settings.admin_group)
        ):
            return f"{name} is not in the group {settings.allowed_group}, which this spool serves"
        return None

    def _pair_owner(self, name: str) -> int | None:
        try:
            return self._layout.boxes_of(name).outbox.lstat().st_uid or None
        except OSError:
            return None

    def _enrol(self, name: str, account: Account | None) -> User:
        barred, owner = self._why_barred(name, account), self._pair_owner(name)
        if not account or not account.uid or owner not in (None, account.uid):
            uid = owner or _NOBODY  # enough to see out a job that is still running
            account = Account(name, uid, "/", "/bin/sh", Rights(uid, _NOBODY, ()))
        if not barred:
            try:
                self._make_pair(account)
            except OSError as error:
                barred = f"cannot make the boxes of {name}: {explain(error)}"
        if not (user := self._users.get(name)):
            user = self._users[name] = self._add(Outbox(self._layout.boxes_of(name), account))
        elif user.account != account:  # new groups, which no process that is already running has
            user.outbox.account = account
        user.barred = barred
        return user

    def _add(self, outbox: Outbox) -> User:
        self.added.put_nowait(user := User(outbox))
        return user

    def _make_pair(self, account: Account) -> None:
        """What lies above the two boxes is root's, so their owner cannot swap them for links."""
        boxes = self._layout.boxes_of(account.name)
        assert account.rights
        for box in (boxes.inbox, boxes.outbox):
            durable.make_folder(box, 0o700)
            if box.lstat().st_uid == 0:
                os.chown(box, account.uid, account.rights.gid, follow_symlinks=False)
                log.info("created %s", box)
