"""The selectors ``--user``, ``--mine``, ``--name``, ``--state`` and ``--since``, as the socket carries them."""

from collections.abc import Callable
from fnmatch import fnmatchcase

from spooler.model.messages import Message
from spooler.model.status import Status


class Selector(Message):
    """The conditions that a job must all meet. With none, every job matches."""

    user: str | None = None
    mine: bool = False
    name: str | None = None
    """A pattern as the shell has for file names."""
    states: list[str] = []  # noqa: RUF012
    since: str | None = None
    """The earliest time of submission, as a timestamp."""

    def __bool__(self) -> bool:
        return bool(self.user or self.mine or self.name or self.states or self.since)

    def but(self, **changes: object) -> "Selector":
        return Selector(**vars(self) | changes)  # type: ignore[arg-type]

    def matches(self, job: Status, is_own: Callable[[Status], bool]) -> bool:
        """``job`` must be as the caller may see it, or a pattern would reveal the names of other users' jobs."""
        return (
            (not self.states or job.state in self.states)
            and (not self.user or job.user == self.user)
            and (not self.since or not job.submitted or job.submitted >= self.since)
            and (not self.name or (not job.is_redacted and fnmatchcase(job.name, self.name)))
            and (not self.mine or is_own(job))
        )
