"""Runs in the guest as root, and does what the host asks over a virtio port: one line of JSON each way."""

import fcntl
import json
import os
import signal
import subprocess
import time
from pathlib import Path

PORT = Path("/dev/virtio-ports/agent")


def capture():
    """Not a pipe, which a process left in the background would hold open, or die of once we closed it."""
    descriptor = os.memfd_create("output")
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return open(descriptor, "rb", buffering=0)


def text_of(file):
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")


def run(line, user, timeout):
    """The return code is None after the timeout."""
    # --login goes through pam_systemd, and --session-command keeps the shell in runuser's process group.
    command = ["runuser", "--login", user, "--session-command", line]
    with capture() as stdout, capture() as stderr:
        child = subprocess.Popen(command, stdout=stdout, stderr=stderr, start_new_session=True)
        try:
            returncode = child.wait(timeout)
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            returncode = None
        return {"returncode": returncode, "stdout": text_of(stdout), "stderr": text_of(stderr)}


def serve():
    while not PORT.exists():
        time.sleep(0.1)
    port = os.open(PORT, os.O_RDWR)
    with open(port, "rb") as requests, open(port, "w", closefd=False) as answers:
        print(json.dumps({"id": 0}), file=answers, flush=True)
        for request in map(json.loads, requests):
            print(json.dumps({"id": request.pop("id"), **run(**request)}), file=answers, flush=True)


if __name__ == "__main__":
    serve()
