"""Each limit, under this machine's cgroups and under the fallback."""

import os
import signal
import sys

import psutil
import pytest

from harness import bundle, is_alive, lack_of_cgroups, needs_cgroups, until
from spooler.daemon.store.attempt_record import AttemptRecord
from spooler.executor import protocol
from spooler.executor.system import kernel_files
from spooler.host import cgroups

CORES = sorted(os.sched_getaffinity(0))
two_cores = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")

SHOW_CORES = "import os, time; print(*sorted(os.sched_getaffinity(0))); time.sleep(600)"
FORKS = """
import os, time
{before}
for _ in range(3):
    if not os.fork():
        {child}
        time.sleep({seconds})
        os._exit(0)
for _ in range(3):
    os.wait()
"""


def until_the_watch_has_looked(spool):
    """The poller looks at all jobs together, so it has seen the others once it has caught this one."""
    hog = "#SPOOL --cpus 0 --mem 20M\nimport time; x = b'x' * (60 << 20); time.sleep(600)"
    assert spool.run("witness.py", hog)["state"] == "out_of_memory"


@two_cores
def test_jobs_are_pinned_to_cores_of_their_own(limited):
    spool = limited.start()
    cores = [spool.pids(spool.drop(name, SHOW_CORES)) for name in ("a.py", "b.py")]
    assert cores == [spool.status(job)["allocation"]["cpus"] for job in (1, 2)]
    assert [spool.stdout(job) for job in (1, 2)] == [f"{core}\n" for (core,) in cores]
    assert cores[0] != cores[1]


@two_cores
def test_function_gets_its_cores_and_thread_counts(limited):
    def report():
        return len(os.sched_getaffinity(0)), os.environ["OPENBLAS_NUM_THREADS"], os.environ["CUDA_VISIBLE_DEVICES"]

    spool = limited.start()
    assert [spool.result(spool.call(report, options=f"cpus = {n}")) for n in (1, 2)] == [(1, "1", ""), (2, "2", "")]


@two_cores
def test_thread_counts_yield_to_the_users_but_not_to_an_outer_jobs(spool):
    show = "echo $OMP_NUM_THREADS,$MKL_NUM_THREADS,$OPENBLAS_NUM_THREADS"
    assert spool.stdout(spool.run("a.sh", f"#SPOOL --env OMP_NUM_THREADS=7\n{show}")) == "7,,\n"
    assert spool.stdout(spool.run("b.sh", f"#SPOOL --env MKL_NUM_THREADS=7\n{show}")) == "1,7,1\n"
    spool.run("c.sh", f"spoolctl submit --cpus 2 --command '{show}'")
    assert spool.stdout(spool.final(4)) == "2,2,2\n"


@two_cores
@needs_cgroups
def test_job_cannot_leave_its_cpuset(spool):
    if "cgroup" not in spool.doctor()["cpus"]:
        pytest.skip("needs the cpuset controller")
    status = spool.run("a.py", f"import os; os.sched_setaffinity(0, {CORES}); print(len(os.sched_getaffinity(0)))")
    assert spool.stdout(status) == "1\n"


def test_detected_cpus_follow_the_daemons_affinity(idle):
    spool = idle.configure(cpus=None).start(preexec_fn=lambda: os.sched_setaffinity(0, CORES[-1:]))
    assert spool.doctor()["capacity"].startswith("1 CPU,")
    assert spool.run("a.sh", "true")["allocation"]["cpus"] == CORES[-1:]


@needs_cgroups
def test_detected_capacity_follows_the_daemons_cgroup(spool):
    """The second daemon is only a doctor, run as a job so that it is in a cgroup of ours."""
    status = spool.run("a.sh", f"#SPOOL --mem 400M --cpus 0\nspoolctl --spool {spool.scratch}/other doctor")
    assert "380M of memory" in spool.stdout(status)


@two_cores
@pytest.mark.skipif(not os.access(cgroups.own_folders().get("cpu", "/no"), os.W_OK), reason="needs v1's cpu controller")
def test_detected_cpus_follow_the_daemons_quota(idle):
    folder = cgroups.own_folders()["cpu"] / f"spooler-test-{os.getpid()}"
    folder.mkdir()
    try:
        kernel_files.write(str(folder), "cpu.cfs_quota_us", kernel_files.read(str(folder), "cpu.cfs_period_us"))
        idle.configure(cpus=None)
        done = idle.ctl("doctor", preexec_fn=lambda: kernel_files.write(str(folder), "tasks", 0))
    finally:
        folder.rmdir()
    assert "1 CPU," in done.stdout


def test_job_over_its_memory_ends_alone_with_its_peak_beside_its_request(limited, gate):
    spool = limited.start()
    spool.drop("neighbour.sh", f"#SPOOL --mem 50M\n{gate.wait}")
    status = spool.run(
        "hog.py", "#SPOOL --mem 100M" + FORKS.format(before="", child="x = b'x' * (50 << 20)", seconds=600)
    )
    assert (status["state"], status["reason_code"]) == ("out_of_memory", "mem")
    assert status["reason"].startswith("ran out of memory: peak ")
    assert status["reason"].endswith("M, requested 100M")
    assert 95 << 20 <= status["usage"]["peak_mem"] <= 200 << 20
    gate.open()
    assert spool.final(1)["state"] == "completed"


def test_function_over_its_memory_spoils_no_later_call(limited):
    spool = limited.start()
    hog = bundle(lambda: [b"x" * (200 << 20), signal.pause()])
    assert spool.run("hog", hog | {"job.toml": 'mem = "60M"'})["state"] == "out_of_memory"
    assert spool.result(spool.call(abs, -1, options='mem = "60M"')) == 1


def test_shared_pages_count_once_and_files_not_at_all(limited):
    spool = limited.start()
    before = "import mmap; x = b'x' * (60 << 20)\nwith open('data', 'w+b') as f:\n"
    before += "    f.truncate(150 << 20); m = mmap.mmap(f.fileno(), 0); m.find(b'y')"
    spool.pids(spool.drop("a.py", "#SPOOL --mem 130M" + FORKS.format(before=before, child="print(1)", seconds=600)), 3)
    until_the_watch_has_looked(spool)
    spool.kill(1)
    assert spool.final(1)["state"] == "cancelled"
    assert not spool.uses_cgroups or 60 << 20 < spool.final(1)["usage"]["peak_mem"] < 100 << 20


def test_usage_covers_the_whole_tree_and_status_sets_it_beside_the_request(limited):
    spool = limited.start()
    child = "x = b'x' * (40 << 20); all(time.process_time() < 0.2 for _ in iter(int, 1)); os.write(1, b'1\\n')"
    spool.pids(spool.drop("a.py", "#SPOOL --mem 1G --time 1h" + FORKS.format(before="", child=child, seconds=600)), 3)
    until_the_watch_has_looked(spool)
    spool.kill(1)
    usage = spool.final(1)["usage"]
    assert 0.6 <= usage["cpu_seconds"] < 10
    assert 120 << 20 <= usage["peak_mem"] < 170 << 20
    shown = dict(line.split(None, 1) for line in spool.ctl("status", 1).stdout.splitlines())
    assert shown["mem"].startswith("requested 1G, peak 1")
    assert shown["time"].startswith("requested 1h, ran ")
    assert "of CPU time" in shown["cpus"]


def test_peak_of_a_brief_computation_is_not_hidden_by_the_file_that_it_saves(limited):
    script = f"{sys.executable} -c 'x = b\"x\" * (100 << 20)'; head -c 150M /dev/zero > saved"
    assert 100 << 20 <= limited.start().run("a.sh", script)["usage"]["peak_mem"] < 140 << 20


@needs_cgroups
def test_memory_limit_holds_while_the_daemon_is_down(spool, gate):
    (pid,) = spool.pids(spool.drop("a.sh", f"#SPOOL --mem 50M\necho $$; {gate.wait}; tail /dev/zero; sleep 600"))
    spool.crash()
    gate.open()
    until(lambda: not is_alive(pid) and not spool.cgroups())
    assert spool.start().final(1)["state"] == "out_of_memory"


def test_memory_limit_holds_for_an_adopted_job_and_for_one_whose_launcher_died(limited, gate):
    spool = limited.start()
    grow = f"{sys.executable} -c 'import time; x = b\"x\" * (99 << 20); time.sleep(600)'"
    hog = f"#SPOOL --mem 50M\necho $PPID; {gate.wait}; {grow}"
    launchers = [spool.pids(spool.drop(name, hog))[0] for name in ("a.sh", "b.sh")]
    spool.crash()
    os.kill(launchers[1], signal.SIGKILL)
    spool.start().when(2, reason_code="launcher_died")
    gate.open()
    assert [spool.final(job)["state"] for job in (1, 2)] == ["out_of_memory"] * 2


def test_limit_on_processes(limited):
    spool = limited.configure(limits="processes = 20").start()
    status = spool.run(
        "a.py", "#SPOOL --grace 0\nimport subprocess\n[subprocess.Popen(['sleep', '600']) for _ in range(40)][0].wait()"
    )
    assert status["state"] == "failed"
    if spool.uses_cgroups:
        assert "it reached the limit on processes and threads, and was refused more" in status["notes"]
    else:
        assert status["reason_code"] == "processes"


@needs_cgroups
def test_job_that_shed_every_mark_is_found_after_its_launcher_died(spool, gate):
    launcher, stray = spool.pids(spool.drop("a.sh", f"echo $PPID; (setsid env -i sleep 600 & echo $!); {gate.wait}"), 2)
    os.kill(launcher, signal.SIGKILL)
    gate.open()
    assert spool.final(1)["usage"]["peak_mem"] > 0
    assert not is_alive(stray)


@needs_cgroups
def test_job_is_in_a_cgroup_beneath_the_daemons_own_which_is_removed(spool, gate):
    (pid,) = spool.pids(spool.drop("a.sh", f"echo $$; {gate.wait}"))
    parent = spool.doctor()["means"].partition("beneath ")[2]
    (group,) = (group for group in spool.cgroups() if str(group.parent) == parent)
    assert str(pid) in (group / "cgroup.procs").read_text().split()
    assert any(str(spool.pid()) in path.read_text().split() for path in group.parent.glob("**/cgroup.procs"))
    gate.open()
    spool.final(1)
    assert not spool.cgroups()


@pytest.mark.parametrize(
    ("on_term", "grace", "ending"), [("exit 0", 600, "exit code 0"), (":", 0.2, "killed by SIGKILL")]
)
def test_job_past_its_time_is_a_timeout_however_it_ends(limited, on_term, grace, ending):
    script = f"#SPOOL --time 1s --grace {grace}\ntrap 'echo term; {on_term}' TERM; while :; do sleep 600 & wait; done"
    status = limited.start().run("a.sh", script)
    assert (status["state"], limited.stdout(status)) == ("timeout", "term\n")
    assert status["reason"].startswith(f"ran past its time limit of 1s; {ending}")


@pytest.mark.parametrize("dead", ["daemon", "launcher"])
def test_time_limit_holds_without_the_daemon_or_without_the_launcher(spool, dead):
    (pid,) = spool.pids(spool.drop("a.sh", "#SPOOL --time 2s\necho $$; sleep 600"))
    spool.crash() if dead == "daemon" else psutil.Process(pid).parent().kill()
    until(lambda: not is_alive(pid))
    assert (spool if spool.pid() else spool.start()).final(1)["state"] == "timeout"


def test_doctor_says_what_holds_and_how_to_get_more(limited):
    down = limited.ctl("doctor")
    assert "is not running" in down.stderr
    assert not limited.layout.state.exists()
    for done in (down, limited.start().ctl("doctor")):
        shown = {line[:10].strip(): line[11:] for line in done.stdout.splitlines()}
        assert shown["mem"].startswith("enforced by cgroup v" if limited.uses_cgroups else "polled by the daemon")
        assert limited.uses_cgroups or ("best effort" in shown["leftovers"] and "spooler.toml" in shown["for more"])


def test_user_without_cgroup_rights_gets_polling_and_a_way_to_more(spool):
    if not lack_of_cgroups():
        pytest.skip("needs a user who may not make cgroups")
    assert spool.doctor()["means"].startswith("polling, since ")
    assert spool.doctor()["for more"]


def test_launcher_takes_the_time_limit_from_the_record(spool):
    job = spool.submit("--time", "1h", "--", "sh", "-c", "echo 1; sleep 600")
    spool.pids(job)
    record = AttemptRecord(spool.layout.record(job, 1), has_trusted_copy=False)
    assert record.read().time_limit == protocol.TimeLimit(3600)
    record.append(time_limit=protocol.TimeLimit(0.01))
    os.kill(record.read().launcher.pid, protocol.ORDER_SIGNAL)
    assert spool.final(job)["state"] == "timeout"
