"""The one check that every fault test ends with."""

import contextlib
import json
import os
import pickle
from collections import Counter

import psutil

from faults.witness import Witness, is_whole
from harness import LIVE, Gate, is_alive, text_of
from spooler.executor.system.claims import Claims
from spooler.model.layout import id_in, is_drop


def is_preforked_under(daemon, process):
    """A process that waits for a launcher's next call, or an idle launcher from a template."""
    launcher = psutil.Process(process.ppid())
    is_idle = launcher.children() == [process] or (launcher.name() == "spool-template" and not process.children())
    return process.name() == "spool-launcher" and launcher.ppid() == daemon and is_idle


def drops_of(user):
    intake = user.boxes.intake
    return [*filter(is_drop, os.listdir(user.inbox)), *(os.listdir(intake) if intake.exists() else ())]


class Promises:
    """A test says what it was promised and what it took away; the rest is read from the spool and the witness."""

    patience = 40

    def __init__(self, rig):
        self.rig = rig
        self.witness = Witness(rig.scratch / "witness")
        for path in (self.witness.path, self.witness.calls_path):
            path.touch()
            path.chmod(0o666)
        self.acknowledged = set()
        self.refused = set()
        """Their submitter was told that nothing was submitted."""
        self.removed = set()
        """Their folders may be gone, because the test cleaned or deleted them."""
        self.removals_may_fail = False
        """What a broken disk would not remove may wait for the next start."""
        self._endings = {}
        self._checked = set()
        self._last_id = 0

    def drop(self, name, content):
        self.acknowledged.add(self.rig.drop(name, content))
        return name

    def script(self, name, then="true", options=""):
        return self.drop(name, f"#!/bin/sh\n{options and '#SPOOL ' + options}\n{self.witness.command(name, then)}\n")

    def saw(self, status):
        """Once an attempt has been shown as ended, it must never be shown in another way."""
        if status["id"]:
            self.acknowledged.add(status["name"])
        if status["started"] and "tasks" not in status:
            attempt = status["id"], status.get("task"), status["attempt"]
            shown = status["state"], status["exit_code"], status["ended"]
            assert self._endings.get(attempt, shown) == shown, f"a second final state: {status}"
            if status["state"] not in LIVE:
                self._endings[attempt] = shown
        return status

    def read_files(self):
        """What a user would find while the daemon is down."""
        for folder in self._folders(self._last_id):
            for path in folder.glob("**/status.json"):
                status = json.loads(path.read_text())
                self.acknowledged.add(status["name"])
                if status["state"] not in LIVE:  # a live state may be one that the daemon had yet to replace
                    self.saw(status)
                self._check_result(status, path.parent, is_due="attempts" not in path.parts[-3:])

    def check_new(self):
        """The jobs since the last check, once they have ended."""
        jobs = self._check(self._last_id, self.acknowledged - self._checked)
        self._checked |= self.acknowledged
        self._last_id = max([self._last_id, *(job["id"] for job in jobs)])
        return jobs

    def check_calls(self, sweep, count):
        """The calls of a sweep with automatic chunks that has ended."""
        (claims := Claims(count)).read_new(self.rig.folder(sweep))
        begun, returned = self.witness.calls(sweep["name"]), []
        for (task, _), calls in begun.items():
            assert calls == claims.calls_of(task)[: len(calls)], f"task {task} repeated a call, or made another's"
        for task in self.rig.tasks(sweep["id"]):
            if task["state"] == "completed":
                calls = [len(data) for _, data, _ in self.rig.result(task)] if task["started"] else []
                assert calls == claims.calls_of(task["task"]) == begun[task["task"], task["attempt"]], task
                returned += calls
        assert sweep["state"] != "completed" or sorted(returned) == list(range(count)), "completed, but not every call"

    def fill_one_users_space(self):
        """Until ``check``. A job of theirs ends meanwhile, so that the daemon owes them a status.json all that time."""
        gate = Gate(self.rig.scratch / "filled")
        self.rig.when(self.script("full", then=gate.wait), state="running")
        self.rig.filler.fill()
        gate.open()
        self._last_id = self.rig.final("full")["id"]
        self._checked.add("full")

    def check(self):
        """All jobs, and again as a new daemon finds them on the disk."""
        if self.rig.full_user:
            self.rig.filler.remove()
        if not self.rig.pid():
            self.rig.start()
        jobs = self._check(0, self.acknowledged)
        self.rig.restart()
        assert self._listing(0) == jobs, "a restart changed a job that had ended"
        self._eventually(self._leftovers)
        return jobs

    def _check(self, after, expected):
        self._eventually(lambda: [job for job in self.rig.ask("list", all=False)["jobs"] if job["state"] in LIVE][:3])
        jobs = self._listing(after)
        names = Counter(job["name"] for job in jobs)
        assert not [name for name in names if names[name] > 1], "accepted twice"
        assert not expected - names.keys() - self.removed, "acknowledged, and lost"
        for name in expected - names.keys():
            assert self.saw(self.rig.status(name))["state"] not in LIVE
        runs = self.witness.runs()
        assert not [run for run in runs if runs[run] > 1], "an attempt ran twice"
        assert not self.refused & {*names, *(name for name, _, _ in runs)}, "refused, and yet submitted"
        last_run = {(name, task): attempt for name, task, attempt in sorted(runs, key=lambda run: run[2])}
        for job in jobs:
            tasks = self.rig.tasks(job["id"]) if "tasks" in job else []
            assert Counter(task["state"] for task in tasks) == job.get("tasks", {}), "a sweep is not its tasks' sum"
            for status in tasks or [job]:
                self._check_attempts(self.saw(status), last_run.get((job["name"], status.get("task")), 0))
            if job["name"] not in self.removed or self.rig.folder(job).exists():
                for status in (job, *(task for task in tasks if task["started"])):
                    self._check_folder(status)
        assert set(self._folders(after)) <= {self.rig.folder(job) for job in jobs}, "a folder of no job"
        if self.removals_may_fail and self._leftovers().keys() & {"records", "drops", "scratch"}:
            self.rig.restart()
        self._eventually(self._leftovers)
        return jobs

    def _listing(self, after):
        jobs = []
        while after is not None:
            page = self.rig.ask("list", all=True, after=after)
            jobs, after = jobs + page["jobs"], page["after"]
        return jobs

    def _folders(self, after):
        return [path for user in self.rig.users for path in user.outbox.iterdir() if (id_in(path.name) or 0) > after]

    def _check_attempts(self, status, last_run):
        assert status["state"] not in LIVE, status
        assert last_run <= status["attempt"] - (not status["started"]), f"it ran without a recorded start: {status}"
        is_due = status["state"] == "completed" and not status["reason"].startswith("no call was left")
        assert not is_due or last_run == status["attempt"], f"completed, but never ran: {status}"

    def _check_folder(self, status):
        folder = self.rig.folder(status)
        self._eventually(
            lambda: json.loads(text_of(folder / "status.json") or "{}") != status and f"{folder}/status.json is stale"
        )
        if status["name"] not in self.removed:
            link = self.rig.owner(status["name"]).outbox / status["name"]
            self._eventually(lambda: "task" not in status and link.resolve() != folder and f"{link} leads astray")
        self._check_result(status, folder, is_due=status["name"] not in self.removed)
        for earlier in folder.glob("attempts/*") if status["attempt"] > 1 else ():
            self._check_result(status, earlier, is_due=False)
            if text := text_of(earlier / "status.json"):
                self.saw(json.loads(text))

    def _check_result(self, status, folder, is_due):
        is_due = is_due and (status["state"], status["kind"]) == ("completed", "function") and "tasks" not in status
        if (is_due and status["started"]) or (folder / "result").exists():
            try:
                value = pickle.loads((folder / "result").read_bytes())
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                raise AssertionError(f"the result in {folder} is torn or missing: {error}") from None
            assert is_whole(value, status["name"]), f"the result in {folder} is another's"
            assert not (is_due and isinstance(value, Exception)), f"the result in {folder} is an earlier attempt's"

    def _leftovers(self):
        rig, load = self.rig, self.rig.ask("load")
        found = {
            "drops": [name for user in rig.users for name in drops_of(user)],
            "records": os.listdir(rig.layout.records),
            "scratch": [str(path) for user in rig.users for path in user.boxes.scratch.glob("*")],
            "notifications": load["notifications"],
            "bookings": load["cpus"][0] or load["mem"][0],
            "processes": self._leftover_processes(),
            "cgroups": rig.attempts_cgroups(),
        }
        return {kind: left for kind, left in found.items() if left}

    def _leftover_processes(self):
        """All is beneath this process, a subreaper. Only the daemon, idle launchers and their preforks may be."""
        daemon, leftovers = self.rig.pid(), []
        own = (daemon, self.rig.nursery.pid, *self.rig.bystanders)
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess, ChildProcessError):
                if not is_alive(process.pid):
                    os.waitpid(process.pid, os.WNOHANG)  # or thousands of orphans would pile up
                elif process.pid not in own and process.ppid() != daemon and not is_preforked_under(daemon, process):
                    leftovers.append(process.cmdline())
        return leftovers

    def _eventually(self, wrong):
        with contextlib.suppress(AssertionError):
            return self.rig.hurry(lambda: not wrong(), self.patience)
        raise AssertionError(f"left for good: {wrong()}")
