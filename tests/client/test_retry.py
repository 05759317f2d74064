"""A retry says when its job's code is out of date, and can take the current code."""

import pytest

from harness import write

SUBMIT = """
import spooler, helper

def doubled(value):
    return helper.FACTOR * value

spool = spooler.Spool()
first = spool.submit(helper.work, 1)
spool.submit(doubled, first)
spool.sweep(helper.work, n=[0, 1])
"""
BROKEN = "FACTOR = 1\ndef work(n): return 1 // (1 - n)\n"
MENDED = "import added\nFACTOR = 2\ndef work(n): return added.VALUE\n"


@pytest.fixture
def project(spool, tmp_path):
    project = write(tmp_path / "project", {"submit.py": SUBMIT, "helper.py": BROKEN})
    spool.python(project / "submit.py")
    assert [spool.final(job)["state"] for job in (1, 2, 3)] == ["failed", "cancelled", "failed"]
    return project


def mend(project):
    write(project / "helper.py", MENDED)
    write(project / "added.py", "VALUE = 21")


def test_retry_is_silent_until_the_sources_change_and_then_names_them_and_the_flag(spool, project):
    assert spool.ctl("retry", 1).stderr == ""
    spool.final(2)
    mend(project)
    said = spool.ctl("retry", 1).stderr
    assert f"{project}/helper.py changed after the submit" in said and "--current-sources" in said
    assert "ZeroDivisionError" in spool.final(1)["reason"]


@pytest.mark.parametrize("which", [["1", "3.1"], ["--failed"]], ids=" ".join)
def test_current_sources_reach_the_job_its_dependents_and_a_sweep_and_are_a_snapshot_too(spool, project, which):
    old = (spool.folder(1) / ".sources").read_bytes()
    mend(project)
    spool.ask("pause", reason="")
    assert spool.ctl("retry", "--current-sources", *which).stderr == ""
    write(project / "added.py", "VALUE = 0")
    spool.ask("resume")
    assert [spool.result(spool.final(job)) for job in (1, 2)] == [21, 42]
    assert [spool.result(task) for task in spool.tasks(spool.final(3)["id"])] == [1, 21]
    assert (spool.folder(1) / "attempts/1/.sources").read_bytes() == old


def test_job_that_is_not_retried_keeps_its_sources(spool, project):
    old = [(spool.folder(job) / ".sources").read_bytes() for job in (1, 2, 3)]
    mend(project)
    assert "of memory" in spool.ctl("retry", "--current-sources", "--mem", "900T", 1, code=1).stderr
    assert [(spool.folder(job) / ".sources").read_bytes() for job in (1, 2, 3)] == old


def test_change_to_a_function_of_the_script_is_said_to_need_a_new_submit(spool, project):
    write(project / "submit.py", SUBMIT.replace("FACTOR * value", "FACTOR + value"))
    refusal = spool.ctl("retry", "--current-sources", 1, code=1).stderr
    assert "nothing was retried" in refusal and "the functions of job 2 were copied" in refusal
    assert spool.status(1)["attempt"] == 1
    mend(project)
    assert "only a new submit runs the new ones" in spool.ctl("retry", "--current-sources", 1).stderr
    assert spool.result(spool.final(2)) == 42


@pytest.fixture
def script(spool):
    script = write(spool.scratch / "job.sh", "#SPOOL --time 1h\necho old; exit 1\n")
    assert spool.final(spool.submit(script))["state"] == "failed"
    return script


def test_retry_of_a_script_says_that_it_has_changed_and_can_take_the_current_one(spool, script):
    assert spool.ctl("retry", 1).stderr == ""
    spool.final(1)
    write(script, "#SPOOL --time 1h\necho new\n")
    assert f"{script} changed after the submit, and job 1 will run the old code" in spool.ctl("retry", 1).stderr
    assert (spool.final(1)["state"], spool.stdout(1)) == ("failed", "old\n")
    assert spool.ctl("retry", "--current-sources", 1).stderr == ""
    assert (spool.final(1)["state"], spool.stdout(1)) == ("completed", "new\n")
    assert "echo old" in (spool.folder(1) / "attempts/3/job.sh").read_text()


@pytest.mark.parametrize("text", ["#SPOOL --time 2h\necho new\n", "#SPOOL --time 1h\nconda activate ml\n", ""])
def test_script_with_a_new_header_or_a_new_call_of_conda_needs_a_new_submit(spool, script, text):
    write(script, text)
    assert "nothing was retried" in spool.ctl("retry", "--current-sources", 1, code=1).stderr
    assert "only a new submit runs the new script" in spool.ctl("retry", 1).stderr
    assert (spool.final(1)["attempt"], spool.stdout(1)) == (2, "old\n")


def test_retry_keeps_an_edit_to_the_jobs_own_copy_and_needs_no_original(spool, script):
    write(spool.folder(1) / "job.sh", "#SPOOL --time 1h\necho edited\n")
    assert spool.ctl("retry", "--current-sources", 1).stderr == ""
    assert (spool.final(1)["state"], spool.stdout(1)) == ("completed", "edited\n")
    script.unlink()
    assert spool.ctl("retry", 1).stderr == ""
