"""logs --tail and --attempt."""

import subprocess

from harness import text_of, until

TWICE = "seq 3 | sed s/^/$SPOOL_ATTEMPT./; echo err $SPOOL_ATTEMPT >&2; [ $SPOOL_ATTEMPT = 2 ]"


def numbers(first, last):
    return "".join(f"{number}\n" for number in range(first, last + 1))


def test_tail_gives_the_last_lines_of_each_stream(spool):
    spool.final(job := spool.submit("--command", r"seq 400000; printf 'a\n\nb' >&2"))
    for count, stderr in ((0, ""), (1, "b"), (2, "\nb"), (350000, "a\n\nb"), (400000, "a\n\nb"), (500000, "a\n\nb")):
        done = spool.ctl("logs", "--tail", count, job)
        assert (done.stdout, done.stderr) == (numbers(max(1, 400001 - count), 400000), stderr)
    spool.ctl("logs", "--tail", -1, job, code=2)


def test_tail_of_a_log_that_is_not_there_is_empty(spool):
    held = spool.submit("--hold", "--", "true")
    spool.final(ended := spool.submit("--", "echo", "a"))
    (spool.folder(ended) / "stdout.log").unlink()
    assert [spool.ctl("logs", "--tail", 3, job, timeout=60).stdout for job in (held, ended)] == ["", ""]


def test_tail_reads_only_the_end_of_a_huge_log(spool):
    spool.final(job := spool.submit("--", "true"))
    with open(spool.folder(job) / "stdout.log", "r+b") as log:
        log.seek(1 << 40)
        log.write(b"\nthe\nend\n")
    assert spool.ctl("logs", "-n", 2, job, timeout=60).stdout == "the\nend\n"


def test_tail_reaches_into_the_rotated_part_and_says_when_lines_are_gone(idle, gate):
    spool = idle.configure(limits='output = "1M"').start()
    job = spool.submit("--command", f"seq 600000; {gate.wait}; seq 600001 600010")
    until((spool.folder(job) / "stdout.log.1").exists)
    gate.open()
    spool.final(job)
    done = spool.ctl("logs", "--tail", 20000, job)
    assert (done.stdout, done.stderr) == (numbers(580011, 600010), "")
    whole, done = spool.ctl("logs", job), spool.ctl("logs", "--tail", 600000, job)
    assert (done.stdout, done.stderr) == (whole.stdout, whole.stderr)


def test_tail_keeps_to_the_jobs_share_of_an_output_file_and_to_each_task(spool):
    first, second = (spool.final(spool.submit("--output", "all", "--", "seq", n, n + 2))["id"] for n in (1, 11))
    assert spool.ctl("logs", "--tail", 2, first).stdout == "2\n3\n"
    assert spool.ctl("logs", "--tail", 5, second).stdout == "11\n12\n13\n"
    spool.final(sweep := spool.submit("--array", "3-4", "--", "seq", "{task}"))
    assert spool.ctl("logs", "--tail", 1, sweep).stdout == "3\n4\n"


def test_follow_goes_on_from_the_tail(spool, gate):
    job = spool.submit("--command", f"seq 5; {gate.wait}; seq 6 9")
    until(lambda: text_of(spool.folder(job) / "stdout.log").endswith("5\n"))
    line = [spool.spoolctl, "logs", "-f", "--tail", "1", str(job)]
    with subprocess.Popen(line, env=spool.env, stdout=subprocess.PIPE, text=True) as logs:
        first = logs.stdout.readline()
        gate.open()
        assert first + logs.stdout.read() == numbers(5, 9)


def test_attempt_gives_that_attempt_alone(idle):
    spool = idle.configure(top="retry_backoff = 0").start()
    spool.when(job := spool.submit("--retries", 1, "--command", TWICE), state="completed")
    done = spool.ctl("logs", "-f", "--attempt", 1, "--tail", 2, job)
    assert (done.stdout, done.stderr) == ("1.2\n1.3\n", "err 1\n")
    assert spool.ctl("logs", "--attempt", 2, job).stdout == "2.1\n2.2\n2.3\n"
    assert "no attempt 3; its latest is attempt 2" in spool.ctl("logs", "--attempt", 3, job, code=1).stderr
    sweep = spool.submit("--retries", 1, "--array", "0-1", "--command", TWICE + " || [ {task} = 0 ]")
    spool.when(sweep, state="completed")
    assert spool.ctl("logs", "--attempt", 2, sweep).stderr == f"==> {sweep}.1 <==\nerr 2\n"
    assert "no task" in spool.ctl("logs", "--attempt", 3, sweep, code=1).stderr


def test_admin_gets_the_tail_of_another_users_log(shared):
    alice = shared.user("alice")
    shared.start()
    alice.final(job := alice.submit("--", "seq", 300000))
    assert shared.ctl("logs", "--tail", 200000, job).stdout == numbers(100001, 300000)
