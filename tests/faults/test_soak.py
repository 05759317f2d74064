"""Many jobs under random ``kill -9``s, while their owners kill, retry and clean them."""

import contextlib
import itertools
import os
import signal
import subprocess
import time
from collections import Counter

import psutil
import pytest

import hung_mount
from faults.rig import on_both_kinds
from harness import LIVE, SLOWDOWN, Gate, bundle, is_alive, until
from spooler.client.connection import DaemonDown
from spooler.model.errors import SpoolError

KINDS = {
    "command": 30,
    "function": 20,
    "dropped-script": 20,
    "dropped-bundle": 10,
    "failing": 6,
    "retried": 6,
    "slow": 3,
    "slow-function": 3,
    "sweep": 2,
}
AHEAD = 40  # jobs that may be on their way at once, so that the blows fall on all stages


class Client:
    """Whether the job that it was submitting at its death exists is for the checker to find."""

    def __init__(self, promises, user):
        self._promises, self.user = promises, user
        self._process, self._in_hand = None, 0

    def submit(self, names, kind):
        rig = self._promises.rig
        if not self._process:
            command = [rig.interpreter, "-P", rig.tests / "faults/soak_client.py", self._promises.witness.path]
            with open(rig.scratch / "daemon.stderr", "ab") as stderr:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr, "bufsize": 0}
                as_user = rig.as_user(self.user)
                env = as_user.pop("env") | {"PYTHONPATH": str(rig.tests)}
                self._process = subprocess.Popen(command, env=env, **as_user, **pipes)
            os.set_blocking(self._process.stdout.fileno(), False)
        self._process.stdin.write("".join(f"{name} {kind}\n" for name in names).encode())
        self._in_hand = len(names)

    def is_free(self):
        if self._in_hand:
            names = (self._process.stdout.read() or b"").decode().split()
            self._promises.acknowledged.update(names)
            self._in_hand -= len(names)
        return not self._in_hand

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self.is_free()
            self._process.stdin.close()
            self._process.stdout.close()
        self._process, self._in_hand = None, 0


class Storm:
    def __init__(self, promises, chance):
        self.counts = Counter()
        self.killed = set()
        self._promises, self._rig, self._chance = promises, promises.rig, chance
        self._clients = [Client(promises, user) for user in (self._rig.users * 3)[:3]]
        self._names, self._full_users_names = [], []

    def wave(self, jobs, victims):
        """The seed fixes what is done, and after which submit; where a blow lands is up to the machine."""
        chance, self._names = self._chance, []
        burst = max(24, jobs // 8)  # long enough for the client to stop waiting for each acceptance
        kinds = [(kind, 1) for kind in chance.choices(list(KINDS), list(KINDS.values()), k=jobs - burst)]
        kinds.insert(at := chance.randrange(len(kinds) // 2), ("function", burst))
        during_burst = at + burst // 2 if at + burst // 2 < len(kinds) else at
        others = [number for number in range(5, len(kinds)) if number != during_burst]
        moments = [during_burst, *chance.sample(others, len(victims) - 1)]
        blows = dict(zip(moments, chance.sample(victims, len(victims)), strict=True))
        owed = []
        try:
            for number, (kind, count) in enumerate(kinds):
                self._submit(kind, count)
                owed += [blows[number]] if number in blows else []
                owed = [victim for victim in owed if not self._strike(victim, chance.random())]
                if chance.random() < 0.15:
                    self._care(chance.choice(["kill", "retry", "clean"]), chance.random())
            while owed:
                self._submit("slow")
                owed = [victim for victim in owed if not self._strike(victim, 0)]
            until(lambda: self._is_up() and all(client.is_free() for client in self._clients))
        finally:
            for client in self._clients:
                client.kill()

    @contextlib.contextmanager
    def beside_a_full_user(self, cpus):
        """Their functions take every CPU and wait for room. It comes back only after all other jobs have ended."""
        if not (full := self._rig.full_user):
            yield
            return
        for name in self._full_users_names:  # their disk is too small for the folders of every wave
            assert self._clean(self._rig.status(name))
        gate = Gate(self._rig.scratch / f"gate{self.counts['jobs']}")
        names = self._full_users_names = [f"full{self.counts['jobs']}-{number}" for number in range(cpus + 1)]
        for name in names:
            self._promises.drop(name, bundle(self._promises.witness.function(name, then=gate.function)))
        until(lambda: sum(map(self._promises.witness.has_run, names)) == cpus)
        self._rig.filler.fill()
        gate.open()
        self._rig.hurry(lambda: not self._rig.ask("load")["cpus"][0])
        yield
        until(lambda: self._is_up() and {job["user"] for job in self._live()} == {full.name})
        self._rig.filler.remove()

    @contextlib.contextmanager
    def beside_a_hung_mount(self, mount):
        """One job waits for it in the queue and one in the inbox. It answers only after all other jobs have ended."""
        if not mount:
            yield
            return
        queued, arriving = (f"hung{self.counts['jobs']}-{where}" for where in ("queued", "arriving"))
        mount.hang()
        self._promises.script(queued, options=f"--cwd {mount.path}")
        self._promises.script(arriving, options=f"--each {mount.path}/list")
        yield
        until(lambda: self._is_up() and all(job["name"].startswith(("hung", "full")) for job in self._live()))
        for name in (queued, arriving):
            assert str(mount.path) in self._rig.when(name, reason_code="path")["reason"]
        mount.answer()

    def _is_up(self):
        return self._rig.pid() or self._rig.start().pid()  # a client may be starting one too

    def _live(self):
        return [job for job in self._rig.ask("list", all=False)["jobs"] if job["state"] in LIVE]

    def _submit(self, kind, count=1):
        promises, owner = self._promises, self._rig.owner(name := f"job{self.counts['jobs']}-{kind}")
        further = (f"job{self.counts['jobs']}+{n}-{kind}" for n in itertools.count(1))
        names = [name, *itertools.islice((each for each in further if self._rig.owner(each) is owner), count - 1)]
        if self.counts["jobs"] % (AHEAD // 2) == 0:
            until(lambda: self._is_up() and len(self._live()) <= AHEAD // 2)
        self.counts["jobs"] += count
        self._names += names
        if kind == "dropped-script":
            promises.script(name)
        elif kind == "dropped-bundle":
            promises.drop(name, bundle(promises.witness.function(name)))
        else:
            deadline = time.monotonic() + 100 * SLOWDOWN
            while not (free := [client for client in self._clients if client.is_free() and client.user is owner]):
                assert time.monotonic() < deadline, "no submit returns"
                time.sleep(0.001)
            free[0].submit(names, kind)

    def _strike(self, victim, which):
        """False if there is no such process just now."""
        time.sleep(which * 0.005)  # not a wait: it moves the blow within the submit that has just begun
        daemon = until(self._is_up)
        if victim == "daemon":
            os.kill(daemon, signal.SIGKILL)
            until(lambda: not is_alive(daemon))
            until(self._is_up)
        elif victim == "client":
            if not (busy := [client for client in self._clients if not client.is_free()]):
                return False
            busy[int(which * len(busy))].kill()
        else:
            if not (busy := self._busy_launchers()):
                return False
            with contextlib.suppress(psutil.NoSuchProcess):
                busy[int(which * len(busy))].kill()
        self.counts[f"kill -9 of a {victim}"] += 1
        return True

    def _busy_launchers(self):
        parents = set()
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if (parent := process.parent()) and parent.name() == "spool-launcher":
                    parents.add(parent)
        return sorted(parents, key=lambda process: process.pid)

    def _care(self, what, which):
        """On a recent job in whatever state it is, so many are refused."""
        recent = self._names[-AHEAD // (4 if what == "kill" else 1) :]
        name, rig = recent[int(which * len(recent))], self._rig
        try:
            status = self._promises.saw(rig.status(name))
            if what == "kill":
                self.killed.add(name)
                is_done = rig.ask("kill", jobs=[name], grace=0)["jobs"][0]["state"] in LIVE
            elif what == "retry":
                is_done = rig.ask("retry", jobs=[name], failed=False, limits={})["jobs"]
            else:
                is_done = status["ended"] and self._clean(status)
            self.counts[what] += bool(is_done)
        except DaemonDown:
            raise
        except SpoolError as error:
            assert "does not understand" not in str(error)

    def _clean(self, status):
        if cleaned := self._rig.ask("clean", jobs=[[status["id"], status["ended"]]])["jobs"]:
            self._promises.removed.add(status["name"])
        return cleaned


def footprint(rig):
    """Once idle launchers have gone and status files have been synced."""
    daemon = psutil.Process(rig.pid())
    rig.skip(61)
    until(lambda: not daemon.children())

    def descriptors():
        """The answer comes before its connection is closed, so wait until only the listener has the socket's name."""
        rig.pid()
        until(lambda: sum(bool(each.laddr) for each in daemon.net_connections("unix")) == 1)
        return daemon.num_fds()

    return daemon.memory_info().rss, min(descriptors() for _ in range(20))  # a sync holds one for a moment


@pytest.fixture
def mount(rig, kind):
    if kind == "personal":
        yield None
        return
    with hung_mount.mounted(rig.scratch / "mount", rig.scratch / "behind") as mount:
        (mount.behind / "list").write_text("a\nb\n")
        rig.bystanders.append(mount.pid)
        yield mount


@on_both_kinds
def test_promises_hold_in_a_storm_and_the_daemon_does_not_grow(rig, promises, mount, chance, is_soak):
    waves, jobs = (20, 500) if is_soak else (3, 44)
    storm, footprints, lost = Storm(promises, chance), [], 0
    rig.configure(cpus=4, settle=0.2).start()
    for wave in range(waves):
        # The last daemon has to live long enough for a leak to show.
        if wave < waves // 2:
            victims = ["daemon"] * 8 + ["launcher", "client"] * 3 if is_soak else ["daemon", "launcher"] * 2
        else:
            victims = ["launcher", "client"] * (3 if is_soak else 1)
        if wave == waves // 2:
            steady = rig.restart().pid()
        with storm.beside_a_full_user(cpus=4), storm.beside_a_hung_mount(mount):
            storm.wave(jobs, victims)
        for job in promises.check_new():
            for status in rig.tasks(job["id"]) if "tasks" in job else [job]:
                lost += status["state"] == "lost"
                expected = {"failed" if job["name"].endswith("failing") else "completed", "lost"}
                if job["name"] in storm.killed:  # a first attempt that fails just as the kill comes gets no second
                    expected |= {"cancelled", "failed"} if job["name"].endswith("retried") else {"cancelled"}
                assert status["state"] in expected, status
        if wave >= waves // 2:
            footprints.append(footprint(rig))
    assert rig.pid() == steady
    states = Counter(job["state"] for job in promises.check())
    print(dict(storm.counts), dict(states), [(round(size / 2**20, 1), count) for size, count in footprints], sep="\n")
    assert lost <= storm.counts["kill -9 of a launcher"], "only a launcher's death may lose a job, and only one"
    sizes, descriptors = zip(*footprints, strict=True)
    assert descriptors[-1] <= descriptors[0]
    assert sizes[-1] - sizes[(len(sizes) - 1) // 2] < 2 << 20  # by the middle, its caches are full
