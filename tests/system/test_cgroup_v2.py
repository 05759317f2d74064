"""Limits under cgroup v2, in a cgroup that the daemon gets from systemd."""

import json
from xml.etree import ElementTree

import pytest

SPOOLCTL = "/opt/spooler/bin/spoolctl"
HOG = "--mem 50M -- python3 -c 'import time; x = b\"x\" * (200 << 20); time.sleep(600)'"
FOR_OTHER_MACHINES = "polling or test_detected_cpus_follow_the_daemons_quota"


class PersonalQueue:
    """Each command is a login of its own."""

    def __init__(self, guest, user):
        self._guest, self._user = guest, user

    def ctl(self, words, check=True):
        return self._guest.run(f"{SPOOLCTL} --spool ~/personal {words}", self._user, check).stdout

    def doctor(self):
        return {line[:10].strip(): line[11:] for line in self.ctl("doctor").splitlines()}

    def submit(self, words):
        return int(self.ctl(f"submit {words}"))

    def final(self, job):
        self.ctl(f"wait {job}", check=False)
        return json.loads(self.ctl(f"status --json {job}"))[0]


@pytest.fixture
def personal(guest):
    users = []

    def queue_of(user):
        users.append(user)
        return PersonalQueue(guest, user)

    yield queue_of
    for user in users:
        guest.run(f"loginctl disable-linger {user}; pkill -KILL -u {user}", check=False)
        guest.until(f"! pgrep -u {user} && ! loginctl show-user {user}")
        guest.run(f"rm -rf ~{user}/personal ~{user}/gate ~{user}/started")


def test_every_test_of_a_limit_passes_as_root(guest):
    """The scope keeps cpuset enabled. Else it goes with each test's daemon, which resets the next one's affinity."""
    done = guest.run(
        "cd /opt/source && TEST_SLOWDOWN=5 systemd-run --scope --property Delegate=yes"
        " /opt/spooler/bin/pytest tests/daemon/resources/test_limits.py"
        f" -k 'not ({FOR_OTHER_MACHINES})' --timeout 600 --tb short --junit-xml ~/limits.xml",
        timeout=1500,
    )
    cases = list(ElementTree.fromstring(guest.run("cat limits.xml").stdout).iter("testcase"))
    assert not [case.get("name") for case in cases if case.find("skipped") is not None], done.stdout
    assert "test_limit_on_processes[cgroups]" in [case.get("name") for case in cases]


def test_leased_tasks_keep_their_limits_usage_and_cause_of_death(guest):
    done = guest.run(
        "cd /opt/source && TEST_SLOWDOWN=5 systemd-run --scope --property Delegate=yes"
        " /opt/spooler/bin/pytest tests/daemon/running/test_leases.py"
        " -k 'not (runs_long or more_urgent)' --timeout 600 --tb short --junit-xml ~/leases.xml",  # those need speed
        timeout=1700,
    )
    cases = list(ElementTree.fromstring(guest.run("cat leases.xml").stdout).iter("testcase"))
    assert cases and not [case.get("name") for case in cases if case.find("skipped") is not None], done.stdout


def test_job_that_booked_nothing_goes_first_and_each_is_told_the_true_cause(guest):
    done = guest.run(
        "cd /opt/source && TEST_SLOWDOWN=5 systemd-run --scope --property Delegate=yes"
        " /opt/spooler/bin/pytest tests/daemon/resources/test_out_of_memory.py"
        " --timeout 600 --tb short --junit-xml ~/memory.xml",
        timeout=1500,
    )
    cases = list(ElementTree.fromstring(guest.run("cat memory.xml").stdout).iter("testcase"))
    assert cases and not [case.get("name") for case in cases if case.find("skipped") is not None], done.stdout


def test_job_that_booked_nothing_goes_first_when_the_machine_itself_runs_out(guest, personal):
    """The guest has 2G, so the job that booked is the larger one."""
    guest.run("loginctl enable-linger", "alice")
    alice = personal("alice")
    take = 'import time; x = b"x" * (1100 << 20); open("started", "w"); time.sleep(600)'
    booked = alice.submit(f"--mem 1200M -- python3 -c '{take}'")
    guest.until("test -e ~alice/started")
    status = alice.final(alice.submit("-- tail /dev/zero"))
    assert status["reason"].startswith("killed when the machine ran out of memory"), status
    assert json.loads(alice.ctl(f"status --json {booked}"))[0]["state"] == "running"


def test_lingering_user_gets_a_memory_limit_from_the_kernel(guest, personal):
    guest.run("loginctl enable-linger", "alice")
    alice = personal("alice")
    status = alice.final(alice.submit(HOG))
    assert (status["state"], status["reason_code"], status["signal"]) == ("out_of_memory", "mem", 9)
    assert status["reason"] == "ran out of memory: peak 50M, requested 50M"
    doctor = alice.doctor()
    assert doctor["means"].startswith("cgroup v2, beneath /sys/fs/cgroup/user.slice/")
    assert doctor["mem"] == "enforced by cgroup v2"
    assert alice.final(alice.submit("--mem 50M -- true"))["state"] == "completed"


def test_lingering_users_job_outlives_a_logout_and_a_restart_and_leaves_no_cgroup(guest, personal):
    guest.run("loginctl enable-linger", "alice")
    alice = personal("alice")
    job = alice.submit(
        "--mem 50M -- sh -c 'cat /proc/self/cgroup >started; until [ -e gate ]; do sleep 1; done; exit 7'"
    )
    group = "/sys/fs/cgroup" + guest.until("grep . ~alice/started").stdout.strip().removeprefix("0::")
    alice.ctl("stop")
    guest.until("loginctl show-user alice -P State | grep -x lingering")
    alice.ctl("start")
    assert json.loads(alice.ctl(f"status --json {job}"))[0]["state"] == "running"
    assert alice.doctor()["means"] == f"cgroup v2, beneath {group.rpartition('/')[0]}"
    assert guest.run(f"cat {group}/memory.max").stdout == f"{50 << 20}\n"
    guest.run("touch gate", "alice")
    status = alice.final(job)
    assert (status["state"], status["exit_code"], status["attempt"]) == ("failed", 7, 1)
    assert alice.final(alice.submit(HOG))["state"] == "out_of_memory"
    alice.ctl("stop")
    guest.until("! find /sys/fs/cgroup/user.slice -name 'spooler-*' | grep .")


def test_user_who_does_not_linger_gets_the_watch_and_a_remedy_that_works(guest, personal):
    bob = personal("bob")
    assert bob.final(bob.submit(HOG))["state"] == "out_of_memory"
    doctor = bob.doctor()
    assert doctor["means"].startswith("polling, since ")
    assert doctor["mem"].startswith("polled by the daemon")
    assert doctor["for more"] == 'run "loginctl enable-linger", then restart the daemon'
    guest.run("loginctl enable-linger", "bob")
    bob.ctl("stop")
    bob.ctl("start")
    assert bob.doctor()["mem"] == "enforced by cgroup v2"
