import json
import os
import shutil
import subprocess

import pytest

from harness import REPOSITORY, SPOOLCTL, bundle, is_alive, needs_root, until, write


def background(spool, *words):
    pipe = subprocess.PIPE
    return subprocess.Popen([SPOOLCTL, *words], env=spool.env, stdout=pipe, stderr=pipe, text=True)


def test_start_and_stop_can_be_repeated_and_leave_jobs_running(idle, gate):
    assert "is running" in idle.ctl("start").stdout
    assert "already running" in idle.ctl("start").stdout
    (pid,) = idle.pids(idle.drop("long.sh", f"echo $$; {gate.wait}"))
    assert "has stopped" in idle.ctl("stop").stdout
    assert "was not running" in idle.ctl("stop").stdout
    assert is_alive(pid)
    assert "spoolctl start" in idle.ctl("kill", 1, code=1).stderr
    idle.ctl("start")
    gate.open()
    idle.ctl("wait", 1)


def test_status_is_the_same_from_the_daemon_and_from_the_files(spool):
    for number in range(22):
        spool.run(f"{number}.sh", "true")
    up = [spool.ctl("status", "--json", *flags) for flags in ([], ["--all"])]
    assert [[job["id"] for job in json.loads(done.stdout)] for done in up] == [[*range(3, 23)], [*range(1, 23)]]
    spool.end()
    down = [spool.ctl("status", "--json", *flags) for flags in ([], ["--all"])]
    assert [done.stdout for done in down] == [done.stdout for done in up]
    assert (up[0].stderr, "is not running" in down[0].stderr) == ("", True)


def test_status_table_shows_drops_that_are_not_whole(spool):
    spool.run("bad.sh", "exit 7")
    write(spool.inbox / "half", {"function": "x"})
    spool.when("half", reason="argument is missing")
    _, job, drop = spool.ctl("status").stdout.splitlines()
    assert job.split()[:3] + job.split()[-3:] == ["1", "bad.sh", "failed", "exit", "code", "7"]
    assert drop.split()[:3] + drop.split()[-3:] == ["-", "half", "incomplete", "argument", "is", "missing"]


@pytest.mark.parametrize("daemon", ["up", "down"])
def test_job_is_an_id_or_the_newest_of_a_name(spool, daemon):
    for name in ("2", "0042", "0042"):
        spool.run(name, "#!/bin/true")
    if daemon == "down":
        spool.end()
    assert [job["id"] for job in json.loads(spool.ctl("status", "--json", "2", "2@", "0042").stdout)] == [2, 1, 3]
    assert spool.ctl("status", "9", code=1).stderr.endswith("spoolctl: there is no job 9\n")


def test_spool_flag_may_stand_before_or_after_the_command(spool):
    elsewhere = {"SPOOL_DIR": str(spool.scratch / "elsewhere")}
    assert spool.submit("--cpus", 1, f"--spool={spool.root}", "--", "true", env=elsewhere) == 1
    spool.ctl("--spool", spool.root, "wait", 1, env=elsewhere)
    spool.ctl("wait", 1, "--spool", "spool", env=elsewhere)
    assert not (spool.scratch / "elsewhere").exists()


def test_logs_keeps_the_streams_apart_and_follows_to_the_end(spool, gate):
    spool.drop("job.sh", f"echo one; {gate.wait}; echo two; echo trouble >&2")
    follower = background(spool, "logs", "-f", "job.sh")
    assert follower.stdout.readline() == "one\n"
    gate.open()
    assert follower.communicate() == ("two\n", "trouble\n")
    done = spool.ctl("logs", 1)
    assert (done.stdout, done.stderr) == ("one\ntwo\n", "trouble\n")


def test_result(spool):
    spool.call(divmod, 7, 2)
    spool.call(divmod, 7, 0)
    spool.run("job.sh", "echo so far; exit 2")
    assert spool.ctl("result", 1).stdout == "(3, 1)\n"
    assert "job 2 (call) failed: ZeroDivisionError" in spool.ctl("result", 2, code=1).stderr
    assert spool.ctl("result", 3, code=1).stdout == "so far\n"


def test_result_that_cannot_be_loaded_here_is_one_line(spool):
    spool.run("call", bundle(lambda: __import__("theirs").Thing()) | {"theirs.py": "class Thing: pass"})
    (line,) = spool.ctl("result", 1, code=1).stderr.splitlines()
    assert "No module named 'theirs'" in line


@needs_root
def test_result_of_another_user_is_never_unpickled(spool):
    result = spool.folder(spool.call(abs, -1)) / "result"
    result.write_bytes(b"cos\nmkdir\n(V" + bytes(spool.scratch / "ran") + b"\ntR.")
    os.chown(result, 54321, 54321)
    assert "belongs to another user" in spool.ctl("result", 1, code=1).stderr
    assert not (spool.scratch / "ran").exists()


def test_wait_exits_0_only_if_all_completed(spool):
    spool.drop("good.sh", "true")
    spool.drop("bad.sh", "exit 7")
    assert spool.ctl("wait", "bad.sh", "good.sh", code=1).stderr == "spoolctl: job 2 (bad.sh) failed: exit code 7\n"
    assert spool.ctl("wait", "good.sh").stderr == ""


def test_wait_rides_out_a_restart_and_keeps_to_its_job(spool, gate):
    spool.pids(spool.drop("job.sh", f"echo $$; {gate.wait}; exit 5"))
    spool.crash()
    waiter = background(spool, "wait", "job.sh")
    assert "is not running" in waiter.stderr.readline()
    spool.start().run("job.sh", "true")
    gate.open()
    assert "job 1 (job.sh) failed: exit code 5" in waiter.communicate()[1]


def test_wait_for_a_drop_that_is_removed_does_not_take_the_earlier_job_for_it(spool):
    spool.run("job", "#!/bin/true")
    spool.end()
    (spool.inbox / "job").mkdir()
    waiter = background(spool, "wait", "job")
    assert "is not running" in waiter.stderr.readline()
    until(lambda: "nanosleep" in open(f"/proc/{waiter.pid}/wchan").read())  # noqa: SIM115
    (spool.inbox / "job").rmdir()
    assert ("was removed from the inbox" in waiter.communicate()[1], waiter.returncode) == (True, 1)


def test_kill_needs_one_clear_target_and_then_cancels(spool):
    for _ in range(3):
        spool.submit("--name", "twin", "--", "sleep", 600)
    assert "JOB" in spool.ctl("kill", code=2).stderr
    assert '3 live jobs are named "twin" (1, 2, 3)' in spool.ctl("kill", "twin", code=1).stderr
    assert "there is no job 9" in spool.ctl("kill", 1, 9, code=1).stderr
    assert '--grace "soon" is not a duration' in spool.ctl("kill", "--grace", "soon", 1, code=1).stderr
    assert [job["state"] for job in spool.jobs()] == ["running", "running", "queued"]
    assert spool.ctl("kill", 3).stdout == "job 3 (twin) was cancelled before it started\n"
    spool.ctl("kill", 1, 2)
    assert [spool.final(job)["state"] for job in (1, 2)] == ["cancelled"] * 2
    assert "had already ended" in spool.ctl("kill", 1).stderr


def test_kill_of_an_incomplete_drop_keeps_its_files(spool):
    write(spool.inbox / "half", {"function": "x"})
    assert "was cancelled before it was accepted" in spool.ctl("kill", "half").stdout
    assert (spool.outbox / "half/function").read_text() == "x"


@pytest.mark.parametrize(
    "words", [["dance"], ["status", "--jsn"], ["logs"], ["--spool"], ["--spool", "/dev/null/x", "wait", "1"]]
)
def test_misuse_is_a_message_and_no_traceback(spool, words):
    done = subprocess.run([SPOOLCTL, *words], env=spool.env, capture_output=True, text=True)
    assert done.returncode in (1, 2)
    assert all(line.startswith("spoolctl: ") for line in done.stderr.splitlines() or [""])


def test_closed_stdout_is_no_error(spool):
    subprocess.run(f"{SPOOLCTL} submit -- true >&- && {SPOOLCTL} status >&-", shell=True, env=spool.env, check=True)
    assert spool.final(1)["state"] == "completed"


def test_closed_pipe_ends_logs_quietly(spool):
    spool.run("job.sh", "seq 1000000")
    done = subprocess.run(f"{SPOOLCTL} logs 1 | head -1", shell=True, env=spool.env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1\n", "")


def test_demo_runs_and_stops_its_daemon(idle):
    shutil.copytree(REPOSITORY / "spool/examples", idle.root / "examples")
    env = idle.env | {"PATH": f"{os.path.dirname(SPOOLCTL)}:{os.environ['PATH']}"}
    shown = subprocess.check_output(["sh", idle.root / "examples/demo.sh"], env=env, text=True)
    for text in ("[('a', 3), ('drop', 2)]", "Hello from job", ") failed: exit code 7", "has stopped"):
        assert text in shown
    assert not idle.pid()


def test_failure_among_many_finished_jobs_can_be_found(spool):
    spool.run("bad.sh", "exit 1")
    for name in [spool.drop(f"{number}.sh", "true") for number in range(20)]:
        spool.final(name)
    shown = spool.ctl("status").stdout
    assert "bad.sh" not in shown and "--state failed" in shown
    assert [job["name"] for job in json.loads(spool.ctl("status", "--state", "failed,lost", "--json").stdout)] == [
        "bad.sh"
    ]
    assert "did you mean failed?" in spool.ctl("status", "--state", "faild", code=1).stderr
    assert "a task is 1.3" in spool.ctl("status", "1_3", code=1).stderr
    assert "no such folder" in spool.ctl("--spool", spool.scratch / "typo", "status").stderr


def test_logs_between_attempts_are_the_last_ones(idle):
    spool = idle.configure(top='retry_backoff = "10m"').start()
    spool.when(spool.drop("r.sh", "#SPOOL --retries 1\necho why; exit 1"), reason_code="backoff")
    done = spool.ctl("logs", "r.sh")
    assert (done.stdout, "logs of attempt 1" in done.stderr) == ("why\n", True)


def test_submit_warns_of_what_is_likely_a_slip(spool):
    assert "--mem is passed to echo" in spool.ctl("submit", "echo", "--mem", "1G").stderr
    assert "--notify is passed to echo" in spool.ctl("submit", "echo", "--notify=x").stderr
    assert not spool.ctl("submit", "--", "echo", "--mem", "1G").stderr
    assert "there is no folder nowhere" in spool.ctl("submit", "--cwd", "nowhere", "--", "true").stderr
    (spool.scratch / "folder").mkdir()
    assert "to run a bundle, copy it" in spool.ctl("submit", "folder", code=1).stderr


def test_clean_leaves_no_environment_in_the_spool(spool, executor):
    executor.options(env={"TOKEN": "hunter2"}).submit(abs, 1).result()
    spool.ctl("clean", "--yes")
    files = [path for path in spool.root.rglob("*") if path.is_file() and "ledger" not in path.name]
    assert not [path for path in files if b"hunter2" in path.read_bytes()]
