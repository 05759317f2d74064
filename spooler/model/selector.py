"""The selectors ``--user``, ``--mine``, ``--name``, ``--state``, ``--since`` and ``--until``, parsed and matched."""

import time
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from spooler.model.errors import SpoolError, quote, suggest
from spooler.model.messages import Message
from spooler.model.states import State
from spooler.model.status import Status, timestamp

MINE = "--mine"


class Selector(Message):
    """The conditions that a job must all meet. With none, every job matches.

    An earlier daemon passes over the conditions that it does not know. So a client checks the jobs that it gets back,
    and asks for a change only by their ids.
    """

    user: str | None = None
    mine: bool = False
    name: str | None = None
    """A pattern as the shell has for file names."""
    states: list[str] = []  # noqa: RUF012
    since: str | None = None
    """The earliest time of submission, as a timestamp."""
    until: str | None = None
    """The latest."""
    live_since: str | None = None
    """A timestamp before which the job must not have ended."""

    def __bool__(self) -> bool:
        return any((self.user, self.mine, self.name, self.states, self.since, self.until, self.live_since))

    def but(self, **changes: object) -> "Selector":
        return Selector(**vars(self) | changes)  # type: ignore[arg-type]

    def matches(self, job: Status, is_own: Callable[[Status], bool]) -> bool:
        """``job`` must be as the caller may see it, or a pattern would reveal the names of other users' jobs."""
        return (
            (not self.states or job.state in self.states)
            and (not self.user or job.user == self.user)
            and (not self.since or not job.submitted or job.submitted >= self.since)
            and (not self.until or (job.submitted or timestamp()) <= self.until)
            and (not self.live_since or not job.ended or job.ended >= self.live_since)
            and (not self.name or (not job.is_redacted and fnmatchcase(job.name, self.name)))
            and (not self.mine or is_own(job))
        )


def parse_selector(
    user: str | None, mine: bool, name: str | None, state: Iterable[str], since: object, until: object, dashes: str = ""
) -> Selector:
    """Checks the selectors as a user gave them. An error puts ``dashes`` before a selector's name."""
    for key, value in {"user": user, "name": name, "since": since, "until": until}.items():
        if value == "":  # an unset shell variable must not widen a kill
            raise SpoolError(f"{dashes}{key} cannot be empty")
    states = [word.strip().lower() for words in state for word in words.split(",")]
    check_states(states, list(State), dashes)
    first, last = _period(since, until, dashes)
    return Selector(user=user, mine=mine, name=name, states=states, since=first, until=last)


def check_states(states: Sequence[str], known: Sequence[str], dashes: str = "--") -> None:
    if unknown := [word for word in states if word not in known]:
        raise SpoolError(f"{dashes}state cannot be {quote(unknown[0])}; {suggest(unknown[0], known)}")


def _period(since: object, until: object, dashes: str) -> tuple[str | None, str | None]:
    """Returns the timestamps of a period's ends. A day counts whole at either end."""
    from spooler.model.period import spans_of  # a plain submit does not pay for this

    first, last = spans_of(since, until, time.time(), dashes)
    return timestamp(first[0]) if first else None, timestamp(last[1]) if last else None
