"""Starts a process inside a running job, for ``spoolctl exec``.

It is a child of the launcher and joins the job's cgroup, so it is limited, measured and stopped as a part of the job.
"""

from __future__ import annotations

import os
from collections.abc import Mapping

from ..paths import job_pythonpath
from ..protocol import Launch
from ..system import disk
from ..system.launcher_socket import Message
from . import channel, child, stale_variables
from .ulimits import InheritedLimits


def start(launch: Launch, inherited: Mapping[str, str], request: Message) -> int:
    """Starts what the request asks for, and returns its pid. A function's environment begins with ``inherited``."""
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
