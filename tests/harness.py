"""A real spool with a real daemon, driven as a user drives it."""

import contextlib
import hashlib
import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import cloudpickle
import psutil
import pytest

from spooler.client.connection import DaemonDown, exchange
from spooler.host.cgroups import own_folders
from spooler.model.layout import Layout

SPOOLCTL = str(Path(sys.executable).with_name("spoolctl"))
REPOSITORY = Path(__file__).parent.parent
LIVE = ("incomplete", "queued", "held", "running")
SLOWDOWN = float(os.environ.get("TEST_SLOWDOWN", 1))  # stretches every wait, for an emulated machine

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
needs_no_root = pytest.mark.skipif(os.geteuid() == 0, reason="root is refused nothing")


def until(condition, timeout=40):
    """Wait for a state, and return it."""
    deadline = time.monotonic() + timeout * SLOWDOWN
    while not (value := condition()):
        assert time.monotonic() < deadline, f"line {condition.__code__.co_firstlineno}: the state never came"
        time.sleep(0.01 * SLOWDOWN)
    return value


def is_alive(pid):
    """A dying process shows as a zombie while its other threads still hold its locks."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def preforked_process_of(launcher):
    """Once it waits for its call."""

    def waiting():
        children = psutil.Process(launcher).children()
        return [c.pid for c in children if os.getsid(c.pid) == c.pid and c.status() == psutil.STATUS_SLEEPING]

    (preforked,) = until(waiting)
    return preforked


def text_of(path):
    return path.read_text() if path.exists() else ""


@cache
def pythons():
    """{(3, minor): path} for each Python on PATH or under pyenv that runs."""
    pyenv = Path(os.environ.get("PYENV_ROOT", os.path.expanduser("~/.pyenv")), "versions")
    found = {}
    for minor in range(8, 16):
        for path in (*pyenv.glob(f"3.{minor}.*/bin/python"), shutil.which(f"python3.{minor}")):
            if path and subprocess.run([path, "-c", "import ctypes"], capture_output=True).returncode == 0:
                found.setdefault((3, minor), str(path))
    return found


def python_or_skip(minor):
    return pythons().get((3, minor)) or pytest.skip(f"needs Python 3.{minor}")


@cache
def lack_of_cgroups():
    command = [sys.executable, "-m", "spooler.daemon.doctor", "/no/spool"]
    means = dict(json.loads(subprocess.check_output(command))["rows"])["means"]
    return None if means.startswith("cgroup") else means


def skip_without_cgroups():
    if lack_of_cgroups():
        pytest.skip(f"needs cgroups, and has {lack_of_cgroups()}")


needs_cgroups = pytest.mark.usefixtures("cgroups_here")


def loopback_only():
    """The words that run a command in a network of its own. PyTorch's store listens on every address."""
    words = "unshare", "--map-root-user", "--net", "bash", "-c", 'ip link set lo up && exec "$@"', "bash"
    if not shutil.which("unshare") or subprocess.run([*words, "true"], capture_output=True).returncode:
        pytest.skip("needs ip, and a network namespace")
    return [*words, "env", "GLOO_SOCKET_IFNAME=lo"]


class Gate:
    """Holds jobs until the test opens it."""

    def __init__(self, path):
        self.path = path
        self.wait = f"until [ -e '{path}' ]; do sleep 0.02; done"

    def open(self):
        self.path.touch()

    @property
    def function(self):
        path = str(self.path)

        def held(value=None):
            while not os.path.exists(path):
                time.sleep(0.02)
            return value

        return held


class Spool:
    def __init__(self, root, scratch):
        self.root, self.scratch = root, scratch
        self.inbox, self.outbox = root / "inbox", root / "outbox"
        self.layout = Layout(root)
        self.home = scratch / "home"
        self.home.mkdir(exist_ok=True)
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("SPOOL_", "PYTHON"))}
        inherited.pop("XDG_CONFIG_HOME", None)
        self.env = inherited | {"SPOOL_DIR": str(root), "HOME": str(self.home)}
        self.daemon = None
        self.spoolctl = SPOOLCTL
        self.boxes = self.layout.boxes
        self.uses_cgroups = True

    def configure(self, cpus=2, settle=0.2, top="", capacity="", limits="", rest=""):
        self.root.mkdir(parents=True, exist_ok=True)
        limits += "" if self.uses_cgroups else "\ncgroups = false"
        capacity += f"\ncpus = {cpus}" if cpus is not None else ""
        self.layout.settings.write_text(
            f"settle = {settle}\n{top}\n[capacity]\n{capacity}\n[limits]\n{limits}\n{rest}\n"
        )
        return self

    def start(self, command=(sys.executable, "-m", "spooler.daemon"), **popen):
        with open(self.scratch / "daemon.stderr", "ab") as stderr:
            self.daemon = subprocess.Popen([*command, self.root], env=self.env, stderr=stderr, **popen)
        until(lambda: self.daemon.poll() is not None or self.pid())
        return self

    def pid(self):
        with contextlib.suppress(DaemonDown):
            return self.ask("ping")["pid"]

    def end(self, how=signal.SIGTERM):
        if pid := self.pid():
            os.kill(pid, how)
            until(lambda: not is_alive(pid))
        if self.daemon:
            self.daemon.wait()

    def crash(self):
        self.end(signal.SIGKILL)

    def reload(self):
        def reloads():
            log = self.log()
            return log.count("reloaded the settings") + log.count("the old settings stay")

        before = reloads()
        os.kill(self.pid(), signal.SIGHUP)
        until(lambda: reloads() > before)

    def ask(self, what, **fields):
        """A request as it is on the wire, where released clients hold it still."""
        return exchange(self.layout, {"ask": what, **fields})

    def ctl(self, *words, code=0, env=None, **run):
        run = {"cwd": self.scratch, "text": True, "errors": "surrogateescape"} | run
        done = subprocess.run([self.spoolctl, *map(str, words)], env=self.env | (env or {}), capture_output=True, **run)
        assert done.returncode == code, done.stderr
        return done

    def python(self, *words, code=0, **run):
        run = {"cwd": self.scratch, "text": True, "env": self.env} | run
        done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, **run)
        assert done.returncode == code, done.stderr
        return done

    def submit(self, *words, **run):
        return int(self.ctl("submit", *words, **run).stdout)

    def drop(self, name, content):
        """Rename a file, or a folder given as {name: content}, into the inbox. Returns the name."""
        self.inbox.mkdir(0o700, parents=True, exist_ok=True)
        write(self.inbox / ".new", content).rename(self.inbox / name)
        return name

    def run(self, name, content):
        return self.final(self.drop(name, content))

    def call(self, function, *args, options=None, **kwargs):
        return self.run("call", bundle(function, *args, **kwargs) | ({"job.toml": options} if options else {}))

    def status(self, job):
        return self.ask("find", jobs=[job + "@" if isinstance(job, str) else str(job)])["jobs"][0]

    def tasks(self, job):
        return self.ask("tasks", id=job, start=0, most=1000, states=[])["jobs"]

    def jobs(self):
        pages = [self.ask("list", all=True)]
        while pages[-1]["after"]:
            pages.append(self.ask("list", all=True, after=pages[-1]["after"]))
        return [job for page in pages for job in page["jobs"]]

    def when(self, job, **fields):
        return until(lambda: (status := self.status(job)) and fields.items() <= status.items() and status)

    def final(self, job):
        return until(lambda: (status := self.status(job))["state"] not in LIVE and status)

    def kill(self, *jobs, grace=None):
        self.ask("kill", jobs=list(map(str, jobs)), grace=grace)

    def folder(self, job):
        status = job if isinstance(job, dict) else self.status(job)
        return self.boxes.folder(status["name"], status["id"], status.get("task")).path

    def on_disk(self, status):
        return json.loads((self.folder(status) / "status.json").read_text())

    def stdout(self, job):
        return text_of(self.folder(job) / "stdout.log")

    def stderr(self, job):
        return text_of(self.folder(job) / "stderr.log")

    def result(self, job):
        return pickle.loads((self.folder(job) / "result").read_bytes())

    def pids(self, job, count=1):
        """The first numbers that a job prints, once it has printed them."""
        until(lambda: self.status(job)["id"])
        folder = self.folder(job)
        until(lambda: text_of(folder / "stdout.log").count("\n") >= count)
        return [int(word) for word in text_of(folder / "stdout.log").split()[:count]]

    def doctor(self):
        return dict(self.ask("doctor")["rows"])

    def cgroups(self):
        """Those of this spool's attempts that exist now."""
        parents = {*own_folders().values(), *map(Path, re.findall(r"beneath (.*); \d+ live", self.log()))}
        prefix = f"spooler-{hashlib.sha256(bytes(self.root)).hexdigest()[:10]}-*"
        return [group for parent in parents for group in parent.glob(prefix)]

    def log(self, name="all.log"):
        return text_of(self.root / "logs" / name)

    def close(self):
        if not self.pid() and self.cgroups():
            self.start()
        if self.pid():
            self.ask("pause", reason="")  # or a drop that is accepted after this list would start, and outlive us
            live = [job["id"] for job in self.jobs() if job["id"] and job["state"] in LIVE]
            self.kill(*live, grace=0)
            for job in live:
                self.final(job)
        self.end()
        for group in (group for group in self.cgroups() if "-notifier-" in group.name):  # it outlives the daemon
            until(lambda group=group: not text_of(group / "cgroup.procs"))
            group.rmdir()
        assert not self.cgroups()
        said = self.log("err.log") + text_of(self.scratch / "daemon.stderr")
        assert "Traceback" not in said, said[said.find("Traceback") :][:3000]


def write(path, content):
    if isinstance(content, dict):
        path.mkdir()
        for name, inner in content.items():
            write(path / name, inner)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def bundle(function, *args, **kwargs):
    """Test modules cannot be imported by name, so their functions are pickled by value, as a script's are."""
    module = sys.modules[function.__module__]
    by_value = "test_" in module.__name__
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        return {
            "function": cloudpickle.dumps(function),
            "argument": cloudpickle.dumps({"args": args, "kwargs": kwargs}),
        }
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)
