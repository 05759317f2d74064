"""Starts a process inside a running job, for ``spoolctl exec``, and tells such processes from the job's own.

It is a child of the launcher and joins the job's cgroup, so it is limited and measured as a part of the job.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

from ..paths import job_pythonpath
from ..protocol import Launch
from ..system import disk, procfs
from ..system.launcher_socket import Message
from . import channel, child, stale_variables
from .ulimits import InheritedLimits

_STREAMS = 3


class ExecSessions:
    """The sessions that ``exec`` has started in one attempt. It is false while there is none."""

    def __init__(self, all_processes: Callable[[], list[int]]) -> None:
        self.all_processes = all_processes
        """Lists the attempt's processes, parents first."""
        self._leaders: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._leaders)

    def add(self, leader: int) -> None:
        self._leaders.add(leader)

    def on_exit(self, pid: int) -> None:
        """Forgets the sessions that are empty once a leader has ended, since their ids may be used again."""
        if pid in self._leaders:
            self._leaders &= {each for facts in self._facts() for each in (facts.process.pid, facts.session)}

    def processes(self) -> list[int]:
        """Lists the processes in these sessions, and their descendants."""
        return self._split()[0]

    def other_processes(self) -> list[int]:
        """Lists the job's own processes."""
        return self._split()[1]

    def _split(self) -> tuple[list[int], list[int]]:
        inside: dict[int, bool] = {}
        for facts in self._facts():
            is_in_session = facts.session in self._leaders or facts.process.pid in self._leaders
            inside[facts.process.pid] = is_in_session or inside.get(facts.parent, False)
        return [pid for pid in inside if inside[pid]], [pid for pid in inside if not inside[pid]]

    def _facts(self) -> list[procfs.Facts]:
        return list(filter(None, map(procfs.facts_of, self.all_processes())))


def start(launch: Launch, inherited: Mapping[str, str], request: Message) -> int:
    """Starts what the request asks for, and returns its pid. A function's environment begins with ``inherited``."""
    if len(request.files) != _STREAMS:  # or it would have the launcher's, and with them its socket to the daemon
        raise OSError("the streams did not arrive")
    argv, added = channel.in_own_encoding([request.fields["argv"], request.fields["env"]])
    launch = launch._replace(argv=argv, env={**({} if launch.argv else inherited), **launch.env, **added})
    if pid := os.fork():
        return pid
    exit_code = 126
    try:
        os.setsid()
        child.take_streams(request.files, request.fields["has_terminal"])
        child.take_limits(launch)
        InheritedLimits().set_for(launch)
        stale_variables.mend(launch)
        if launch.adds_to_pythonpath:
            launch.env["PYTHONPATH"] = job_pythonpath(launch.env.get("PYTHONPATH", ""))
        child.enter_directory(launch)
        if launch.snapshot:
            from ..snapshot import unpack  # the launcher has imported it for the job

            launch = unpack.join(launch)
        child.execute(launch)
    except child.CannotStart as error:
        exit_code = error.exit_code
        disk.warn(error.reason)
    except BaseException as error:
        disk.warn(f"could not start: {error}")
    finally:
        os._exit(exit_code)
