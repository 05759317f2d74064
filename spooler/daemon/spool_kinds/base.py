"""The interface for all that depends on whether a spool is personal or shared."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from spooler.daemon.users import Users
from spooler.host.account import Account
from spooler.model.layout import Layout
from spooler.model.settings import Settings, UserLimits


class SpoolKind(ABC):
    """A kind of spool. The stages ask it what to do, and do not ask which kind it is."""

    state_mode: int
    """The permissions of the folder ``state/``."""
    distrusts_launchers: bool
    """Whether each attempt gets a trusted copy of its record and a ``KillTimer``, since users control launchers."""
    isolates_users: bool
    """Whether each user has a cgroup of their own, and jobs are denied the cards and CPU time they did not book."""
    distrusts_folder_names: bool
    """Whether a rebuild checks the id in a folder's name against the list of who was given which id."""
    slows_floods: bool
    """Whether a busy inbox must leave half of the daemon's time to the others."""
    logs_in_early: bool
    """Whether to run the users' login shells at the start, so that a first drop seldom waits for a slow profile."""
    most_jobs_without_cpus: int | None
    """How many jobs with ``cpus = 0`` one user may run at once."""

    @abstractmethod
    def check(self, layout: Layout, account: Account) -> None:
        """Raises a SpoolError unless this account may run the daemon on this folder."""

    @abstractmethod
    def folders(self, layout: Layout) -> list[tuple[Path, int]]:
        """The folders for users' files that the daemon makes, with their permissions."""

    @abstractmethod
    def output_folder(self, layout: Layout) -> Path:
        """The folder beneath which all outboxes lie."""

    @abstractmethod
    def max_grace(self, limits: UserLimits) -> float:
        """The longest grace that a job may ask for."""

    @abstractmethod
    def advice(self, settings: Settings) -> list[str]:
        """A sentence for ``spoolctl doctor`` on each setting that this spool should have, and lacks."""

    @abstractmethod
    def users(self, layout: Layout, settings: Callable[[], Settings]) -> Users: ...
