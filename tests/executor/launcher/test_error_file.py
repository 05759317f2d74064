"""The option ``error`` gives stderr a file of its own, of which the job's logs still show only its own part."""

import pytest

from harness import write

FAILS = "echo out $SPOOL_JOB_ID; echo ValueError: job $SPOOL_JOB_ID >&2; exit 1"


def logs(spool, job, *flags):
    done = spool.ctl("logs", job, *flags)
    return done.stdout, done.stderr


@pytest.mark.parametrize("output", [[], ["--output", "all.out"], ["--output", "/dev/null"]])
def test_it_is_appended_to_and_each_job_shows_its_own_part(spool, output):
    for job in (1, 2):
        status = spool.final(spool.submit(*output, "--error", "new/all.err", "--command", FAILS))
        assert (status["reason"], status["notes"]) == (f"exit code 1: ValueError: job {job}", [])
    assert (spool.scratch / "new/all.err").read_text() == "ValueError: job 1\nValueError: job 2\n"
    if "/dev/null" not in output:
        assert [logs(spool, job) for job in (1, 2)] == [(f"out {n}\n", f"ValueError: job {n}\n") for n in (1, 2)]
    said = spool.ctl("wait", 1, code=1).stderr
    assert "job 1\n" in said and "ValueError: job 2" not in said


def test_the_output_file_under_another_name_takes_both_in_order(spool):
    status = spool.final(spool.submit("--output", "log", "--error", "./log", "--command", FAILS))
    assert (status["reason"], status["notes"]) == ("exit code 1: ValueError: job 1", [])
    assert logs(spool, 1) == ("out 1\nValueError: job 1\n", "")


def test_each_attempt_keeps_its_part(spool):
    spool.final(job := spool.submit("--error", "{id}.err", "--command", "echo $SPOOL_ATTEMPT >&2"))
    spool.ctl("retry", job)
    spool.final(job)
    assert (logs(spool, job, "--attempt", 1)[1], logs(spool, job)[1]) == ("1\n", "2\n")


def test_a_file_that_was_rewritten_is_not_shown_as_the_jobs(spool):
    spool.final(job := spool.submit("--error", "log", "--command", FAILS))
    write(spool.scratch / "log", "something else, and longer\n")
    assert "its output is gone" in logs(spool, job)[1] and "something" not in logs(spool, job)[1]


def test_a_file_that_cannot_be_opened_fails_the_job_with_the_cause(spool):
    (spool.scratch / "folder").mkdir()
    status = spool.final(spool.submit("--output", "log", "--error", "folder", "--", "true"))
    assert status["reason"] == f"cannot write its output to {spool.scratch}/folder: Is a directory"


def test_a_function_has_it_too(spool):
    def complain():
        import sys

        print("careful", file=sys.stderr)

    spool.call(complain, options=f'error = "{spool.scratch}/log"')
    assert (spool.scratch / "log").read_text() == "careful\n"
