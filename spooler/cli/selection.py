"""The selectors ``--user``, ``--mine``, ``--name``, ``--state``, ``--since`` and ``--until``, as commands' flags."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any

import typer

from spooler.client.spool_client import SpoolClient
from spooler.model.selector import MINE, Selector, parse_selector
from spooler.model.states import State
from spooler.model.status import Status

LIVE = [state for state in State if not state.is_final]
ENDED = [state for state in State if state.is_final]


def _parse(
    user: Annotated[str | None, typer.Option("--user", metavar="USER", help="Only this user's jobs.")] = None,
    mine: Annotated[bool, typer.Option(MINE, help="Only your own jobs.")] = False,
    name: Annotated[str | None, typer.Option(metavar="GLOB", help="Only jobs with such a name, as in 'lr-*'.")] = None,
    state: Annotated[list[str] | None, typer.Option(metavar="STATE", help="Only this state; may be repeated.")] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only jobs submitted since then: 2h, tuesday or 2027-01-05.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only jobs submitted by then; a day counts to its end.")
    ] = None,
) -> Selector:
    return parse_selector(user, mine, name, state or (), since, until, dashes="--")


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
        raise _NoJobs(f"name a JOB to {verb}, or choose jobs with --mine, --user, --name, --state, --since or --until")


def select(client: SpoolClient, jobs: Sequence[str] | None, where: Selector, states: Collection[State]) -> list[Status]:
    """Returns the jobs for a command to act on: the named ones that match, or else as ``SpoolClient.select`` does."""
    return client.matching(client.find(jobs), where) if jobs else client.select(where, states)


def name_of(job: Status) -> str:
    """Returns the JOB argument that names this job, task or drop."""
    return str(job.key) if job.id else f"{job.drop}@"
