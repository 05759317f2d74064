"""Jobs and outside processes for the tests that use the stand-in for NVIDIA's library."""

import contextlib
import shutil
import subprocess

from harness import text_of, until, write


def job(spool, name, flags, then="sleep 600"):
    return spool.drop(name, f"#!/bin/sh\n#SPOOL {flags}\necho $$; echo $CUDA_VISIBLE_DEVICES > cards; {then}")


def cards_of(spool, name):
    spool.pids(name)
    return until(lambda: text_of(spool.folder(name) / "cards")).strip()


def notices(spool):
    return spool.ask("notices")["lines"]


def use_of(spool, key):
    return next((use for use in spool.ask("use")["jobs"] if use["job"] == str(key)), {})


def until_sampled(spool, key, **expected):
    until(lambda: expected.items() <= use_of(spool, key).items())


@contextlib.contextmanager
def outsiders(folder, *names):
    """Yields the pids of processes with these names."""
    with contextlib.ExitStack() as stack:
        pids = []
        for name in names:
            if not (program := folder / name).exists():
                program.symlink_to(shutil.which("sleep"))
            process = stack.enter_context(subprocess.Popen([program, "600"]))
            stack.callback(process.kill)
            pids.append(process.pid)
        yield pids


def give_device_nodes(shared):
    """Gives a shared spool a /dev of its own, in which zero, full and random stand in for three cards."""
    dev = write(shared.scratch / "dev", {})
    nodes = {"null": 3, "urandom": 9, "nvidia0": 5, "nvidia1": 7, "nvidia7": 8}
    made = "".join(f"mknod -m 666 {dev}/{name} c 1 {minor}; " for name, minor in nodes.items())
    shared.mounts = f"mount -t tmpfs tmpfs {dev}; {made} mount --bind {dev} /dev"
