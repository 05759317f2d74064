"""NAME.TASK, and cancel as a name for kill."""

import json

import spooler


def test_a_task_is_found_by_its_sweeps_name_unless_a_job_has_the_whole_name(spool):
    real = spool.submit("--name", "run.1", "--", "echo", "whole")
    sweep = spool.submit("--name", "run", "--array", "0-2", "--", "echo", "{task}")
    after = spool.submit("--after", "run.2", "--after-any", "run.1", "--name", "last", "--", "true")
    assert (spool.status(after)["after"], spool.status(after)["after_any"]) == ([f"{sweep}.2"], [real])
    spool.ctl("wait", "run", "last")
    assert spooler.Spool(spool.root).job("run.2").result() == "2\n"
    for _ in ("up", "down"):
        assert [spool.ctl("logs", name).stdout for name in ("run.0", "run.1", "run@.1")] == ["0\n", "whole\n", "1\n"]
        assert f"job {sweep} (run) has no task 3" in spool.ctl("logs", "run.3", code=1).stderr
        assert "is not a sweep" in spool.ctl("logs", "last.0", code=1).stderr
        assert 'no job is named "run.0"' in spool.ctl("logs", "run.0@", code=1).stderr
        spool.end()


def test_cancel_takes_one_task_and_refuses_a_name_that_two_live_sweeps_have(spool):
    first = spool.submit("--hold", "--name", "run", "--array", "0-1", "--", "true")
    assert spool.ctl("cancel", "run.1").stdout.startswith(f"job {first}.1 (run) was cancelled")
    assert json.loads(spool.ctl("status", "--json", "run.0").stdout)[0]["state"] == "held"
    spool.submit("--hold", "--name", "run", "--array", "0-1", "--", "true")
    assert "2 live jobs are named" in spool.ctl("cancel", "run.0", code=1).stderr


def test_a_drop_waits_for_the_drop_whose_task_it_comes_after(idle):
    idle.drop("a.sh", "#SPOOL --after z.sh.1\ntrue")
    idle.drop("z.sh", "#SPOOL --array 0-1\ntrue")
    job = idle.start().final("a.sh")
    assert (job["state"], job["after"]) == ("completed", ["1.1"])
