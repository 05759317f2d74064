"""The environment that a job inherits: its submitter's or its owner's at login, with its conda environment active.

Finding it may run the user's files. That happens in processes of the user's, and the results are kept.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from spooler.daemon.launch.directory import directory_of
from spooler.daemon.launch.job_ulimits import notes_on_ulimits
from spooler.daemon.launch.prepare import Interpreter, Setup, given_environment, interpreter_for, mpi_home
from spooler.daemon.launch.user_paths import OnWait, UserPaths
from spooler.daemon.resources.job_cgroups import JobCgroups
from spooler.daemon.store.job_spec import JobSpec
from spooler.daemon.store.outbox import Outbox
from spooler.host import conda, helper
from spooler.host.account import Account
from spooler.host.login import Login, fingerprint, log_in, mentions_tools, with_tools_of_prompt
from spooler.model import mpi, shell_tools
from spooler.model.errors import Refused, SpoolError
from spooler.model.options import parse_options
from spooler.model.states import ReasonCode
from spooler.model.status import Status

log = logging.getLogger(__name__)

_MOST_ANSWERS = 16
_MOST_NOTES = 8
_RC_FILES_TAKE = 10.0
_MPI_FRESH_FOR = 1.0


@dataclass
class _Cached:
    """A cached login, with the account and the profile files' timestamps for which it is valid."""

    login: asyncio.Future[Login]
    account: Account
    profiles: list[int]
    with_tools: asyncio.Future[Login] | None = None


class _MpiFiles(NamedTuple):
    """What Open MPI's files in a home said when a job last needed them."""

    home: str
    read_at: float
    last_job: int
    """The highest id that had been given out by then."""
    parameters: list[str]


class LoginCache:
    """Runs each user's login shell once, and again when their account or one of their profile files changes."""

    def __init__(self, job_cgroups: JobCgroups, paths: UserPaths, last_id: Callable[[], int]) -> None:
        self._last_id = last_id
        self._paths = paths
        self._early: set[asyncio.Task[None]] = set()
        self._job_cgroups = job_cgroups
        self._cached: dict[str, _Cached] = {}
        self._answers: defaultdict[str, dict[Hashable, asyncio.Task[Any]]] = defaultdict(dict)
        """What each user's latest helper processes have answered, oldest first."""
        self._mpi_files: dict[str, _MpiFiles] = {}

    def clear(self) -> None:
        self._cached.clear()
        self._answers.clear()

    async def for_job(self, job: Status, spec: JobSpec, outbox: Outbox, on_wait: OnWait) -> Setup:
        if spec.obstacle:
            raise Refused(ReasonCode.CANNOT_START, spec.obstacle)
        account = outbox.account
        if spec.environment is None:
            login = await self._for_drop(job, spec, account, on_wait)
        elif spec.slurm.uses_login:
            login = replace(await self._for_drop(job, spec, account, on_wait), umask=spec.umask or 0)
        else:
            login = Login(spec.environment.inherited, spec.umask or 0, notes=notes_on_ulimits(spec))
        home = mpi_home(job, spec, login.environment, outbox)
        mpi_parameters = await self._mpi_parameters(job, home, account, on_wait) if home else []
        if not spec.options.python:
            return Setup(login, None, mpi_parameters)
        env = given_environment(spec, login, account)
        cwd = directory_of(job, spec, outbox).of(job.id, job.task, job.inputs)
        where = account.expand(spec.options.python), cwd, os.get_exec_path(env)
        path, is_in_venv = await self._paths.call(account, on_wait, interpreter_for, *where)
        python = Interpreter(str(path), bool(is_in_venv))
        return Setup(await self._activated(login, python.prefix, env, account, on_wait), python, mpi_parameters)

    async def _mpi_parameters(self, job: Status, home: str, account: Account, on_wait: OnWait) -> list[str]:
        """Reads Open MPI's files, unless that was done within the last second and after the job was accepted."""
        known, now = self._mpi_files.get(account.name), time.monotonic()
        if not known or known.home != home or job.id > known.last_job or now > known.read_at + _MPI_FRESH_FOR:
            last_job = self._last_id()
            names = await self._paths.call(account, on_wait, mpi.parameters_in_home, home)
            known = self._mpi_files[account.name] = _MpiFiles(home, now, last_job, list(map(str, names)))
        return known.parameters

    def log_in_early(self, account: Account) -> None:
        """Starts the user's login shell, so that their next drop need not wait for it."""

        async def start() -> None:
            with contextlib.suppress(OSError, SpoolError):
                await self._valid(account, on_wait=lambda _: None)

        self._early.add(task := asyncio.create_task(start()))
        task.add_done_callback(self._early.discard)

    async def _valid(self, account: Account, on_wait: OnWait) -> _Cached:
        """The user's login. Their shell is started unless the cached result is still valid."""
        profiles = await self._paths.call(account, on_wait, fingerprint, account.home)
        cached = self._cached.get(account.name)
        if not cached or _has_failed(cached.login) or (cached.account, cached.profiles) != (account, profiles):
            login = asyncio.create_task(self._log_in(account))
            cached = self._cached[account.name] = _Cached(login, account, profiles)
        return cached

    async def _log_in(self, account: Account) -> Login:
        login = await log_in(account, self._job_cgroups.joiner_for(account))
        if login.trouble:
            log.warning("drops of %s run without their login profile: %s", account.name, login.trouble)
        with contextlib.suppress(TimeoutError):  # a job does not need these files
            async with asyncio.timeout(_RC_FILES_TAKE):
                mentions = await self._paths.call(account, lambda _: None, mentions_tools, account.home)
                return replace(login, mentions_tools=bool(mentions))
        return login

    async def _for_drop(self, job: Status, spec: JobSpec, account: Account, on_wait: OnWait) -> Login:
        """The owner's login, with the tools of their prompt if the job may use them, and notes on those it lacks."""
        cached = await self._valid(account, on_wait)
        login = await asyncio.shield(cached.login)
        calls_tools = any(call.needs_function for call in spec.shell_calls)
        if job.kind == "function" or not (calls_tools or login.mentions_tools):
            return login
        if not cached.with_tools or _has_failed(cached.with_tools):
            arguments = login, account, self._job_cgroups.joiner_for(account)
            cached.with_tools = asyncio.create_task(with_tools_of_prompt(*arguments))
        login = await asyncio.shield(cached.with_tools)
        if calls_tools:
            with contextlib.suppress(SpoolError):  # the job may well run without the look
                env, is_remote = given_environment(spec, login, account), bool(job.backend_group)
                notes = await self._ask(account, job.id, shell_tools.notes_from_json, spec.shell_calls, env, is_remote)
                return replace(login, notes=_notes(notes))
        return login

    async def _activated(
        self, login: Login, prefix: str, env: dict[str, str], account: Account, on_wait: OnWait
    ) -> Login:
        """The login with the conda environment at this prefix active, if there is one."""
        is_active = env.get("CONDA_PREFIX") == prefix
        stamps = None if is_active else await self._paths.call(account, on_wait, conda.fingerprint, prefix)
        if stamps is None:
            return login
        try:
            key = prefix, tuple(stamps), frozenset(env.items())
            activated, notes = await self._ask(account, key, conda.activate, prefix, env)
            activated = parse_options({"env": activated}).env
        except SpoolError as error:
            raise Refused(ReasonCode.BAD_INTERPRETER, f"cannot activate {prefix}: {error}") from None
        return replace(login, environment=activated, notes=(*login.notes, *_notes(notes)))

    async def _ask(self, account: Account, key: Hashable, function: Callable[..., object], *arguments: object) -> Any:
        """Calls a function in a helper process of the user's, unless one has answered for this key."""
        answers, key = self._answers[account.name], (account, key)
        answer = answers.pop(key, None)
        if not answer or _has_failed(answer):
            join_cgroups = self._job_cgroups.joiner_for(account)
            answer = asyncio.create_task(helper.call_as(account, join_cgroups, function, *arguments))
        answers[key] = answer
        if len(answers) > _MOST_ANSWERS:
            del answers[next(iter(answers))]
        return await asyncio.shield(answer)


def _has_failed(future: asyncio.Future[Any]) -> bool:
    return future.done() and bool(future.exception())


def _notes(answer: Any) -> tuple[str, ...]:
    return tuple(str(note)[:1000] for note in answer[:_MOST_NOTES])
