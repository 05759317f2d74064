"""What the promises cost a job, with nothing else around them: python benchmarks/floors.py NAME prints a rate.

Two loops, one on each core, with no queue, scheduler, socket or recovery, and with nothing to agree on between them.
"""

import gc
import json
import os

import cloudpickle
from measures import JOBS, main, nothing, rate

from spooler.executor.system import cgroup
from spooler.host import cgroups
from spooler.model import durable

_LOG = os.O_WRONLY | os.O_CREAT | os.O_APPEND


def _new_cgroup(parent, name, core):
    if group := parent and parent.named(f"spooler-floor-{os.getpid()}-{name}")._replace(devices=None, quota=None):
        parent.create(group, [core], None, 1000)
    return group


def _loop(xs, core, start, before, parent):
    """For each job a synced line, a folder with two logs, a process and a status. With ``parent``, also a cgroup."""
    os.sched_setaffinity(0, [core])
    record = os.open(f"record-{os.getpid()}", _LOG)
    gc.freeze()
    for x in xs:
        os.mkdir(str(x))
        before(x)
        os.write(record, b"%d\n" % x)  # stands for the last one's end, too
        os.fdatasync(record)
        group = _new_cgroup(parent, x, core)
        logs = [os.open(f"{x}/{name}.log", _LOG) for name in ("stdout", "stderr")]
        assert os.waitpid(start(x, group, logs), 0)[1] == 0
        for log in logs:
            os.close(log)
        if group:
            cgroup.remove(group)
        durable.replace(f"{x}/status.json", json.dumps({"id": x, "state": "completed"}).encode(), synced=False)


def _floor(start, before=lambda x: None, are_separate=False):
    """The tasks of a sweep share a cgroup for each slot, in which its loop stays."""
    try:
        parent = cgroups.find("spooler-floor")
    except cgroups.NoCgroups:
        parent = None

    def run(xs):
        cores, slots = sorted(os.sched_getaffinity(0)), {}
        for number, core in enumerate((cores[0], cores[-1])):
            group = None if are_separate else _new_cgroup(parent, f"slot-{number}", core)
            if not (pid := os.fork()):
                if group:
                    cgroup.join(group)
                _loop(xs[number::2], core, start, before, parent if are_separate else None)
                os._exit(0)
            slots[pid] = group
        for pid, group in slots.items():
            assert os.waitpid(pid, 0)[1] == 0
            if group:
                cgroup.remove(group)

    return rate(JOBS, run)


_FUNCTION = cloudpickle.dumps(lambda x: x)


def _call(x, group, logs):
    if not (pid := os.fork()):
        if group:
            cgroup.join(group)
        for stream, log in enumerate(logs, 1):
            os.dup2(log, stream)
        durable.replace(f"{x}/result", cloudpickle.dumps(cloudpickle.loads(_FUNCTION)(x)))
        durable.sync(str(x))
        os._exit(0)
    return pid


def floor_sweep():
    return _floor(_call)


def floor_preload():
    import numpy  # noqa: F401  (a larger process takes longer to fork)

    return _floor(_call)


def floor_jobs():
    """Each is first a synced drop. Its acceptance could share a commit, and is left out."""

    def submit(x):
        for name, value in (("function", nothing), ("argument", {"args": [x], "kwargs": {}})):
            durable.create(f"{x}/{name}", cloudpickle.dumps(value))
        durable.sync(str(x))
        durable.sync(".")

    return _floor(_call, submit, are_separate=True)


def floor_array():
    def spawn(x, group, logs):
        streams = [(os.POSIX_SPAWN_DUP2, log, stream) for stream, log in enumerate(logs, 1)]
        return os.posix_spawn("/bin/true", ["true"], {}, file_actions=streams)

    return _floor(spawn)


if __name__ == "__main__":
    main(globals())
