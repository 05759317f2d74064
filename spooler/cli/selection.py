"""The selectors ``--user``, ``--mine``, ``--name``, ``--state`` and ``--since``, which several commands share."""

import functools
import inspect
import os
import time
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any

import typer

from spooler.client.spool_client import SpoolClient
from spooler.model.errors import SpoolError, quote, suggest
from spooler.model.selector import Selector
from spooler.model.states import State
from spooler.model.status import Status, seconds_of, timestamp
from spooler.model.units import parse_duration

LIVE = [state for state in State if not state.is_final]
ENDED = [state for state in State if state.is_final]


def _parse(
    user: Annotated[str | None, typer.Option("--user", metavar="USER", help="Only this user's jobs.")] = None,
    mine: Annotated[bool, typer.Option("--mine", help="Only your own jobs.")] = False,
    name: Annotated[str | None, typer.Option(metavar="GLOB", help="Only jobs with such a name, as in 'lr-*'.")] = None,
    state: Annotated[list[str] | None, typer.Option(metavar="STATE", help="Only this state; may be repeated.")] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only jobs submitted since then: 2h, or 2027-01-05T08:00.")
    ] = None,
) -> Selector:
    if "" in (user, name, since):  # an unset shell variable must not widen a kill
        raise SpoolError("--user, --name and --since cannot be empty")
    states = [word.strip().lower() for words in state or () for word in words.split(",")]
    check_states(states, list(State))
    return Selector(user=user, mine=mine, name=name, states=states, since=since and _moment(since))


def check_states(states: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [word for word in states if word not in known]:
        raise SpoolError(f"--state cannot be {quote(unknown[0])}; {suggest(unknown[0], known)}")


def _moment(text: str) -> str:
    """Parses a time ago, or a date and time that is local unless it has an offset, into a timestamp."""
    try:
        return timestamp(max(0, time.time() - parse_duration(text, needs_unit=True)))
    except ValueError:
        try:
            return timestamp(seconds_of(text.strip()))
        except (ValueError, OverflowError):
            raise SpoolError(f"--since {quote(text)} is not a time; write 2h, 3d or 2027-01-05T08:00") from None


def with_selectors(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the selectors' flags, whose values it gets together as its argument ``where``."""
    flags = inspect.signature(_parse).parameters

    @functools.wraps(command)
    def parsing(**given: Any) -> None:
        command(where=_parse(**{name: given.pop(name) for name in flags}), **given)

    own = [each for each in inspect.signature(command).parameters.values() if each.name != "where"]
    parsing.__signature__ = inspect.Signature([*own, *flags.values()])  # type: ignore[attr-defined]
    parsing.__annotations__ = command.__annotations__ | _parse.__annotations__
    return parsing


class _NoJobs(typer.TyperException):
    """The usage error of a command that was given neither jobs nor a selector."""

    exit_code = 2


def need_jobs(jobs: Sequence[str] | None, where: Selector, verb: str) -> None:
    if not jobs and not where:
        raise _NoJobs(f"name a JOB to {verb}, or choose jobs with --mine, --user, --name, --state or --since")


def select(client: SpoolClient, jobs: Sequence[str] | None, where: Selector, states: Collection[State]) -> list[Status]:
    """Returns the jobs for a command to act on: those that match, of the named ones or else of the caller's own.

    ``--user`` reaches another user's, and root on a shared spool has everyone's. With neither names nor ``--state``,
    only jobs in ``states`` are taken.
    """
    if jobs:
        return client.matching(client.find(jobs), where)
    is_root = client.is_shared and not os.geteuid()
    where = where.but(mine=where.mine or not (where.user or is_root), states=where.states or list(states))
    found = client.listing(any(State(state).is_final for state in where.states), where)
    return [job for job in found if job.id or not client.is_anothers(job)]  # only its owner can name a drop


def name_of(job: Status) -> str:
    """Returns the JOB argument that names this job, task or drop."""
    return str(job.key) if job.id else f"{job.drop}@"
