"""Keeps a job in the queue while a path that it needs does not answer, so that it books nothing meanwhile."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from spooler.daemon.launch.directory import directory_of
from spooler.daemon.launch.user_paths import NotOnLoop, UserPaths
from spooler.daemon.store.job_spec import JobSpec
from spooler.daemon.store.jobs import JobStore
from spooler.daemon.store.outbox import Outbox
from spooler.daemon.users import Users
from spooler.host.account import Account
from spooler.model import following
from spooler.model.errors import SpoolError
from spooler.model.events import Change, Event
from spooler.model.states import ReasonCode
from spooler.model.status import Status
from spooler.model.target import Key

_FRESH_FOR = 1.0

_Paths = tuple[str, ...]


@dataclass
class _Check:
    """A check of one job's paths in its owner's path worker."""

    task: asyncio.Task[None]
    reason: str | None = None
    """It is set once a path does not answer."""


class PathGate:
    """Tries a job's paths just before its start.

    While the check is under way the job keeps its place. If a path does not answer, the job leaves its lane until it
    does. A sweep stands here for its untouched tasks.
    """

    def __init__(self, store: JobStore, users: Users, paths: UserPaths, on_change: Callable[[], None]) -> None:
        self._store = store
        self._users = users
        self._paths = paths
        self._on_change = on_change
        self._checks: dict[Key, _Check] = {}
        self._changed: list[Key] = []
        self._answered: dict[tuple[str, _Paths], float] = {}
        """When each user's paths last answered, oldest first."""
        self._mounts = paths.mounts.foreign()

    def is_open(self, job: Status) -> bool:
        """Whether the job's paths have just answered. If that takes a wait, ``on_change`` is called after it."""
        key = job.key if job.key in self._store.live else Key(job.id)
        if key in self._checks:
            return False
        outbox = self._users[job.user].outbox
        try:
            paths = _paths_of(job, self._store.ledger.spec(job.id), outbox)
        except (SpoolError, ValueError):
            return True  # its start fails, and says why
        self._expire()
        if (job.user, paths) not in self._answered:
            try:
                with self._paths.on_loop(outbox.account):
                    for path in paths:
                        following.watcher.get().before_path(path)
            except NotOnLoop as cause:
                self._checks[key] = _Check(
                    asyncio.create_task(self._check(key, job.user, outbox.account, cause, paths))
                )
                return False
            self._answered[job.user, paths] = time.monotonic()
        return True

    def obstacle(self, job: Status) -> Change | None:
        """The change that explains the job's wait, if one of its paths does not answer."""
        check = self._checks.get(job.key)
        return Change(Event.EXPLAIN, ReasonCode.PATH, check.reason) if check and check.reason else None

    def take_changed(self) -> list[Key]:
        """The jobs whose obstacle has come or gone since the last call."""
        keys, self._changed = self._changed, []
        return keys

    def forget(self, key: Key) -> None:
        if check := self._checks.pop(key, None):
            check.task.cancel()

    def _expire(self) -> None:
        if (mounts := self._paths.mounts.foreign()) is not self._mounts:
            self._mounts = mounts
            self._answered.clear()
        stale = time.monotonic() - _FRESH_FOR
        while self._answered and self._answered[oldest := next(iter(self._answered))] < stale:
            del self._answered[oldest]

    async def _check(self, key: Key, user: str, account: Account, cause: NotOnLoop, paths: _Paths) -> None:
        def on_wait(reason: str) -> None:
            if check := self._checks.get(key):
                check.reason = reason
                self._changed.append(key)
                self._on_change()

        with contextlib.suppress(SpoolError):  # the start then meets the same trouble, and reports it
            await self._paths.in_worker(account, cause, on_wait, try_paths, paths)
        self._answered.pop((user, paths), None)
        self._answered[user, paths] = time.monotonic()
        if self._checks.pop(key).reason:
            self._changed.append(key)
        self._on_change()


def try_paths(paths: Sequence[str]) -> None:
    for path in paths:
        following.stat(path)


def _paths_of(job: Status, spec: JobSpec, outbox: Outbox) -> _Paths:
    """The paths that the job needs in order to start, as far as its options tell."""
    options, account = spec.options, outbox.account
    cwd = directory_of(job, spec, outbox).of(job.id, job.task, job.inputs)
    paths = [account.home] if spec.environment is None else []  # for the login shell
    paths += [os.path.join(cwd, account.expand(path)) for path in (options.python, options.output) if path]
    if spec.script:
        paths.append(f"{outbox.boxes.folder(job.name, job.id).where}/{spec.script[0]}")
    program = spec.script_interpreter or options.command
    if not program and spec.python and not options.python:
        paths.append(spec.python)
    elif isinstance(program, tuple) and program and "/" in program[0]:
        paths.append(os.path.join(cwd, program[0]))
    return (cwd, *paths)
