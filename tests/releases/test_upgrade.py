"""A real installation of each release is upgraded in place, under running jobs and beside its users' clients."""

import json
import os
import subprocess

import pytest
from releases.installation import RELEASES, Installation, wheel_of, wheel_of_release

import spooler
from harness import REPOSITORY, until, write
from spooler.model.target import Key

pytestmark = pytest.mark.xdist_group("upgrade")  # so that the wheels are built once

# The job imports parts of Spooler for the first time after the upgrade, when the files are the new release's.
TRAINING = """
import multiprocessing, os, sys, time
import spooler
from spooler import current

def square(number):
    return number * number

def train(gate):
    current.save_checkpoint("before")
    print("started")
    while not os.path.exists(gate):
        time.sleep(0.02)
    current.logger().warning("upgraded")
    current.log_metrics(loss=0.5)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return current.load_checkpoint(), pool.map(square, [3])

if __name__ == "__main__":
    spool = spooler.Spool()
    job = spool.options(name="training").submit(train, sys.argv[1])
    print(job.result(), flush=True)
    input()
    print(*(spool.job(name).status()["drop"] for name in ("named", "batch")))
    print(spool.submit(pow, 2, 3).result())
"""
OUTSIDE_A_JOB = """
from spooler import current
print("imported", flush=True)
input()
current.log_metrics(loss=0.5)
print((current.dir / "metrics.csv").read_text().count("0.5"))
"""
WAITER = """
import spooler
job = spooler.Spool().job(1)
print("waiting", flush=True)
job.result()
print(job.status()["attempt"])
"""
AUTO = "import spooler; print(sum(spooler.Spool().map(abs, range(9), chunksize='auto')))"
CALLS = """
import spooler
spool = spooler.Spool()
first = spool.submit(pow, 2, 5)
print(spool.submit(str, first).result(), list(spool.map(abs, [-1, -2])), spool.sweep(round, number=[1.2]).result())
print(type(spool.submit(int, "x").exception()).__name__)
held = spool.options(cpus=2, after="blocker").submit(abs, -1)
print(held.cancel(), held.status()["state"])
"""


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    return request.param, wheel_of_release(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def new_wheel(tmp_path_factory):
    return wheel_of(REPOSITORY, tmp_path_factory.mktemp("new"))


def talking(spool, installation, source, *arguments):
    script = write(spool.scratch / f"script{len(source)}.py", source)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([installation.python, script, *arguments], env=spool.env, cwd=spool.scratch, **pipes)


def test_upgrade_in_place_keeps_running_jobs_and_waiting_clients(release, new_wheel, idle, gate):
    version, old_wheel = release
    installed = Installation(idle.scratch / "venv", old_wheel)
    idle.spoolctl = installed.spoolctl
    assert idle.ctl("--version").stdout == f"spoolctl {version}\n"
    idle.configure(cpus=3).ctl("start")
    command = idle.submit("--", "sh", "-c", f"echo started; {gate.wait}; exit 7")
    with talking(idle, installed, TRAINING, gate.path) as client, talking(idle, installed, OUTSIDE_A_JOB) as local:
        assert local.stdout.readline() == "imported\n"
        until(lambda: len(idle.jobs()) == 2 and all(job["id"] and idle.stdout(job) for job in idle.jobs()))
        held = idle.submit("--after-any", command, "--", "echo", "released")
        idle.ctl("hold", held)

        installed.install(new_wheel)
        assert idle.ctl("--version").stdout == f"spoolctl {spooler.__version__}\n"
        # The old daemon now starts launchers from the new files, and answers the new spoolctl.
        assert idle.stdout(idle.final(idle.submit("--", "echo", "between"))) == "between\n"
        assert idle.result(idle.call(abs, -3)) == 3
        bare = idle.submit("--", os.path.realpath(installed.python), "-S", "-c", "import spooler.current")
        assert idle.final(bare)["state"] == "completed", idle.stderr(bare)
        assert "running" in idle.ctl("status", command).stdout
        idle.ctl("stop")
        idle.ctl("start")
        assert f"Spooler {spooler.__version__} starting" in idle.log()

        gate.open()
        assert (idle.final(command)["exit_code"], idle.status(command)["attempt"]) == (7, 1)
        assert client.stdout.readline() == "('before', [9])\n", idle.stderr("training")
        assert "upgraded" in (idle.folder("training") / "all.log").read_text()
        idle.ctl("release", held)
        assert idle.stdout(idle.final(held)) == "released\n"
        idle.ctl("stop")  # the client, which still has the old code, must now read the files and start a daemon
        idle.drop("dropped.sh", "#SPOOL --name named\ntrue")
        idle.drop("batch.sh", "#!/bin/bash\n#SBATCH -J batch --time 0 --begin now --signal B:USR1@9\nsrun true")
        assert client.communicate("\n")[0] == "dropped.sh batch.sh\n8\n"
        assert local.communicate("\n")[0] == "1\n"


def test_output_file_is_read_across_an_upgrade_by_the_clients_of_both_releases(release, new_wheel, idle):
    def run(line):
        return idle.final(idle.submit("--output", "run.log", "--command", line))["id"]

    installed = Installation(idle.scratch / "venv", release[1])
    idle.spoolctl = installed.spoolctl
    idle.configure().ctl("start")
    before = run("echo before")
    idle.ctl("stop")  # or its idle launcher, which has the old code, would run the next job too
    idle.ctl("start")
    installed.install(new_wheel)
    between = run("echo attempt $SPOOL_ATTEMPT")  # the old daemon starts the new launcher, and moves no span at a retry
    idle.ctl("retry", between)
    idle.when(between, attempt=2, state="completed")
    idle.ctl("stop")
    idle.ctl("start")
    after = run("echo after")
    results = [idle.ctl("result", job).stdout for job in (before, between, after)]
    assert results == ["before\nattempt 1\nattempt 2\nafter\n", "attempt 2\n", "after\n"]
    idle.spoolctl = Installation(idle.scratch / "old", release[1]).spoolctl
    assert idle.ctl("result", between).stdout == "attempt 2\nafter\n"


def test_client_of_a_release_talks_to_todays_daemon(release, spool, gate):
    """Between them, these make every request that the release's clients know."""
    old = Installation(spool.scratch / "venv", release[1])
    spool.spoolctl = old.spoolctl
    blocker = spool.submit("--name", "blocker", "--cpus", "0", "--", "sh", "-c", gate.wait)
    with talking(spool, old, CALLS) as client:
        assert client.communicate()[0] == "32 [1, 2] [({'number': 1.2}, 1)]\nValueError\nTrue cancelled\n"
    sweep = spool.submit("--name", "sweep", "--array", "0-1", "--", "sh", "-c", "echo task {task}; exit {task}")
    assert "1 failed" in spool.ctl("wait", sweep, code=1).stderr + spool.ctl("status", sweep).stdout
    assert spool.ctl("logs", f"{sweep}.0").stdout == "task 0\n"

    spool.ctl("pause", "--reason", "upgrade")
    assert "queued again" in spool.ctl("retry", "--failed", sweep, "--mem", "300M").stdout
    assert "is held" in spool.ctl("hold", sweep).stdout
    assert json.loads(spool.ctl("status", "--json", sweep).stdout)[0]["tasks"] == {"completed": 1, "held": 1}
    spool.ctl("release", sweep)
    listing = spool.ctl("status")
    assert "blocker" in listing.stdout and "paused: upgrade" in listing.stdout + listing.stderr
    spool.ctl("resume")
    assert spool.final(Key(sweep, 1))["request"]["mem"] == 300 << 20

    assert "RUNNING" in spool.ctl("status", "--users").stdout
    assert "capacity" in spool.ctl("doctor").stdout
    assert "cancelled" in spool.ctl("kill", blocker, "--grace", "0").stdout
    assert "deleted 1 job folder" in spool.ctl("clean", sweep, "--yes").stdout
    assert "sweep" not in spool.ctl("status", "--all").stdout
    load = "from spooler.client.connection import ask; from spooler.model.layout import find_spool; import json;"
    load += "print(json.dumps([ask(find_spool(None), what) for what in ('load', 'overview', 'enrol')]))"
    load, overview, enrolled = json.loads(subprocess.check_output([old.python, "-c", load], env=spool.env, cwd="/"))
    assert (load["cpus"], overview["more"], list(enrolled)) == ([0, 2], 0, ["user"])
    assert "has stopped" in spool.ctl("stop").stdout


def test_client_of_a_release_lists_a_sweep_with_automatic_chunks_and_refuses_its_results(release, spool):
    assert spool.python("-c", AUTO).stdout == "36\n"
    old = Installation(spool.scratch / "venv", release[1])
    spool.spoolctl = old.spoolctl
    spool.ctl("wait", "abs")
    assert "completed" in spool.ctl("status", "abs").stdout
    assert "written by a newer Spooler" in spool.ctl("result", "abs", code=1).stderr
    load = "import spooler; spooler.Spool().job('abs').result()"
    refused = subprocess.run([old.python, "-c", load], env=spool.env, cwd="/", capture_output=True, text=True)
    assert "written by a newer Spooler" in refused.stderr


def test_job_under_an_earlier_launcher_keeps_its_limit_and_an_earlier_daemon_refuses_what_is_new(
    release, new_wheel, idle, gate
):
    installed = Installation(idle.scratch / "venv", release[1])
    idle.spoolctl = installed.spoolctl
    idle.configure().ctl("start")
    idle.pids(old := idle.submit("--time", "1h", "--command", f"echo $$; {gate.wait}"))
    installed.install(new_wheel)
    idle.pids(between := idle.submit("--time", "1h", "--command", f"echo $$; {gate.wait}"))
    waiting = idle.submit("--", "echo", "ran")
    for words in (["update", old, "--time", "2h"], ["pause", "--at", "+1h"]):
        assert "after an upgrade, restart it" in idle.ctl(*words, code=1).stderr
    assert 'unknown option "begin"' in idle.ctl("submit", "--begin", "+1h", "--", "true", code=1).stderr
    refused = subprocess.run([installed.python, "-c", AUTO], env=idle.env, cwd="/", capture_output=True, text=True)
    assert "since the daemon is of an earlier release; restart it" in refused.stderr
    assert idle.ctl("resume").stdout == "resumed\n"
    idle.ctl("stop")
    idle.ctl("start")
    assert f"was started by Spooler {release[0]}" in idle.ctl("update", old, "--time", "2h", code=1).stderr
    idle.ctl("update", waiting, "--name", "renamed")
    idle.ctl("update", between, "--time", "1ms")
    assert [idle.final(job)["state"] for job in (between, waiting)] == ["timeout", "completed"]
    idle.spoolctl = Installation(idle.scratch / "old", release[1]).spoolctl
    assert idle.ctl("logs", "renamed").stdout == "ran\n"


def test_client_of_a_release_waits_through_a_preemption_and_a_requeue(release, spool, gate):
    old = Installation(spool.scratch / "venv", release[1])
    line = f"trap 'exit 0' TERM; echo $$; {gate.wait}"
    spool.pids(job := spool.submit("--preemptible", "--cpus", 2, "--requeue", 1, "--time", "1h", "--command", line))
    with talking(spool, old, WAITER) as client:
        assert client.stdout.readline() == "waiting\n"
        spool.final(spool.submit("--", "true"))
        spool.when(job, state="running", attempt=2)
        spool.ctl("pause")
        spool.ctl("update", job, "--time", "1ms")
        spool.when(job, state="queued", attempt=3)
        spool.ctl("update", job, "--time", "1h")
        spool.spoolctl = old.spoolctl
        assert json.loads(spool.ctl("status", "--json", job).stdout)[0]["state"] == "queued"
        gate.open()
        spool.ctl("resume")
        spool.ctl("wait", job)
        assert client.communicate()[0] == "3\n"
