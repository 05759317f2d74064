"""Stands in for training code, with the processes that PyTorch's would have: ``trainer.py HOW_IT_LISTENS HELPER``.

Told to stop, it says so and waits for the file ``may-save``. It then prints "saved" only if its helper still answers.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from spooler import current


def wait_for(condition):
    while not condition():
        time.sleep(0.01)


def say(text):
    os.write(1, f"{text}\n".encode())


def load(connection, is_named):
    if is_named:  # as a DataLoader's worker, which catches TERM and dies of it
        Path("/proc/self/comm").write_text("pt_data_worker")
        signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
    while True:
        connection.send(connection.recv())


def start_helper(kind):
    """Returns a function that has the helper answer."""
    if kind == "server":
        code = "import os, signal\nsignal.signal(15, lambda *_: os._exit(0))\nwhile True: print(input(), flush=True)"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "bufsize": 0}
        server = subprocess.Popen([sys.executable, "-c", code], start_new_session=True, **pipes)
        return lambda: server.stdin.write(b"batch\n") and server.stdout.readline()
    context = multiprocessing.get_context(kind.removesuffix("-loader"))
    ours, theirs = context.Pipe()
    context.Process(target=load, args=(theirs, kind.endswith("-loader")), daemon=True).start()
    theirs.close()
    return lambda: ours.send("batch") or ours.recv()


def train(how, helper):
    signals, main = [], os.getpid()
    if how == "handler":
        signal.signal(signal.SIGTERM, lambda *_: signals.append(1) if os.getpid() == main else os._exit(1))
    is_told = (lambda: current.stopping) if how == "stopping" else (lambda: signals)
    is_told()
    ask_helper = start_helper(helper)
    assert ask_helper()
    say("ready")
    wait_for(is_told)
    say("told")
    if os.environ.get("RANK", "0") == "0":
        wait_for(Path("may-save").exists)
        assert ask_helper() and len(signals) <= 1
        say("saved")
    raise SystemExit(1)


if __name__ == "__main__":
    train(*sys.argv[1:])
