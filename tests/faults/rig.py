"""A spool whose daemon restarts cheaply and can be hurried, and whose processes can be given faults."""

import contextlib
import errno
import itertools
import mmap
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

import lab
from faults.interposer import Board
from harness import REPOSITORY, Spool, is_alive, until

on_both_kinds = pytest.mark.parametrize("kind", ["personal", "shared"])
on_a_shared_spool = pytest.mark.parametrize("kind", ["shared"])


class Filler:
    """Fills a small disk to its last block or its last inode."""

    def __init__(self, disk):
        self._folder = disk / "filler"

    def fill(self, what="blocks"):
        self._folder.mkdir(exist_ok=True)
        with pytest.raises(OSError) as raised:
            for number in itertools.count(len(os.listdir(self._folder))):
                (self._folder / str(number)).write_bytes(bytes(1 << 20 if what == "blocks" else 0))
        assert raised.value.errno == errno.ENOSPC

    def remove(self):
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._folder)


class Rig(Spool):
    """A personal spool. It is its own only user."""

    interpreter = sys.executable
    tests = REPOSITORY / "tests"
    full_user = None

    def __init__(self, *where):
        super().__init__(*where)
        self.nursery = self.forked = None
        self.users = [self]
        self.bystanders = []
        """The pids of the test's own servers, which are no leftovers."""
        self._clock = self.scratch / "skipped"
        self._clock.write_bytes(bytes(8))
        with open(self._clock, "r+b") as file:
            self._skipped = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self.configure()

    def configure(self, cpus=2, settle=0, top="retry_backoff = 0", limits="min_free_disk = 0", capacity="gpus = []"):
        return super().configure(cpus=cpus, settle=settle, top=top, capacity=capacity, limits=limits)

    def owner(self, name):
        """The spool as it is seen by the user who submits the job of this name."""
        return self

    def acting(self):
        return contextlib.nullcontext()

    def as_user(self, user):
        """The keywords that make ``Popen`` run a client of this user's."""
        return {"env": self.env, "cwd": self.home}

    def attempts_cgroups(self):
        return self.cgroups()

    def interpose(self, library):
        """On all that is started from now on."""
        self.board = Board.at(self.scratch / "board", self.root)
        self.env |= {"LD_PRELOAD": shutil.copy(library, self.scratch), "FAULTS_BOARD": str(self.scratch / "board")}
        return self

    def in_namespace(self, *command):
        return command

    def start(self):
        """Returns once a daemon answers, or the new one has ended."""
        if not self.nursery:
            command = [self.interpreter, "-P", Path(__file__).with_name("nursery.py"), self.root, self._clock]
            with open(self.scratch / "daemon.stderr", "ab") as stderr:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
                self.nursery = subprocess.Popen(self.in_namespace(*command), env=self.env, bufsize=0, **pipes)
        self.nursery.stdin.write(b"\n")
        self.forked = int(self.nursery.stdout.readline())
        until(lambda: not is_alive(self.forked) or self.pid())
        return self

    def restart(self):
        self.end()
        return self.start()

    def skip(self, seconds):
        """Of the daemon's monotonic time. The question wakes it."""
        self._skipped[0] += seconds
        self.pid()

    def hurry(self, condition, timeout=40):
        """Wait for a state that the daemon would reach only after a pause."""
        return until(lambda: condition() or self.skip(0.25), timeout)

    def close(self):
        try:
            super().close()
        finally:
            if self.nursery:
                self.nursery.communicate()


class SharedRig(Rig, lab.SharedSpool):
    """A shared spool as root sees it. A job's name decides whose it is, and what is done by name is done as that user.

    The names that start with "full" are dave's, whose boxes are on a small disk of their own, as under a quota.
    """

    in_namespace = lab.SharedSpool.in_namespace

    def __init__(self, folder, python):
        super().__init__(folder, python)
        self.interpreter = python
        self.users = [self.user(name) for name in lab.UIDS]
        self.full_user = self.users[-1]
        self.space = self.layout.users / self.full_user.name
        self.filler = Filler(self.space)
        self.tests = folder / "tests"  # the repository may be where other users cannot read it
        shutil.copytree(Rig.tests / "faults", self.tests / "faults")
        shutil.copy(Rig.tests / "harness.py", self.tests)
        subprocess.run(["chmod", "-R", "a+rX", self.tests], check=True)
        for user in self.users:  # the daemon enrols those that have a folder
            (self.layout.users / user.name).mkdir(parents=True)

    def owner(self, name):
        name = name.removesuffix("@")
        return self.full_user if name.startswith("full") else self.users[zlib.crc32(name.encode()) % 3]

    def as_user(self, user):
        preload = {key: self.env[key] for key in ("LD_PRELOAD", "FAULTS_BOARD") if key in self.env}
        return {"env": user.env | preload, "cwd": user.home, **lab.identity(user.name)}

    def attempts_cgroups(self):
        return [group for branch in self.cgroups() for group in branch.glob("spooler-*")]

    def ask(self, what, **fields):
        name = next(iter(fields.get("jobs", ())), None)
        is_by_name = isinstance(name, str) and not name[0].isdigit()
        return self.owner(name).ask(what, **fields) if is_by_name else super().ask(what, **fields)

    def drop(self, name, content):
        with (owner := self.owner(name)).acting():
            return Spool.drop(owner, name, content)

    def folder(self, job):
        status = job if isinstance(job, dict) else self.status(job)
        return self.user(status["user"]).folder(status)
