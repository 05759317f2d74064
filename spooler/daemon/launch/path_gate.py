"""Keeps a job in the queue while a path that it needs does not answer, so that it books nothing meanwhile."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from spooler.daemon.launch.directory import directory_of
from spooler.daemon.launch.prepare import mpi_home
from spooler.daemon.launch.user_paths import OnWait, UserPaths, reason_for
from spooler.daemon.store.job_spec import JobSpec
from spooler.daemon.store.jobs import JobStore
from spooler.daemon.store.outbox import Outbox
from spooler.daemon.users import Users
from spooler.host.account import Account
from spooler.host.login import profile_files
from spooler.host.mounts import Crossing, Resolver, crossing_by_name, path_beyond
from spooler.model import following
from spooler.model.errors import SpoolError
from spooler.model.events import Change, Event
from spooler.model.states import ReasonCode
from spooler.model.status import Status
from spooler.model.target import Key

_FRESH_FOR = 1.0
_LONGEST_PATH = 4096
_MOST_MOUNTS = 8
"""How many mounts one path is followed through."""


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
        self._answered: dict[tuple[str, str], float] = {}
        """When each path of each user last answered, oldest first."""
        self._mounts = paths.mounts.foreign()

    def is_open(self, job: Status) -> bool:
        """Whether the job's paths have just answered. If that takes a wait, ``on_change`` is called after it."""
        if (key := self._key_of(job)) in self._checks:
            return False
        outbox = self._users[job.user].outbox
        try:
            paths = _paths_of(job, self._store.ledger.spec(job.id), outbox)
        except (SpoolError, ValueError):
            return True  # its start fails, and says why
        self._expire()
        if not (unknown := [path for path in paths if (job.user, path) not in self._answered]):
            return True
        crossing = Resolver(self._paths.mounts).crossing
        with outbox.account.acting():
            # All are tried together, or two slow ones could take turns at being out of date.
            foreign = list(filter(None, map(crossing, paths))) if any(map(crossing, unknown)) else []
        if not foreign:
            self._note_answer(job.user, unknown)
            return True
        hung = next((where for where in foreign if self._paths.hangs(outbox.account, where.mount)), None)
        self._checks[key] = _Check(asyncio.create_task(self._check(key, job.user, outbox.account, foreign, paths)))
        if hung:
            self._on_wait(key, reason_for(hung.path))
        return False

    def is_hung(self, job: Status) -> bool:
        """Whether the job is about to leave its lane, so that its turn should go to someone else."""
        return bool((check := self._checks.get(self._key_of(job))) and check.reason)

    def _key_of(self, job: Status) -> Key:
        return job.key if job.key in self._store.live else Key(job.id)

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

    def _note_answer(self, user: str, paths: Sequence[str]) -> None:
        for path in paths:
            self._answered.pop((user, path), None)
            self._answered[user, path] = time.monotonic()

    def _expire(self) -> None:
        if (mounts := self._paths.mounts.foreign()) is not self._mounts:
            self._mounts = mounts
            self._answered.clear()
        stale = time.monotonic() - _FRESH_FOR
        while self._answered and self._answered[oldest := next(iter(self._answered))] < stale:
            del self._answered[oldest]

    def _on_wait(self, key: Key, reason: str) -> None:
        if check := self._checks.get(key):
            check.reason = reason
            self._changed.append(key)
            self._on_change()

    async def _check(self, key: Key, user: str, account: Account, foreign: list[Crossing], paths: list[str]) -> None:
        with contextlib.suppress(SpoolError):  # the start then meets the same trouble, and reports it
            for where in dict.fromkeys(foreign):
                await self._try(account, where, partial(self._on_wait, key))
        self._note_answer(user, paths)
        if self._checks.pop(key).reason:
            self._changed.append(key)
        self._on_change()

    async def _try(self, account: Account, where: Crossing | None, on_wait: OnWait) -> None:
        """Makes a call for each mount on the path, so that a hang uses up the calls to that mount alone."""
        for _ in range(_MOST_MOUNTS):
            if not where or not where.mount:
                return
            arguments = where.path, where.mount.point, list(foreign := self._paths.mounts.foreign())
            beyond = await self._paths.in_worker(account, where, on_wait, try_path, *arguments)
            where = crossing_by_name(foreign, beyond[:_LONGEST_PATH]) if isinstance(beyond, str) else None


def try_path(path: str, mount_point: str, all_points: list[str]) -> str | None:
    """Runs in the path worker. Returns the path with its links resolved, if it goes on into another mount.

    The kernel may answer ``stat`` from its cache, but passes ``statvfs`` on.
    """
    with following.Following(path), contextlib.suppress(OSError, ValueError):
        os.statvfs(mount_point)
        if beyond := path_beyond(mount_point, all_points, path):
            return beyond
        os.statvfs(path)
    return None


def _paths_of(job: Status, spec: JobSpec, outbox: Outbox) -> list[str]:
    """The paths that the job needs in order to start, as far as its options tell."""
    options, account, folder = spec.options, outbox.account, outbox.boxes.folder(job.name, job.id).where
    cwd = directory_of(job, spec, outbox).of(job.id, job.task, job.inputs)
    paths = [folder, cwd, *([account.home, *profile_files(account.home)] if spec.environment is None else ())]
    if home := mpi_home(job, spec, spec.environment.inherited if spec.environment else {}, outbox):
        paths.append(home)
    if options.python:
        python = os.path.join(cwd, account.expand(options.python))
        paths += [python, f"{python}/bin/python"]
    files = options.output, options.error, spec.slurm.input
    paths += [os.path.join(cwd, account.expand(file)) for file in files if file]
    if spec.checkout:
        paths.append(spec.checkout)
    if spec.script:
        paths.append(f"{folder}/{spec.script[0]}")
    program = spec.script_interpreter or options.command
    if not program and spec.python and not options.python:
        paths.append(spec.python)
    elif isinstance(program, tuple) and program and "/" in program[0]:
        paths.append(os.path.join(cwd, program[0]))
    return paths
