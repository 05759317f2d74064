"""A real Dask scheduler and workers on loopback. As root, the workers cannot see the spool or Spooler."""

import json
import os
import subprocess
import sys

from harness import REPOSITORY, text_of, until


class Cluster:
    def __init__(self, folder, hidden):
        self.file = folder / "scheduler.json"
        self.workers, self._processes = [], []
        self._folder, self._hidden = folder, [hidden, REPOSITORY / "spooler"]

    @property
    def address(self):
        return until(lambda: text_of(self.file).endswith("}") and json.loads(self.file.read_text())["address"])

    def _start(self, what, *words, prefix=()):
        command = [
            *prefix,
            sys.executable,
            "-m",
            f"distributed.cli.dask_{what}",
            "--host",
            "127.0.0.1",
            *map(str, words),
        ]
        command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", self.file]
        with open(self._folder / "dask.log", "ab") as log:
            self._processes.append(subprocess.Popen(command, cwd=self._folder, stderr=log, env={"PATH": os.defpath}))
        return self._processes[-1]

    def start_scheduler(self):
        self._start("scheduler", "--port", 0)

    def start_worker(self, resources):
        hide = "".join(f"mount -t tmpfs none '{path}'; " for path in self._hidden)
        can_hide = subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode == 0
        prefix = ["unshare", "--mount", "sh", "-ec", hide + 'exec "$@"', "sh"] if can_hide else []
        words = ["--no-nanny", "--nthreads", 1, "--resources", resources, "--local-directory", self._folder / "scratch"]
        self.workers.append(self._start("worker", *words, prefix=prefix))

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
