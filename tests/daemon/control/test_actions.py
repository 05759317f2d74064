"""Dependencies, retries, holding and cleaning."""

import json
import os
import signal
import subprocess

import pytest

from harness import SPOOLCTL, bundle, until, write


def states(spool):
    return [job["state"] for job in spool.jobs()]


def retry(spool, *jobs):
    return spool.ask("retry", jobs=list(map(str, jobs)), failed=False, limits={})


def test_after_needs_success_and_after_any_does_not(spool, gate):
    spool.drop("a.sh", f"{gate.wait}; exit 1")
    spool.drop("b.sh", "#SPOOL --after a.sh\ntrue")
    spool.drop("c.sh", "#SPOOL --after-any 1\ntrue")
    assert spool.on_disk(spool.when("b.sh", reason_code="dependency"))["reason"] == "waiting for job 1 to complete"
    spool.when("c.sh", reason="waiting for job 1 to end")
    spool.crash()
    gate.open()
    assert spool.start().final(3)["state"] == "completed"
    assert (spool.final(2)["state"], spool.final(2)["reason"]) == (
        "cancelled",
        "job 1, which had to complete first, failed",
    )
    assert spool.run("late.sh", "#SPOOL --after 1\ntrue")["state"] == "cancelled"
    assert spool.run("typo.sh", "#SPOOL --after z.sh\ntrue")["reason"] == 'after: no job is named "z.sh"'


def test_job_waits_for_all_its_dependencies(spool, gate):
    spool.run("a.sh", "true")
    spool.drop("b.sh", gate.wait)
    spool.when(spool.drop("c.toml", 'command = "true"\nafter = [1, "b.sh"]'), reason="waiting for job 2 to complete")
    gate.open()
    assert spool.final(3)["started"] >= spool.final(2)["ended"]


def test_after_binds_at_acceptance_and_to_a_drop_that_is_still_arriving(spool):
    spool.run("data", {"job.toml": 'command = "true"'})
    write(spool.inbox / "data", {})
    spool.when(
        spool.drop("fit.sh", "#SPOOL --after data\ntrue"), reason="it depends on data, which is not accepted yet"
    )
    write(spool.inbox / "data/job.toml", 'command = "true"')
    assert spool.final("fit.sh")["after"] == [2]


def test_chain_of_one_name_submitted_with_no_daemon_keeps_its_order(idle):
    idle.configure(cpus=0)
    for flags in ([], ["--after", "step"], ["--after", "step"]):
        idle.ctl("submit", "--name", "step", *flags, "--", "true")
    idle.configure().start()
    until(lambda: states(idle) == ["completed"] * 3)
    assert [job["after"] for job in idle.jobs()] == [[], [1], [2]]


def test_one_retry_mends_a_chain_and_keeps_the_first_attempt(spool):
    spool.drop("a.sh", "echo attempt $SPOOL_ATTEMPT; test -e ../mended")
    spool.drop("b.sh", "#SPOOL --after a.sh\ntrue")
    spool.final(spool.drop("c.sh", "#SPOOL --after b.sh\ntrue"))
    assert states(spool) == ["failed", "cancelled", "cancelled"]
    assert "job 2 depends on job 1, which failed; retry that one" in spool.ctl("retry", 2, code=1).stderr
    (spool.outbox / "mended").touch()
    assert len(spool.ctl("retry", "a.sh").stdout.splitlines()) == 3
    spool.final(3)
    assert [(job["state"], job["attempt"]) for job in spool.jobs()] == [
        ("completed", 2),
        ("completed", 1),
        ("completed", 1),
    ]
    first = spool.folder(1) / "attempts/1"
    assert (spool.stdout(1), (first / "stdout.log").read_text()) == ("attempt 2\n", "attempt 1\n")
    assert json.loads((first / "status.json").read_text())["reason"] == "exit code 1"


def test_retry_does_not_revive_what_the_user_killed(spool, gate):
    spool.drop("a.sh", f"{gate.wait}; exit 1")
    spool.when(spool.drop("b.sh", "#SPOOL --after a.sh\ntrue"), reason_code="dependency")
    spool.kill(2)
    gate.open()
    spool.final(1)
    assert [job["id"] for job in retry(spool, 1)["jobs"]] == [1]


def test_dependent_waits_again_when_its_completed_dependency_is_retried(spool, gate):
    spool.run("a.sh", f"[ $SPOOL_ATTEMPT = 1 ] || {{ {gate.wait}; }}")
    spool.ask("pause", reason="")
    spool.when(spool.drop("b.sh", "#SPOOL --after 1\ntrue"), reason_code="paused")
    retry(spool, 1)
    spool.ask("resume")
    spool.when(1, state="running")
    assert spool.status(2)["reason"] == "waiting for job 1 to complete"


def test_retry_raises_memory_and_time(limited):
    spool = limited.configure(capacity='mem = "1G"').start()
    script = "#SPOOL --mem 30M --time 1h --retries 3\nimport os, time\nx = b'x' * (80 << 20)\n"
    status = spool.run("a.py", script + "os.environ['SPOOL_ATTEMPT'] == '1' and time.sleep(600)")
    assert (status["state"], status["attempt"]) == ("out_of_memory", 1)
    assert "asks for 2G of memory, and the spool has 1G" in spool.ctl("retry", "--mem", "2G", 1, code=1).stderr
    spool.ctl("retry", "--mem", "200M", "--time", "2h", 1)
    assert (spool.final(1)["state"], spool.final(1)["request"]) == (
        "completed",
        {"cpus": 1, "mem": 200 << 20, "gpus": 0, "time": 7200},
    )


def test_retry_failed_takes_only_failures(spool):
    for name, script in (
        ("good.sh", "true"),
        ("bad.sh", "false"),
        ("slow.sh", "#SPOOL --time 0.1s\nsleep 600"),
        ("x.txt", "x"),
    ):
        spool.run(name, script)
    assert "name the jobs" in spool.ctl("retry", code=1).stderr
    assert "was rejected; submit it anew" in spool.ctl("retry", 2, 4, code=1).stderr
    spool.ctl("retry", "--failed")
    assert [spool.final(job)["attempt"] for job in (1, 2, 3, 4)] == [1, 2, 2, 1]


def test_retry_of_all_failures_lowers_no_limit_and_passes_over_what_it_cannot_mend(spool):
    for name, flags in (("small", "--mem 50M"), ("large", "--mem 500M"), ("free", "--cpus 1"), ("wide", "--cpus 2")):
        spool.run(name, f"#!/bin/false\n#SPOOL {flags}")
    spool.configure(cpus=1).reload()
    assert "not retried: job 4 asks for 2 CPUs" in spool.ctl("retry", "--failed", "--mem", "100M").stderr
    assert [(job["attempt"], job["request"]["mem"]) for job in spool.jobs()] == [
        (2, 100 << 20),
        (2, 500 << 20),
        (2, None),
        (1, None),
    ]


def test_earlier_result_is_gone_as_soon_as_a_job_is_queued_again(spool):
    spool.call(divmod, 1, 0)
    spool.ask("pause", reason="")
    retry(spool, 1)
    assert not (spool.folder(1) / "result").exists()
    assert (spool.folder(1) / "attempts/1/result").exists()


def test_retries_answer_failure_timeout_and_loss_and_then_run_out(idle):
    spool = idle.configure(top="retry_backoff = 0.05").start()
    script = """#SPOOL --retries 3 --time 1s
        echo $SPOOL_ATTEMPT
        case $SPOOL_ATTEMPT in 2) sleep 600;; 3) kill -KILL $PPID;; *) exit 9;; esac"""
    spool.drop("a.sh", script)
    spool.drop("b.sh", "#SPOOL --after-any a.sh\ntrue")
    assert spool.ctl("logs", "-f", "a.sh").stdout.endswith("4\n")
    earlier = [json.loads((spool.folder(1) / f"attempts/{k}/status.json").read_text())["state"] for k in (1, 2, 3)]
    assert (earlier, spool.final(1)["state"], spool.final(1)["attempt"]) == (["failed", "timeout", "lost"], "failed", 4)
    assert spool.final(2)["started"] >= spool.final(1)["ended"]


def test_back_off_doubles_and_lasts_through_a_restart(idle):
    spool = idle.configure(top='retry_backoff = "2m"').start()
    spool.when(
        spool.drop("a.sh", "#SPOOL --retries 5\nexit 3"),
        reason="attempt 1 failed (exit code 3); backing off for 2m",
    )
    spool.crash()
    spool.start().run("witness.sh", "true")
    assert spool.status(1)["reason_code"] == "backoff"
    for command in ("hold", "release"):
        spool.ask(command, jobs=["1"])
    spool.when(1, reason="attempt 2 failed (exit code 3); backing off for 4m")


def test_killed_job_is_not_retried(idle):
    spool = idle.configure(top="retry_backoff = 0").start()
    spool.pids(
        spool.drop(
            "a.sh", "#SPOOL --retries 5 --time 1s --grace 1h\ntrap 'echo 2' TERM; echo 1; while :; do sleep 1; done"
        ),
        2,
    )
    spool.kill(1, grace=0)
    assert (spool.final(1)["state"], spool.final(1)["attempt"], spool.final(1)["signal"]) == (
        "cancelled",
        1,
        signal.SIGKILL,
    )


def test_logs_follow_a_job_through_its_retries(idle, gate):
    spool = idle.configure(top="retry_backoff = 0").start()
    spool.drop("a.sh", f"#SPOOL --retries 2\necho a$SPOOL_ATTEMPT; {gate.wait}; echo b$SPOOL_ATTEMPT; false")
    with subprocess.Popen(
        [SPOOLCTL, "logs", "-f", "a.sh"], env=spool.env, stdout=subprocess.PIPE, text=True
    ) as follower:
        assert follower.stdout.readline() == "a1\n"
        gate.open()
        assert follower.stdout.read().split() == ["b1", "a2", "b2", "a3", "b3"]


def test_held_job_waits_for_its_release_and_keeps_its_place(idle, gate):
    spool = idle.configure(cpus=1).start()
    for name in ("a.sh", "b.sh", "c.sh"):
        spool.drop(name, gate.wait)
    spool.when("c.sh", state="queued")
    assert "job 1 is running; only a queued job can be held" in spool.ctl("hold", 2, 1, code=1).stderr
    assert spool.ctl("hold", 2).stdout == "job 2 (b.sh) is held\n"
    spool.crash()
    gate.open()
    assert spool.start().final(3)["state"] == "completed"
    assert spool.on_disk(spool.status(2))["state"] == "held"
    spool.ctl("release", 2)
    assert spool.final(2)["state"] == "completed"


@pytest.mark.parametrize("answer", ["", "n\n"])
def test_clean_shows_what_it_would_free_and_removes_nothing_unasked(spool, answer):
    spool.run("big.sh", "head -c 3000000 /dev/urandom > data")
    done = spool.ctl("clean", input=answer, code=1)
    assert "completed      big.sh@1" in done.stdout
    assert "Delete 1 job folder and free 2.9M? [y/N]" in done.stdout
    assert (spool.outbox / "big.sh/data").exists()


def test_clean_goes_by_age_and_state_and_follows_no_link(spool):
    outside = write(spool.scratch / "outside", {"data": "kept"})
    spool.run("a.sh", "true")
    spool.run("a.sh", f"ln -s {outside} link; mkdir -p x/y; chmod -R a-w x; false")
    assert spool.ctl("clean", "--older-than", "1d", "--yes").stdout == "nothing to clean\n"
    assert "did you mean failed?" in spool.ctl("clean", "--state", "faild", code=1).stderr
    assert "deleted 1 job folder" in spool.ctl("clean", "--state", "failed", "--older-than", "1ms", input="y\n").stdout
    assert sorted(os.listdir(spool.outbox)) == [".intake", ".trash", "a.sh@1"]
    assert (os.listdir(spool.outbox / ".trash"), os.listdir(outside), states(spool)) == ([], ["data"], ["completed"])
    assert "is gone" in spool.ctl("retry", 2, code=1).stderr
    spool.crash()
    assert spool.start().run("b.sh", "true")["id"] == 3


def test_clean_spares_what_live_jobs_need(spool):
    for name in ("followed", "workplace", "read", "relative", "variable", "scripted", "unused"):
        spool.run(name, bundle(abs, -1))
    spool.ask("pause", reason="")
    spool.submit("--after", 1, "--", "cat", spool.outbox / "read/result", cwd=spool.folder(2))
    spool.submit("--", "cat", "relative/result", cwd=spool.outbox, env={"DATA": f"{spool.outbox}/variable"})
    spool.when(spool.drop("a.sh", "cat '../scripted/result'"), state="queued")
    assert "a.sh is queued; only a job that has ended" in spool.ctl("clean", "--yes", "a.sh", code=1).stderr
    assert spool.ctl("clean", "--yes").stderr.count("stays, since a live job needs it") == 6
    assert [job["id"] for job in spool.jobs()] == [1, 2, 3, 4, 5, 6, 8, 9, 10]


def test_clean_spares_what_a_job_names_only_while_it_is_live_and_again_after_its_retry(spool):
    for name in ("first", "second"):
        spool.run(name, bundle(abs, -1))
    spool.ask("pause", reason="")
    reader = spool.submit("--", "cat", spool.outbox / "first/result", spool.outbox / "second/result")
    assert "stays" in spool.ctl("clean", "--yes", "first").stderr
    spool.kill(reader)
    assert "deleted 1 job folder" in spool.ctl("clean", "--yes", "first").stdout
    spool.ctl("retry", reader)
    assert "stays" in spool.ctl("clean", "--yes", "second").stderr


def test_job_retried_while_clean_was_asking_is_spared(spool):
    spool.run("a.sh", "false")
    pipe = subprocess.PIPE
    with subprocess.Popen([SPOOLCTL, "clean"], env=spool.env, stdin=pipe, stdout=pipe, text=True) as clean:
        clean.stdout.readline()
        retry(spool, 1)
        spool.when(1, attempt=2, state="failed")
        assert "deleted 0 job folders" in clean.communicate("y\n")[0]
    assert spool.folder(1).exists()
