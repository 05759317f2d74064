"""A shared spool: root runs the daemon for the machine's accounts, none of which may harm another."""

import asyncio
import contextlib
import grp
import logging
import math
import os
import pwd
from collections.abc import Callable, Iterator
from pathlib import Path

from spooler.daemon.spool_kinds.base import SpoolKind
from spooler.daemon.store.outbox import Outbox
from spooler.daemon.users import Caller, User, Users
from spooler.host import rights
from spooler.host.account import Account
from spooler.host.rights import Rights
from spooler.model import durable
from spooler.model.errors import SpoolError, explain
from spooler.model.layout import Layout, check_only_root_can_change
from spooler.model.settings import Settings, UserLimits

log = logging.getLogger(__name__)

_NOBODY = 65534


class SharedSpool(SpoolKind):
    """The rules of a shared spool."""

    state_mode = 0o711  # users must reach the socket, and no more
    distrusts_launchers = True
    isolates_users = True
    distrusts_folder_names = True
    slows_floods = True
    logs_in_early = False
    most_jobs_without_cpus = 16

    def check(self, layout: Layout, account: Account) -> None:
        if account.uid != 0:
            raise SpoolError(f"{layout.settings} says shared = true, and only root can run a shared spool's daemon")
        rights.check_machine()
        for path in (layout.settings, layout.users, layout.state, layout.logs):
            check_only_root_can_change(Path(os.path.realpath(path)))
        check_only_root_can_change(layout.root)
        os.umask(0o022)  # users must be able to enter what is made for them

    def folders(self, layout: Layout) -> list[tuple[Path, int]]:
        return [(layout.users, 0o755)]

    def output_folder(self, layout: Layout) -> Path:
        return layout.users

    def max_grace(self, limits: UserLimits) -> float:
        return math.inf if limits.max_grace is None else limits.max_grace

    def advice(self, settings: Settings) -> list[str]:
        limits = settings.users
        wanted = (
            (limits.default_mem or limits.max_mem or limits.mem, "default_mem", "a job can take all the memory"),
            (limits.default_time or limits.max_time, "default_time", "a forgotten job can hold its CPUs for ever"),
            (limits.queued is not None, "queued", "a script that loops can fill the disk with jobs"),
            (limits.keep_for, "keep_for", "finished jobs stay on the disk until someone cleans them"),
        )
        return [f"set {key} under [users], or {risk}" for is_set, key, risk in wanted if not is_set]

    def users(self, layout: Layout, settings: Callable[[], Settings]) -> Users:
        return _Accounts(layout, settings)


class _Accounts(Users):
    """The accounts that have an inbox and an outbox, which are made at first contact or for the allowed group."""

    def __init__(self, layout: Layout, settings: Callable[[], Settings]) -> None:
        super().__init__()
        self._layout = layout
        self._settings = settings
        self._users: dict[str, User] = {}
        self._groups: dict[str | None, int | None] = {}
        """The gid of each group that the settings name, or None if there is no such group."""
        self._apply(*self._look_up_all(os.listdir(layout.users)))

    def __iter__(self) -> Iterator[User]:
        return iter(list(self._users.values()))

    def __getitem__(self, name: str) -> User:
        return self._users.get(name) or self._enrol(name, Account.look_up(name))

    async def caller(self, uid: int) -> Caller:
        if uid == 0:
            return Caller("root", None, True, "nothing runs as root on a shared spool; submit as an ordinary user")
        user = next((user for user in self if user.account.uid == uid and not user.barred), None)
        account = user.account if user else await asyncio.to_thread(Account.look_up, uid)
        if not account:
            return Caller(str(uid), None, False, f"uid {uid} has no account on this machine")
        is_admin = self._is_in(account, self._settings().admin_group)
        if not user and not self._why_barred(account.name, account):
            user = self._enrol(account.name, account)
        same_uid = [other for other in self if other.account.uid == uid]
        user = user or next(iter(same_uid), None)
        names = tuple(dict.fromkeys(each.account.name for each in (user, *same_uid) if each))
        return Caller(account.name, user, is_admin, self._why_barred(account.name, account) or "", names)

    async def refresh(self) -> None:
        self._apply(*await asyncio.to_thread(self._look_up_all, list(self._users)))

    def _look_up_all(
        self, names: list[str]
    ) -> tuple[dict[str | None, int | None], dict[str, Account | None], list[str]]:
        """Returns the groups that the settings name, these accounts, and the names in the settings that have none."""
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
        unknown = [name for name in settings.exceptions if not Account.look_up(name)]
        return groups, {name: Account.look_up(name) for name in sorted(set(names))}, unknown

    def _apply(
        self, groups: dict[str | None, int | None], accounts: dict[str, Account | None], unknown: list[str]
    ) -> None:
        path = self._layout.settings
        warnings = [
            f"{path} names the group {name}, which does not exist" for name, gid in groups.items() if gid is None
        ]
        warnings += [f"{path} has a section [users.{name}], and there is no such account" for name in unknown]
        for warning in warnings:
            if warning not in self.warnings:
                log.warning("%s", warning)
        self.warnings = warnings
        self._groups = groups
        for name, account in accounts.items():
            self._enrol(name, account)

    def _is_in(self, account: Account, group: str | None) -> bool:
        return bool(account.rights and self._groups.get(group) in account.rights.groups)

    def _why_barred(self, name: str, account: Account | None) -> str | None:
        settings, owner = self._settings(), self._outbox_owner(name)
        if not account:
            # Its uid may now be a renamed account's or a new person's, and nothing tells which.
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

    def _outbox_owner(self, name: str) -> int | None:
        try:
            return self._layout.boxes_of(name).outbox.lstat().st_uid or None
        except OSError:
            return None

    def _enrol(self, name: str, account: Account | None) -> User:
        barred, owner = self._why_barred(name, account), self._outbox_owner(name)
        if not account or not account.uid or owner not in (None, account.uid):
            uid = owner or _NOBODY  # enough to supervise a job that is still running
            account = Account(name, uid, "/", "/bin/sh", Rights(uid, _NOBODY, ()))
        if not barred:
            try:
                self._make_boxes(account)
            except OSError as error:
                barred = f"cannot make the inbox and outbox of {name}: {explain(error)}"
        if not (user := self._users.get(name)):
            user = self._users[name] = self._add(Outbox(self._layout.boxes_of(name), account))
        elif user.account != account:  # its groups have changed
            user.outbox.account = account
        user.barred = barred
        return user

    def _make_boxes(self, account: Account) -> None:
        """Makes an inbox and an outbox. Their parent stays root's, so the user cannot swap them for links."""
        boxes = self._layout.boxes_of(account.name)
        assert account.rights
        for box in (boxes.inbox, boxes.outbox):
            durable.make_folder(box, 0o700)
            if box.lstat().st_uid == 0:
                os.chown(box, account.uid, account.rights.gid, follow_symlinks=False)
                log.info("created %s", box)
