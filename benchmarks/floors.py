"""What the promises cost a job, with nothing else around them: python benchmarks/floors.py NAME prints a rate.

Two loops, one on each core, with no queue, scheduler, socket or recovery, and with nothing to agree on between them.
"""

import gc
import json
import os
import sqlite3
import threading

import cloudpickle
from measures import JOBS, main, nothing, rate

from spooler.executor.system import cgroup
from spooler.host import cgroups
from spooler.model import durable

_LOG = os.O_WRONLY | os.O_CREAT | os.O_APPEND


def _loop(xs, core, start, before):
    """For each job a synced commit, a cgroup if there can be one, a folder with two logs, a process and a status."""
    os.sched_setaffinity(0, [core])
    ledger = sqlite3.connect(f"ledger-{core}", isolation_level=None)
    ledger.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE jobs (id, state)")
    try:
        parent = cgroups.find("spooler-floor")
    except cgroups.NoCgroups:
        parent = None
    gc.freeze()
    for x in xs:
        os.mkdir(str(x))
        before(x)
        ledger.execute("INSERT INTO jobs VALUES (?, 'running')", (x,))  # stands for the last one's end, too
        if group := parent and parent.named(f"spooler-floor-{x}")._replace(devices=None, quota=None):
            parent.create(group, [core], None, 1000)
        logs = [os.open(f"{x}/{name}.log", _LOG) for name in ("stdout", "stderr")]
        assert os.waitpid(start(x, group, logs), 0)[1] == 0
        for log in logs:
            os.close(log)
        if group:
            cgroup.remove(group)
        durable.replace(f"{x}/status.json", json.dumps({"id": x, "state": "completed"}).encode(), synced=False)


def _floor(start, before=lambda x: None):
    def run(xs):
        cores = sorted(os.sched_getaffinity(0))
        if not (pid := os.fork()):
            _loop(xs[::2], cores[0], start, before)
            os._exit(0)
        _loop(xs[1::2], cores[-1], start, before)
        assert os.waitpid(pid, 0)[1] == 0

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

    return _floor(_call, submit)


def floor_array():
    def spawn(x, group, logs):
        def in_thread():
            if group and group.version == 1:
                cgroup.join(group)
            streams = [(os.POSIX_SPAWN_DUP2, log, stream) for stream, log in enumerate(logs, 1)]
            pids.append(os.posix_spawn("/bin/true", ["true"], {}, file_actions=streams))

        pids = []
        (thread := threading.Thread(target=in_thread)).start()
        thread.join()
        while os.path.exists(f"/proc/self/task/{thread.native_id}"):
            os.sched_yield()
        return pids[0]

    return _floor(spawn)


if __name__ == "__main__":
    main(globals())
