"""Makes the cgroups that hold jobs to their limits. Where the daemon cannot have cgroups, limits are polled.

On a shared spool this runs as root. Each user has a branch, with a group for their launchers and one for each attempt.
They may write to the join files of their attempts' groups and no others, so they can move a process into a job of
theirs but never out. Under v1 they may also listen for their own groups running out of memory, and with a lease they
may reset its group's peak.
"""

import contextlib
import errno
import hashlib
import logging
import os
from collections.abc import Callable, Collection, Container, Sequence
from functools import partial
from pathlib import Path

from spooler.daemon.scheduling.bookings import LEAST_COST
from spooler.daemon.spool_kinds import kind_of
from spooler.daemon.store.attempt_record import AttemptRecord
from spooler.executor.protocol import Cgroup
from spooler.executor.system import cgroup, kernel_files, oom
from spooler.executor.system.reused_cgroup import SPARE_MEMORY
from spooler.host import cgroups, devices, systemd
from spooler.host.account import Account
from spooler.host.cgroups import Cgroups, NoCgroups
from spooler.host.gpus import Card
from spooler.model.errors import SpoolError, explain
from spooler.model.layout import Layout, has_systemd
from spooler.model.settings import Settings
from spooler.model.status import Status

log = logging.getLogger(__name__)

_LAUNCHERS = "launchers"


class JobCgroups:
    """The cgroups of this daemon's launchers and attempts. ``no_cgroups`` says why there are none, if so."""

    def __init__(self, layout: Layout, settings: Settings, is_service: bool = False) -> None:
        self.cgroups: Cgroups | None = None
        self.no_cgroups: NoCgroups | None = None
        self._prefix = f"spooler-{hashlib.sha256(os.fsencode(layout.root)).hexdigest()[:10]}"
        self._isolates_users = kind_of(settings).isolates_users
        self._scope: systemd.Scope | None = None
        self._no_bus: systemd.NoBus | None = None
        try:
            self._scope = systemd.Scope(self._prefix) if is_service and has_systemd() else None
        except systemd.NoBus as error:
            if self._isolates_users:  # only the personal service's unit lets jobs in it outlive the daemon
                raise SpoolError(f"{error}; {error.remedy}") from None
            self._no_bus = error
        self.choose(settings)

    def choose(self, settings: Settings) -> None:
        self._settings = settings
        try:
            if not settings.limits_cgroups:
                raise NoCgroups("limits.cgroups is false", "take that line out of spooler.toml")
            if self._no_bus:
                raise NoCgroups(str(self._no_bus), self._no_bus.remedy)
            self.cgroups, self.no_cgroups = (
                self.cgroups or cgroups.find(self._prefix, self._scope.anchor if self._scope else None),
                None,
            )
        except NoCgroups as error:
            self.cgroups, self.no_cgroups = None, error

    def renew_scope(self) -> bool:
        """Asks systemd for a new scope if the old one has lost its anchor.

        Returns True if it did, in which case the launchers from before cannot be used any more.
        """
        if not self._scope or self._scope.is_anchored():
            return False
        log.warning("the jobs' scope was stopped; asking systemd for another")
        try:
            self._scope, self.cgroups = systemd.Scope(self._prefix), None
        except systemd.NoScope as error:
            raise BlockingIOError(errno.EAGAIN, str(error)) from None
        self.choose(self._settings)
        return True

    @property
    def denies_devices(self) -> bool:
        return bool(self._isolates_users and self.cgroups and self.cgroups.parent.devices)

    def _branch_name(self, account: Account) -> str:
        return f"{self._prefix}-user-{account.uid}"

    def _branch(self, account: Account) -> Cgroups | None:
        if not self.cgroups or not self._isolates_users:
            return self.cgroups
        branch = self.cgroups.branch(self._branch_name(account))
        if branch.parent.version == 2:  # moving a process needs write access to the two groups' common ancestor
            os.chown(cgroup.join_files(branch.parent)[0], account.uid, -1)
        return branch

    def joiner_for(self, account: Account) -> Callable[[int], None] | None:
        """Returns a function that moves a launcher or a login shell, by pid, out of the daemon's own cgroups.

        Returns None where no move is needed.
        """
        return self._joiner(account, _LAUNCHERS, minors=())

    def joiner_with_cards(self, account: Account, job: Status, cards: Sequence[Card]) -> Callable[[int], None] | None:
        """Like ``joiner_for``, but the process can open an attempt's cards until ``take_cards_from_launcher``."""
        if not self._hides_other_cards(cards):
            return self.joiner_for(account)
        return self._joiner(account, _launcher_group_of(job), [card.minor or 0 for card in cards])

    def of_notifier(self, account: Account, label: str) -> Cgroup | None:
        """The cgroup of a notifier, whether or not it exists."""
        if not self.cgroups:
            return None
        if self._isolates_users:
            return Cgroups(self.cgroups.named(self._branch_name(account))).named(f"notifier-{label}")
        return self.cgroups.named(f"{self._prefix}-notifier-{label}")._replace(devices=None, quota=None)

    def joiner_for_notifier(self, account: Account, label: str, mem: int, cpus: float) -> Callable[[int], None] | None:
        """Like ``joiner_for``, but into a new cgroup with these limits, since nothing is booked for a notifier."""
        if not (group := self.of_notifier(account, label)):
            return self.joiner_for(account)
        try:
            branch = self._branch(account)
            assert branch
            branch.create(group, (), mem, self._settings.limits_processes)
            branch.throttle(group, cpus)
            devices.deny(group, devices.cards_other_than(()))
        except OSError:
            if self._isolates_users:
                raise
            return self.joiner_for(account)
        return partial(_join_cgroups, [*self._scope_folders(), *cgroup.folders(group)])

    def take_cards_from_launcher(self, account: Account, job: Status) -> None:
        """Moves the launcher of an attempt that has ended to the user's other launchers, if it had the cards."""
        if not (self.cgroups and self.denies_devices):
            return
        group = Cgroups(self.cgroups.named(self._branch_name(account))).named(_launcher_group_of(job))
        if os.path.exists(group.pids) and (join := self.joiner_for(account)):
            devices.deny(group, devices.cards_other_than(()))  # for whatever forks faster than it is moved
            for _ in range(2):  # the launcher may be forking the next call's process just now
                for pid in cgroup.members(group):
                    with contextlib.suppress(ProcessLookupError):
                        join(pid)
            cgroup.remove(group)

    def _scope_folders(self) -> list[str]:
        return [str(folder) for folder in set(cgroups.own_folders(self._scope.anchor).values())] if self._scope else []

    def _joiner(self, account: Account, name: str, minors: Collection[int]) -> Callable[[int], None] | None:
        folders = self._scope_folders()
        if self._isolates_users and (branch := self._branch(account)):
            group = branch.ensure(name)
            kernel_files.write(group.pids, "pids.max", self._settings.limits_processes)
            devices.deny(group, devices.cards_other_than(minors))
            folders += cgroup.folders(group)
        return partial(_join_cgroups, folders) if folders else None

    def cards_as_seen(self, cards: Sequence[Card]) -> list[int]:
        """The numbers that CUDA gives these cards in the job. It counts from 0 the cards that a process can open."""
        return list(range(len(cards))) if self._hides_other_cards(cards) else [card.index for card in cards]

    def _hides_other_cards(self, cards: Sequence[Card]) -> bool:
        return self.denies_devices and all(card.minor is not None for card in cards)

    def create_for(
        self, status: Status, account: Account, record: AttemptRecord, cards: Sequence[Card], has_lease: bool
    ) -> Cgroup | None:
        """Makes an attempt's cgroup and sets its limits, or returns None if the attempt gets none.

        The record names the group before it exists, so that no crash can leave one that nobody will remove. With a
        lease, the limits leave room for its runner.
        """
        try:
            if not (branch := self._branch(account)):
                if record.read().cgroup:  # named by an earlier daemon, which had cgroups
                    record.append(cgroup=None)
                return None
            group = branch.named(f"{self._prefix}-{status.key}-{status.attempt}")
            if not self._isolates_users:  # v1 has a hierarchy for each, and these two would only cost time
                group = group._replace(devices=None, quota=None)
            record.append(cgroup=group)
            mem = status.booking.mem and status.booking.mem + SPARE_MEMORY * has_lease
            branch.create(group, status.allocation.cpus, mem, self._settings.limits_processes + has_lease)
            if self._isolates_users and not status.booking.cpus:
                branch.throttle(group, LEAST_COST)
            if self._hides_other_cards(cards):
                devices.deny(group, devices.cards_other_than([card.minor or 0 for card in cards]))
            for join_file in cgroup.join_files(group) if account.rights else ():
                os.chown(join_file, account.uid, -1)
            for folder in (group.memory, branch.parent.memory) if account.rights and group.version == 1 else ():
                with contextlib.suppress(FileNotFoundError):  # the launcher then does without
                    os.chown(f"{folder}/{oom.V1_CONTROL}", account.uid, -1)
            if account.rights and has_lease:
                with contextlib.suppress(FileNotFoundError):
                    os.chown(cgroup.peak_file(group), account.uid, -1)
            return group
        except OSError as error:
            if self._isolates_users:  # there, others rely on this job's limits
                raise
            log.warning("job %s gets no cgroup, so its limits are only polled: %s", status.key, explain(error))
            record.append(cgroup=None)
            return None

    def set_throttled(self, group: Cgroup, is_throttled: bool) -> None:
        """Holds a job whose CPUs have gone to others to what a job that books none may use, or lifts that."""
        if self._isolates_users and self.cgroups:
            with contextlib.suppress(OSError):  # it has just ended
                self.cgroups.throttle(group, LEAST_COST if is_throttled else None)

    def tidy(self, busy: Container[int]) -> None:
        """Removes the empty cgroups of notifiers, and the empty branches of all users but those of the ``busy`` uids.

        Under v1 it looks in every hierarchy, since a crash can leave a branch in only some of them.
        """
        if not self.cgroups:
            return
        parents = list(map(Path, cgroup.folders(self.cgroups.parent)))
        for name in {folder.name for parent in parents for folder in parent.glob(f"{self._prefix}-notifier-*")}:
            cgroup.remove(self.cgroups.named(name))  # which fails while it holds a process
        for name in {folder.name for parent in parents for folder in parent.glob(f"{self._prefix}-user-*")}:
            if int(name.rpartition("-")[2]) not in busy:
                branch = self.cgroups.named(name)
                if not cgroup.members(branch):
                    cgroup.remove(branch)


def _launcher_group_of(job: Status) -> str:
    return f"launcher-{job.key}-{job.attempt}"


def _join_cgroups(folders: list[str], pid: int) -> None:
    for folder in folders:
        if os.access(f"{folder}/cgroup.procs", os.W_OK):  # under v1, a user's systemd has only its own hierarchy
            kernel_files.write(folder, "cgroup.procs", pid)
