"""The environment that a job inherits: its submitter's or its owner's at login, with its conda environment active.

Finding it may run the user's files. That happens in processes of the user's, and the results are kept.
"""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from spooler.daemon.launch.prepare import given_environment, python_prefix
from spooler.daemon.resources.job_cgroups import JobCgroups
from spooler.daemon.store.job_spec import JobSpec
from spooler.daemon.store.outbox import Outbox
from spooler.host import conda, helper
from spooler.host.account import Account
from spooler.host.login import Login, fingerprint, log_in, with_tools_of_prompt
from spooler.model import shell_tools
from spooler.model.errors import Refused, SpoolError
from spooler.model.options import parse_options
from spooler.model.states import ReasonCode
from spooler.model.status import Status

log = logging.getLogger(__name__)

_MOST_ANSWERS = 16
_MOST_NOTES = 8


@dataclass
class _Cached:
    """A cached login, with the account and the profile files' timestamps for which it is valid."""

    login: asyncio.Future[Login]
    account: Account
    profiles: list[int]
    with_tools: asyncio.Future[Login] | None = None


class LoginCache:
    """Runs each user's login shell once, and again when their account or one of their profile files changes."""

    def __init__(self, job_cgroups: JobCgroups) -> None:
        self._job_cgroups = job_cgroups
        self._cached: dict[str, _Cached] = {}
        self._answers: defaultdict[str, dict[Hashable, asyncio.Task[Any]]] = defaultdict(dict)
        """What each user's latest helper processes have answered, oldest first."""

    def clear(self) -> None:
        self._cached.clear()
        self._answers.clear()

    async def for_job(self, job: Status, spec: JobSpec, outbox: Outbox) -> Login:
        if spec.obstacle:
            raise Refused(ReasonCode.CANNOT_START, spec.obstacle)
        if spec.environment is None:
            login = await self._for_drop(job, spec, outbox.account)
        else:
            login = Login(spec.environment.inherited, spec.umask or 0)
        return await self._activated(login, job, spec, outbox) if spec.options.python else login

    def log_in(self, account: Account) -> asyncio.Future[Login]:
        """Runs the user's login shell in a thread, unless the cached result is still valid."""
        return self._valid(account).login

    def _valid(self, account: Account) -> _Cached:
        cached, profiles = self._cached.get(account.name), fingerprint(account)
        if not cached or _has_failed(cached.login) or (cached.account, cached.profiles) != (account, profiles):
            join_cgroups = self._job_cgroups.joiner_for(account)
            login = asyncio.get_running_loop().run_in_executor(None, _log_in, account, join_cgroups)
            cached = self._cached[account.name] = _Cached(login, account, profiles)
        return cached

    async def _for_drop(self, job: Status, spec: JobSpec, account: Account) -> Login:
        """The owner's login, with the tools of their prompt if the job may use them, and notes on those it lacks."""
        cached = self._valid(account)
        login = await asyncio.shield(cached.login)
        if job.kind == "function" or not (spec.shell_calls or login.mentions_tools):
            return login
        if not cached.with_tools or _has_failed(cached.with_tools):
            arguments = login, account, self._job_cgroups.joiner_for(account)
            cached.with_tools = asyncio.get_running_loop().run_in_executor(None, with_tools_of_prompt, *arguments)
        login = await asyncio.shield(cached.with_tools)
        if spec.shell_calls:
            with contextlib.suppress(SpoolError):  # the job may well run without the look
                env, is_remote = given_environment(spec, login, account), bool(job.backend_group)
                notes = await self._ask(account, job.id, shell_tools.notes_from_json, spec.shell_calls, env, is_remote)
                return replace(login, notes=_notes(notes))
        return login

    async def _activated(self, login: Login, job: Status, spec: JobSpec, outbox: Outbox) -> Login:
        """The login with the conda environment of the ``python`` option active, if that names one."""
        account = outbox.account
        env = given_environment(spec, login, account)
        with account.acting():
            prefix = python_prefix(job, spec, env, outbox)
            stamps = None if env.get("CONDA_PREFIX") == prefix else conda.fingerprint(prefix)
        if stamps is None:
            return login
        try:
            key = prefix, stamps, frozenset(env.items())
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


def _log_in(account: Account, join_cgroups: Callable[[int], None] | None) -> Login:
    login = log_in(account, join_cgroups)
    if login.trouble:
        log.warning("drops of %s run without their login profile: %s", account.name, login.trouble)
    return login
