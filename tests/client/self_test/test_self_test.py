"""The self-test passes where the limits hold, fails where they do not, and says what it could not try."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from harness import REPOSITORY, needs_cgroups, skip_without_cgroups, until
from lab import GROUPS, UIDS
from self_test_output import LIMITS, self_test

SMALL = 'processes = 50\noutput = "1M"'

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


def test_every_limit_is_proved_at_its_default_size(limited):
    checks = self_test(limited.start())
    assert checks.that("passed") == list(LIMITS), checks.details
    assert (checks.details["gpus"], checks.summary) == ("the spool has no GPU", "7 passed, 0 failed, 1 not tried")
    assert ("the kernel" if limited.uses_cgroups else "polling") in checks.details["mem"]
    assert "8192 threads" in checks.details["processes"]
    assert limited.uses_cgroups or "it could widen that" in checks.details["cpus"]


def start_with(spool, patch):
    """Starts a daemon that has a fault, and still tells ``doctor`` that all is well."""
    return spool.start(
        (sys.executable, "-c", f"{patch}\nimport runpy; runpy.run_module('spooler.daemon', {{}}, '__main__')")
    )


@needs_cgroups
def test_cgroup_that_has_no_limits_fails(idle):
    patch = """
from spooler.host.cgroups import Cgroups
create = Cgroups.create
Cgroups.create = lambda self, group, *limits: create(self, group, (), None, 1000)
"""
    spool = start_with(idle.configure(limits=SMALL), patch)
    checks = self_test(spool, code=1)
    assert checks.that("failed") == ["cpus"] * spool.doctor()["cpus"].startswith("enforced") + ["mem", "processes"]
    assert checks.details["mem"] == "a job that booked 64M took 128M, and was not stopped"
    assert checks.details["processes"] == "a job had 58 threads, and the limit is 50"


def test_daemon_that_does_not_poll_fails(idle):
    idle.uses_cgroups = False
    patch = "from spooler.daemon.running import limit_poller; limit_poller._measure = lambda limits: (0, {})"
    assert self_test(start_with(idle.configure(limits=SMALL), patch), code=1).that("failed") == ["mem", "processes"]


def test_launcher_that_enforces_nothing_fails(idle):
    """The launcher is a program of its own, so the daemon runs from a copy of the source that has the faults."""
    source = shutil.copytree(REPOSITORY / "spooler", idle.scratch / "faulty/spooler")
    with open(source / "executor/launcher/monitor.py", "a") as monitor:
        monitor.write("""
log_rotation.rotate = lambda log, limit: None
stop, schedule = Monitor._stop, Monitor._schedule_signals
Monitor._stop = lambda self, why, grace: why == protocol.TIME or stop(self, why, grace)
Monitor._schedule_signals = lambda self, delay, grace: delay or schedule(self, delay, grace)
""")
    spool = start_with(idle.configure(limits=SMALL), f"import sys; sys.path.insert(0, {str(source.parent)!r})")
    assert self_test(spool, code=1).that("failed") == ["time", "output", "leftovers"]


def test_on_a_full_machine_all_but_the_cpus_are_proved_and_other_jobs_are_left_alone(idle):
    spool = idle.configure(limits=SMALL).start()
    spool.when(spool.submit("--cpus", 2, "--", "sleep", 600), state="running")
    spool.submit("--", "true")
    checks = self_test(spool)
    assert checks.that("not tried") == ["cpus", "gpus"]
    assert checks.details["cpus"] == "the job did not start: waiting for 1 CPU"
    assert [job["state"] for job in spool.jobs()] == ["running", "queued"]


def test_it_gives_up_behind_a_queue_that_has_all_the_memory(idle):
    spool = idle.configure(capacity='mem = "1G"', limits=SMALL).start()
    spool.when(spool.submit("--mem", "1G", "--", "sleep", 600), state="running")
    checks = self_test(spool, code=1)
    assert checks.summary == "0 passed, 0 failed, 8 not tried"
    assert checks.details["mem"] == "the job did not start: waiting for 64M of memory"


def test_paused_spool_is_not_waited_for_and_has_not_passed(spool):
    spool.ask("pause", reason="new disks")
    details = self_test(spool, code=1).details
    assert {details[limit] for limit in LIMITS} == {"the job did not start: the spool is paused: new disks"}


def test_jobs_keep_within_the_users_caps(idle):
    caps = '[users]\nmax_mem = "48M"\nmax_time = "20s"\nqueued = 1\ncpus = 1'
    checks = self_test(idle.configure(limits=SMALL, rest=caps).start())
    assert checks.that("not tried") == ["processes", "gpus"]
    assert checks.details["processes"].endswith("and a job may have 48M")
    assert checks.details["mem"].startswith("a job that booked 48M was stopped")


def test_rejected_job_is_not_tried_and_is_cleaned_too(idle):
    checks = self_test(idle.configure(rest="[users]\nsubmits_per_hour = 2").start())
    assert checks.that("passed") == ["owner", "cpus"]
    assert "may submit 2 jobs an hour" in checks.details["mem"]


def test_limit_that_is_too_large_to_reach_safely_is_not_tried(idle):
    checks = self_test(idle.configure(limits='processes = 1000000\noutput = "100G"').start())
    assert checks.that("not tried") == ["processes", "output", "gpus"]


def test_output_is_not_tried_on_a_disk_that_it_would_fill(idle, small_disk):
    spool = type(idle)(small_disk / "spool", idle.scratch).configure(limits='output = "4M"\nmin_free_disk = "1M"')
    try:
        assert self_test(spool.start()).details["output"].startswith("it needs 16M free on the spool's disk")
    finally:
        spool.close()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("state", ["queued", "running"])
def test_signal_leaves_nothing_behind(idle, number, state):
    spool = idle.configure(limits=SMALL).start()
    if state == "queued":
        spool.when(spool.submit("--cpus", 2, "--", "sleep", 600), state="running")

    def own_jobs():
        return [job for job in spool.jobs() if job["name"].startswith("self-test")]

    with subprocess.Popen(
        [spool.spoolctl, "doctor", "--self-test"],
        env=spool.env,
        stderr=subprocess.PIPE,
    ) as running:
        until(lambda: state in [job["state"] for job in own_jobs()])
        running.send_signal(number)
        assert (running.stderr.read(), running.wait()) == (b"", 128 + number)
    assert not own_jobs()
    assert not [*spool.root.rglob("*self-test*"), *spool.inbox.iterdir()]


def test_it_starts_no_daemon_and_takes_no_other_flag(idle):
    assert "run spoolctl start" in idle.ctl("doctor", "--self-test", code=1).stderr
    assert not idle.pid()
    assert "not both" in idle.ctl("doctor", "--self-test", "--check", code=1).stderr


@pytest.mark.parametrize("uses_cgroups", [True, False])
def test_ordinary_user_proves_every_limit_of_a_shared_spool(shared, uses_cgroups):
    if uses_cgroups:
        skip_without_cgroups()
    shared.uses_cgroups = uses_cgroups
    checks = self_test(shared.configure().start().user("alice"))
    assert checks.that("passed") == list(LIMITS), checks.details
    assert checks.details["owner"] == f"a job ran as alice, uid {UIDS['alice']}"


def test_root_runs_the_jobs_as_the_user_who_called_sudo_and_gives_them_no_secret(shared):
    shared.configure(limits=SMALL).start()
    sudo = {"SUDO_USER": "carol", "SUDO_UID": str(UIDS["carol"]), "SUDO_GID": str(UIDS["carol"]), "TOKEN": "a secret"}
    with subprocess.Popen(
        [shared.spoolctl, "doctor", "--self-test"], env=shared.env | sudo, stdout=subprocess.PIPE, text=True
    ) as running:
        environment = until(lambda: b"".join(map(content_of, shared.layout.environments.glob("carol/*"))))
        printed = running.stdout.read()
    assert b"PATH" in environment and b"a secret" not in environment
    assert "a job ran as carol" in printed and "7 passed, 0 failed" in printed


def content_of(path):
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def test_root_who_did_not_call_sudo_runs_them_as_nobody_if_the_spool_serves_nobody(shared):
    shared.env = {name: value for name, value in shared.env.items() if not name.startswith("SUDO_")}
    shared.set_accounts(UIDS | {"nobody": 65534}, GROUPS)
    checks = self_test(shared.configure(limits=SMALL).start())
    assert (checks.that("passed"), checks.details["owner"]) == (list(LIMITS), "a job ran as nobody, uid 65534")
    shared.configure(top='allowed_group = "lab"').reload()
    refusal = shared.ctl("doctor", "--self-test", code=1).stderr
    assert "nobody is not in the group lab" in refusal and "sudo -u NAME spoolctl doctor --self-test" in refusal
