"""Finds the processes of running attempts. It reads many files, so it is called in a thread."""

import contextlib
from collections.abc import Sequence

from spooler.daemon.running.attempt import Attempt
from spooler.executor.system import cgroup, procfs
from spooler.host import processes


def pids_of(attempts: Sequence[Attempt]) -> dict[Attempt, list[int]]:
    found, launchers = {}, {}
    for attempt in attempts:
        with contextlib.suppress(OSError):
            if attempt.cgroup:
                found[attempt] = cgroup.members(attempt.cgroup)
            elif attempt.orphan:
                found[attempt] = attempt.orphan.pids
            elif (launcher := attempt.record.spawned()) and procfs.is_alive(launcher):
                launchers[launcher.pid] = attempt
    descendants = processes.descendants_by_root(launchers) if launchers else {}
    return found | {launchers[pid]: pids for pid, pids in descendants.items()}
