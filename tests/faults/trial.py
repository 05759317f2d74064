"""One job, seen to its end while one of its steps is struck."""

import contextlib
import os
import signal
import subprocess

from faults.interposer import Fault, Role
from harness import LIVE, is_alive, until
from spooler.client.connection import DaemonDown
from spooler.model.errors import SpoolError

_FAILING_POLLS = 6  # 3 s by the daemon's clock, in which each of its stages tries again


class Trial:
    def __init__(self, promises, name, victim, fault, step, recovery_steps):
        """If the daemon dies, the next ones are killed at ``recovery_steps``, until one of them gets through."""
        self.promises, self.rig, self.witness = promises, promises.rig, promises.witness
        self.name, self.fault, self.owner = name, fault, promises.rig.owner(name)
        self.steps = None
        """With a ``step`` of 0, none is struck, and this is how many there were."""
        self._aim = f"{fault.name} at the {victim.name}'s step {step}"
        self.struck = []
        """The steps, in words."""
        self.is_submitted = True
        self._board = self.rig.board
        self._recovery_steps = iter(recovery_steps)
        self._failing_polls = 0
        self._may_die = (victim, fault) == (Role.daemon, Fault.crash)
        promises.removals_may_fail = fault in (Fault.glitch, Fault.broken)
        self._board.job = name.encode()
        self._board.arm(victim, fault, step)

    def __enter__(self):
        return self

    def __exit__(self, _, error, traceback):
        self._board.disarm()
        self._note()
        if error:
            error.add_note(f"{self._aim}: {self.struck}")

    @property
    def is_struck(self):
        return bool(self._board.struck or self.struck)

    def submit(self, *command):
        """A client acknowledges the job, is killed, or says why there is none."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        client = subprocess.Popen(command, **self.rig.as_user(self.owner), **pipes)
        until(lambda: client.poll() is not None or self._tend_disk())
        said = client.communicate()[1]
        if client.returncode == 0:
            self.promises.acknowledged.add(self.name)
        elif "may still run" in said or (client.returncode == -signal.SIGKILL and self.fault is Fault.crash):
            self.is_submitted = self._has_become_a_job()
        else:
            assert self.fault.words in said and "nothing was submitted" in said, said
            self.promises.refused.add(self.name)
            self.is_submitted = False

    def _has_become_a_job(self):
        self.wait(lambda: all(name.startswith(".") for name in os.listdir(self.owner.inbox)))
        with contextlib.suppress(SpoolError):
            return self.rig.status(self.name)
        return False

    def wait(self, condition):
        """Through whatever the fault does."""

        def has_come():
            self._tend_disk()
            try:
                return condition()
            except DaemonDown:
                self._recover()

        return until(has_come)

    def status(self):
        return self.promises.saw(self.rig.status(self.name))

    def final(self):
        return self.wait(lambda: (status := self.status())["state"] not in LIVE and status)

    def insist(self, what, unless=lambda: False, **fields):
        """Repeat a request, as a user would, until it is acknowledged or is seen to have been carried out."""

        def is_done():
            try:
                return unless() or self.rig.ask(what, **fields)
            except DaemonDown:
                raise
            except SpoolError:
                assert self.is_struck

        return self.wait(is_done)

    def end(self):
        """The last steps come after the final status, so they are waited for."""
        self.wait(lambda: self.is_struck or not os.listdir(self.rig.layout.records))
        self._board.disarm()
        self.steps = -self._board.countdown
        if self._may_die and (not self.rig.pid() or self._board.struck):
            self._recover()
            self._board.disarm()
            if not self.rig.pid():  # struck at the last moment
                self._recovery_steps = iter(())
                self._recover()
        self._note()
        if self.rig.pid() != self.rig.forked:
            self.rig.restart()  # one that a client started cannot be hurried

    def _note(self):
        if self._board.struck:
            self.struck.append(os.fsdecode(self._board.step))
            self._board.struck = False

    def _tend_disk(self):
        if self.is_struck:
            self.rig.skip(0.5)
            self._failing_polls += 1
            if self._failing_polls > _FAILING_POLLS:
                self._board.is_failing = False

    def _recover(self):
        assert self._may_die and self.is_struck, "the daemon has stopped"
        while not self.rig.pid():
            until(lambda: not is_alive(self.rig.forked))
            self._note()
            self.promises.read_files()
            self._board.arm(Role.daemon, Fault.crash, next(self._recovery_steps, 0))
            self.rig.start()
            assert self.rig.pid() or self._board.struck, "the daemon does not start"
