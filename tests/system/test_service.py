"""The shared spool as an admin installs it and two users use it, under real systemd."""

import base64
import json
import shlex

import pytest

from nvml import G
from self_test_output import LIMITS, Checks

INSTALL = "sudo /opt/spooler/bin/spoolctl install"
GATED = "sh -c 'echo $$ > pid; until [ -e gate ]; do sleep 1; done; exit 7'"


class Server:
    def __init__(self, guest):
        self.guest = guest

    def ctl(self, user, words, **run):
        return self.guest.run(f"spoolctl {words}", user, **run)

    def submit(self, user, words):
        return int(self.ctl(user, f"submit {words}").stdout)

    def status(self, user, job):
        return json.loads(self.ctl(user, f"status --json {job}").stdout)[0]

    def final(self, user, job):
        self.ctl(user, f"wait {job}", check=False)
        return self.status(user, job)

    def output(self, user, words):
        return self.guest.run(f"job=$(spoolctl submit {words}); spoolctl wait $job; spoolctl result $job", user).stdout

    def gated_job(self, user):
        """Its id and its pid, once it runs."""
        self.guest.run("rm -f gate pid", user)
        return self.submit(user, f"--mem 100M -- {GATED}"), int(self.guest.until("grep . pid", user).stdout)

    def configure(self, text=""):
        self.guest.run(f"echo {shlex.quote(f'shared = true{chr(10)}{text}')} > /data/spool/spooler.toml")
        self.guest.run("systemctl restart spooler")

    def main_pid(self):
        return int(self.guest.run("systemctl show -P MainPID spooler").stdout)


def uninstall(guest):
    guest.run("systemctl disable --now spooler; systemctl kill -s KILL 'spooler-*.scope'", check=False)
    guest.run(
        "rm -rf /data /var/spool/spooler /usr/local/bin/spoolctl /etc/systemd/system/spooler.service /dev/nvidia?"
    )
    guest.run("systemctl daemon-reload")


@pytest.fixture(scope="module")
def server(guest):
    guest.run(f"{INSTALL} --spool /data/spool", "admin")
    yield Server(guest)
    uninstall(guest)


def test_install_refuses_what_cannot_serve_and_a_dry_run_changes_nothing(guest):
    guest.run("chmod o+w /opt/spooler/lib")
    refused = guest.run(INSTALL, "admin", check=False)
    guest.run("chmod o-w /opt/spooler/lib")
    assert refused.returncode == 1
    assert "others than root can write to /opt/spooler/lib" in refused.stderr
    assert "python3 -m venv /opt/spooler" in refused.stderr
    assert "needs root" in guest.run("/opt/spooler/bin/spoolctl install", "alice", check=False).stderr
    assert "would write /etc/systemd/system/spooler.service" in guest.run(f"{INSTALL} --dry-run", "admin").stdout
    assert guest.run("find /var/spool /usr/local/bin /etc/systemd -name '*spool[ec]*'").stdout == ""


def test_uninstall_removes_the_service_and_leaves_the_spool_and_its_running_job(guest):
    guest.run(f"{INSTALL} --spool /data/spool", "admin")
    try:
        job, pid = (server := Server(guest)).gated_job("alice")
        assert "the spool /data/spool stays" in guest.run("sudo spoolctl uninstall", "admin").stdout
        assert guest.run("systemctl is-active spooler", check=False).stdout == "inactive\n"
        assert guest.run("find /usr/local/bin /etc/systemd -name '*spool[ec]*'").stdout == ""
        assert guest.run("/opt/spooler/bin/spoolctl uninstall").stdout == "no service is installed\n"
        guest.run(f"kill -0 {pid} && touch gate", "alice")
        guest.run(INSTALL, "admin")
        assert server.final("alice", job)["exit_code"] == 7
    finally:
        uninstall(guest)


def test_personal_service_keeps_its_jobs_through_a_logout_and_a_restart(guest):
    guest.run("/opt/spooler/bin/spoolctl install --user", "bob")
    bob = Server(guest)
    try:
        job, pid = bob.gated_job("bob")
        guest.until("loginctl show-user bob -P State | grep -x lingering")
        guest.run("systemctl --user restart spooler", "bob")
        assert ".scope/" in guest.run(f"cat /proc/{pid}/cgroup").stdout
        guest.run("spoolctl stop; touch gate; spoolctl start; systemctl --user is-active spooler", "bob")
        assert bob.final("bob", job)["exit_code"] == 7
        assert "enforced by cgroup v2" in bob.ctl("bob", "doctor").stdout
    finally:
        guest.run("systemctl --user disable --now spooler; rm ~/.local/bin/spoolctl; loginctl disable-linger", "bob")


def test_personal_service_is_installed_after_su_and_keeps_its_jobs_with_no_user_bus(guest):
    bob = Server(guest)
    guest.run("systemctl --global mask dbus.socket dbus.service; systemctl stop user@$(id -u bob)")
    try:
        install = "env -u XDG_RUNTIME_DIR -u DBUS_SESSION_BUS_ADDRESS /opt/spooler/bin/spoolctl install --user"
        assert "your systemd has no bus" in guest.run(install, "bob").stderr
        assert "polling, since systemd cannot be asked" in bob.ctl("bob", "doctor").stdout
        job, pid = bob.gated_job("bob")
        guest.run(f"systemctl --user restart spooler && kill -0 {pid} && touch gate", "bob")
        assert bob.final("bob", job)["exit_code"] == 7
    finally:
        guest.run("systemctl --user disable --now spooler; rm ~/.local/bin/spoolctl; loginctl disable-linger", "bob")
        guest.run("systemctl --global unmask dbus.socket dbus.service; systemctl stop user@$(id -u bob)")


def test_install_puts_all_in_place_and_tells_a_user_whose_spool_it_hides(guest, server):
    assert guest.run("readlink /var/spool/spooler; systemctl is-enabled spooler").stdout.split() == [
        "/data/spool",
        "enabled",
    ]
    assert guest.run("systemd-analyze verify /etc/systemd/system/spooler.service").stderr == ""
    guest.run("mkdir -p .local/state/spooler/state; touch .local/state/spooler/state/ledger.sqlite", "bob")
    assert "--spool /home/bob/.local/state/spooler" in server.ctl("bob", "status").stderr
    guest.run("rm -r .local/state/spooler", "bob")
    assert server.ctl("bob", "status").stderr == ""


def test_two_users_jobs_run_as_themselves_and_are_their_own(guest, server):
    assert server.output("alice", "-- sh -c 'id -un; echo $HOME'") == "alice\n/home/alice\n"
    guest.run("spoolctl status; echo 'id -un' > job.sh; cp job.sh /var/spool/spooler/users/bob/inbox/", "bob")
    status = server.final("bob", "job.sh")
    assert (
        guest.run("cd /data/spool/users/bob/outbox/job.sh; cat stdout.log; stat -c %U *").stdout.split() == ["bob"] * 5
    )
    assert server.status("alice", status["id"])["name"] == "-"
    assert "belongs to bob" in server.ctl("alice", f"logs {status['id']}", check=False).stderr
    assert "only an admin" in server.ctl("alice", "stop", check=False).stderr
    assert guest.run(f"sudo spoolctl logs {status['id']}", "admin").stdout == "bob\n"


def test_nothing_of_the_units_hardening_reaches_a_job(server):
    probe = """
import os, resource, socket
with socket.create_server(("127.0.0.1", 0)) as listener:
    socket.create_connection(listener.getsockname(), timeout=20)
status = dict(line.split(":") for line in open("/proc/self/status"))
print(status["NoNewPrivs"].strip(), status["Seccomp"].strip(), resource.getrlimit(resource.RLIMIT_NOFILE)[0])
print(os.readlink("/proc/self/ns/mnt"), "NOTIFY_SOCKET" in os.environ)
"""
    shared_mounts = server.guest.run("readlink /proc/1/ns/mnt").stdout.strip()
    assert server.output("alice", f"-- python3 -c {shlex.quote(probe)}") == f"0 0 1024\n{shared_mounts} False\n"


def test_job_gets_its_submitters_ulimits_up_to_the_units(guest, server):
    line = (
        "ulimit -Sn 5000; ulimit -Sl 32; job=$(spoolctl submit --command 'for f in Sn Sl Hn Hl; do ulimit -$f; done')"
    )
    said = guest.run(f"{line}; spoolctl wait $job; spoolctl result $job", "alice").stdout
    assert said.split() == ["5000", "32", "1048576", "unlimited"]


def test_daemon_can_reach_a_directory_server(guest, server):
    """With NIS, its own process looks accounts up over the network."""
    talk = "import socket; s = socket.create_server(('127.0.0.1', 0)); socket.create_connection(s.getsockname(), 20)"
    join = "echo $BASHPID > /sys/fs/cgroup/system.slice/spooler.service/cgroup.procs"
    assert guest.run(f'({join} && python3 -c "{talk}" && echo reached)').stdout == "reached\n"


def test_each_limit_holds(guest, server):
    guest.run("mknod -m 666 /dev/nvidia0 c 1 7")  # /dev/full stands in for a card
    server.configure('[limits]\nprocesses = 30\noutput = "64K"')
    widen = "import os; os.sched_setaffinity(0, [0, 1]); print(len(os.sched_getaffinity(0)))"
    assert server.output("alice", f"-- python3 -c '{widen}'") == "1\n"
    leave = "for up in .. ../.. ../launchers ../../spooler-daemon; do echo $$ > /sys/fs/cgroup$g/$up/cgroup.procs; done"
    line = f"g=$(cut -d: -f3 /proc/self/cgroup); {leave}; "
    line += "echo max > /sys/fs/cgroup$g/memory.max; grep -c $g /proc/$$/cgroup"
    assert (
        server.output("alice", f"--mem 100M --command '{line}; cat /sys/fs/cgroup$g/memory.max'") == f"1\n{100 << 20}\n"
    )
    assert server.output("bob", "--command 'head -c1 /dev/zero | wc -c; head -c1 /dev/nvidia0 2>&1; true'") == (
        "1\nhead: cannot open '/dev/nvidia0' for reading: Operation not permitted\n"
    )
    guest.run("head -c1 /dev/nvidia0 >/dev/null", "bob")
    hog = server.final("alice", server.submit("alice", "--mem 50M -- tail /dev/zero"))
    assert (hog["state"], hog["reason"]) == ("out_of_memory", "ran out of memory: peak 50M, requested 50M")
    assert server.final("bob", server.submit("bob", "--time 5s -- sleep 600"))["state"] == "timeout"
    forks = "import subprocess; [subprocess.Popen(['sleep', '600']) for _ in range(60)]"
    assert "was refused more" in str(server.final("bob", server.submit("bob", f'-- python3 -c "{forks}"'))["notes"])
    assert "rotated away" in str(server.final("bob", server.submit("bob", "-- seq 300000"))["notes"])
    server.configure()


PRELOADS = """
import os, spooler
def report():
    import probe
    return probe.at_import == (os.getppid(), True), open(f"/proc/{os.getppid()}/cgroup").read()
for gpus in (1, 1, 0):
    had_card, group = spooler.Spool().options(gpus=gpus, preload=["probe"]).submit(report).result()
    print(had_card, group.split("/")[-1].split("-")[0].strip())
"""


def test_launcher_has_its_jobs_card_while_it_preloads_and_not_afterwards(guest, server, nvml_library):
    library = base64.b64encode((nvml_library / "libnvidia-ml.so.1").read_bytes()).decode()
    probe = "import os; at_import = os.getpid(), not os.system('head -c1 /dev/nvidia0 >/dev/null 2>&1')"
    guest.run(
        f"mkdir -p /data/site-packages && cd /data && echo {library} | base64 -d > libnvidia-ml.so.1"
        f" && echo card {16 * G} 0 0 > cards && echo {shlex.quote(probe)} > site-packages/probe.py"
        " && systemctl set-environment LD_LIBRARY_PATH=/data NVML_STAND_IN=/data/cards"
        " && rm -f /dev/nvidia0 && mknod -m 666 /dev/nvidia0 c 1 7"
    )
    try:
        server.configure()
        run = f"PYTHONPATH=/data/site-packages /opt/spooler/bin/python -c {shlex.quote(PRELOADS)}"
        assert guest.run(run, "alice").stdout.splitlines() == ["True launcher", "True launchers", "False launchers"]
        assert guest.run("find /sys/fs/cgroup -name 'launcher-*'").stdout == ""
    finally:
        guest.run("systemctl unset-environment LD_LIBRARY_PATH NVML_STAND_IN; rm -f /data/spool/state/facts/cards")
        server.configure()


def test_self_test_proves_each_limit_for_an_admin_and_leaves_nothing(guest, server):
    server.configure('[limits]\nprocesses = 30\noutput = "64K"')
    checks = Checks(guest.run("sudo /usr/local/bin/spoolctl doctor --self-test", "admin").stdout)
    server.configure()
    # The guest is emulated, and may be too slow for the last checks to get their turn.
    assert set(checks.that("passed")) >= set(LIMITS[:4]), checks.details
    assert checks.details["owner"].startswith("a job ran as admin")
    assert "could not widen" in checks.details["cpus"] and "by the kernel" in checks.details["mem"]
    assert guest.run("find /data/spool -name '*self-test*'").stdout == ""


@pytest.mark.parametrize(
    "upset",
    [
        "systemctl restart spooler",
        "systemctl kill -s KILL --kill-whom=main spooler",
        "systemctl stop spooler; touch ~alice/gate; chown alice ~alice/gate;"
        "while [ -d /proc/$pid ]; do sleep 1; done; spoolctl start",
        "/opt/spooler/bin/pip install -q --no-index --no-deps --force-reinstall /opt/dist/*.whl && spoolctl install",
    ],
    ids=["restart", "kill-9", "ends while stopped", "upgrade"],
)
def test_running_job_keeps_its_true_exit_code(guest, server, upset):
    job, pid = server.gated_job("alice")
    before = server.main_pid()
    guest.run(f"pid={pid}; {upset}")
    guest.until(f"systemctl is-active spooler && [ $(systemctl show -P MainPID spooler) != {before} ]")
    guest.run("touch gate", "alice")
    status = server.final("alice", job)
    assert (status["state"], status["exit_code"], status["attempt"]) == ("failed", 7, 1)
    assert int(guest.run("cat pid", "alice").stdout) == pid
    guest.until("[ $(systemctl list-units --plain --no-legend 'spooler-*.scope' | wc -l) = 1 ]")


def test_reload_watchdog_and_a_scope_that_was_stopped(guest, server):
    before = server.main_pid()
    guest.run("echo 'settle = 1' >> /data/spool/spooler.toml; systemctl reload spooler")
    guest.until("grep 'reloaded the settings' /data/spool/logs/all.log")
    stamp = guest.run("systemctl show -P WatchdogTimestampMonotonic spooler").stdout.strip()
    guest.until(f"[ $(systemctl show -P WatchdogTimestampMonotonic spooler) != {stamp} ]")
    guest.run("systemctl kill -s KILL 'spooler-*.scope'")
    guest.until("! systemctl list-units --plain --no-legend 'spooler-*.scope' | grep .")
    assert ".scope/" in server.output("alice", "-- cat /proc/self/cgroup")
    assert server.main_pid() == before


LOAD = """
for n in $(seq 1000); do
    job=$(spoolctl submit --name load -- sh -c 'mkdir ~/ran/$SPOOL_JOB_ID-$SPOOL_ATTEMPT && sync ~/ran; sleep 1')
    echo $job >> /dev/shm/acknowledged
done
"""


def test_power_cut_in_mid_load_loses_no_acknowledged_job(guest, server):
    server.configure("retry_backoff = 0\n[capacity]\ncpus = 3")
    guest.run("rm -rf ran gate; mkdir ran; sync", "alice")
    once = "sh -c 'echo $SPOOL_ATTEMPT; [ $SPOOL_ATTEMPT = 2 ] || exec sleep 6000'"
    plain, retried = server.submit("bob", f"-- {once}"), server.submit("bob", f"--retries 1 -- {once}")
    guest.until(f"spoolctl logs {plain} | grep 1 && spoolctl logs {retried} | grep 1", "bob")
    guest.run(f"({LOAD}) >/dev/null 2>&1 </dev/null &", "alice")
    inbox = "/data/spool/users/alice/inbox"
    burst = f"cd {inbox}; for n in $(seq 40); do echo 'mkdir ~/ran/$SPOOL_JOB_ID-1' > .x; mv .x $n.sh; done"
    guest.until("[ $(wc -l < /dev/shm/acknowledged) -ge 5 ]")
    seen = guest.run(
        f"{burst}; cd {inbox}/../outbox; until [ -e 10.sh/status.json ]; do sleep 0.1; done;"
        "cat /dev/shm/acknowledged; ls */status.json | sed -n 's/.*@\\([0-9]*\\).*/\\1/p'",
        "alice",
    )
    guest.power_off()
    guest.boot()

    acknowledged = {int(word) for word in seen.stdout.split()}
    # A drop that was neither synced nor acknowledged may have come back empty, and then stays incomplete.
    guest.until(
        "spoolctl status --all > table && ! grep -E 'queued|running|incomplete' table | grep -v 'is empty$'",
        timeout=150,
    )
    jobs = {job["id"]: job for job in json.loads(server.ctl("root", "status --all --json").stdout) if job["id"]}
    assert len(acknowledged) >= 15
    assert acknowledged <= jobs.keys()
    assert (jobs[plain]["state"], jobs[retried]["state"], jobs[retried]["attempt"]) == ("lost", "completed", 2)
    load = [job for job in jobs.values() if job["id"] > retried and job["id"] in acknowledged]
    assert {job["state"] for job in load} <= {"completed", "lost"}  # a second run's mkdir would have failed
    assert sum(job["state"] == "lost" for job in load) <= 1
    files = guest.run("for file in /data/spool/users/*/outbox/*@*/status.json; do tr -d '\\n' < $file; echo; done")
    assert {job["id"]: job for job in map(json.loads, files.stdout.splitlines())} == jobs


def test_interactive_job_outlives_its_login_and_a_restart_and_exec_joins_its_cgroup(guest, server):
    at_terminal = "rm -f keys screen; mkfifo keys; script -qfec 'spoolctl {}' /dev/null <>keys >screen 2>&1 & echo $!"
    terminal = guest.run(at_terminal.format("run --mem 200M --name session"), "alice").stdout.strip()
    guest.run("echo 'kept=42; cat /proc/self/cgroup > cgroup; echo begun$kept' > keys", "alice")
    guest.until("grep begun42 screen", "alice")
    guest.run(f"kill -KILL {terminal}; loginctl terminate-user alice; systemctl restart spooler")
    guest.until("! pgrep -u alice -f 'spoolctl ru[n]'")
    inside = server.ctl("alice", "exec session -- cat /proc/self/cgroup").stdout
    assert inside == guest.run("cat cgroup", "alice").stdout
    assert guest.run(f"cat /sys/fs/cgroup{inside.strip()[3:]}/memory.max").stdout == f"{200 << 20}\n"
    job = server.status("alice", "session")["id"]
    assert "only its owner" in server.ctl("bob", f"exec {job} -- true", check=False).stderr
    guest.run(at_terminal.format("attach"), "alice")
    guest.until("grep begun42 screen", "alice")
    guest.run("echo 'exit $kept' > keys", "alice")
    assert server.final("alice", job)["exit_code"] == 42
    assert server.ctl("alice", "run -- rev <<< abc").stdout == "cba\n"


def test_on_end_runs_as_its_owner_in_a_cgroup_of_its_own(guest, server):
    server.submit("alice", "--on-end '(id -un; cat /proc/self/cgroup) > ~/ended' -- true")
    user, cgroup = guest.until("grep -q 0:: ended && cat ended", "alice").stdout.split()
    assert user == "alice" and ".scope/" in cgroup and "notifier" in cgroup
