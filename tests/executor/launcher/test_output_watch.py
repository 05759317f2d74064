"""Each reader gets only a job's own share of an ``output`` file, or is told why that is in doubt."""

import contextlib
import json
import os
import pickle
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

import spooler
from dask_lab import Cluster
from harness import Gate, is_alive, python_or_skip, text_of, until, write
from lab import GROUPS
from spooler.cli.views.top import _log_of
from spooler.client.spool_client import SpoolClient
from spooler.executor import protocol
from spooler.executor.system import output_span
from spooler.model.errors import SpoolError

MIXED, GONE = "cannot be told apart", "its output is gone"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "run.log"


@pytest.fixture
def gates(tmp_path):
    return [Gate(tmp_path / f"gate{number}") for number in range(3)]


def submit(spool, log, line, *options):
    return spool.submit("--output", log, *options, "--command", line)


def run(spool, log, line, *options):
    return spool.final(submit(spool, log, line, *options))["id"]


def begin(spool, log, line):
    """Submits a job, and waits until it has the file open."""
    job = submit(spool, log, line)
    until((spool.folder(job) / "stdout.log").is_symlink)
    return job


def said(spool, *words, code=0):
    done = spool.ctl(*words, code=code)
    return done.stdout, done.stderr


def assert_own(spool, job, text):
    assert spool.final(job)["notes"] == []
    assert said(spool, "result", job) == said(spool, "logs", job) == (text, "")


def launcher_of(spool, job):
    return protocol.parse(spool.layout.record(job, 1).read_bytes()).launcher.pid


def run_mixed(spool, log, gate):
    """Runs two jobs that take a thousand turns to write, each waiting for the other's line."""
    program = (
        "import os, sys\n"
        "for turn in range(1000):\n"
        "    while os.fstat(1).st_size // 2 % 2 != int(sys.argv[1]): os.sched_yield()\n"
        "    os.write(1, sys.argv[1].encode() + b'\\n')\n"
    )
    script = write(gate.path.with_name("turns.py"), program)
    jobs = [begin(spool, log, f"{gate.wait}; {sys.executable} {script} {turn}") for turn in range(2)]
    gate.open()
    return list(map(spool.final, jobs))


def test_jobs_and_tasks_that_follow_one_another_each_get_their_own_output(spool, executor, log):
    write(log, "from before\n")
    first, silent, last = (run(spool, log, line) for line in ("echo first; echo err >&2", "true", "echo last"))
    sweep = run(spool, log, "echo part{task}", "--array", "0-2%1")
    assert log.read_text() == "from before\nfirst\nerr\nlast\npart0\npart1\npart2\n"
    for job, text in ((first, "first\nerr\n"), (silent, ""), (last, "last\n")):
        assert_own(spool, job, text)
        assert executor.job(job).result() == text
    assert said(spool, "result", f"{sweep}.1") == ("part1\n", "")
    assert [row["result"] for row in json.loads(spool.ctl("result", sweep, "--json").stdout)] == [
        f"part{task}" for task in range(3)
    ]
    assert spool.ctl("result", sweep, "--csv").stdout.count("part2") == 1
    assert executor.submit(str.upper, executor.job(first)).result() == "FIRST\nERR\n"
    assert [text for _, text in executor.submit(list, executor.job(sweep)).result()] == [
        f"part{task}\n" for task in range(3)
    ]


def test_functions_get_their_own_output_and_keep_no_descriptor_of_the_launchers(spool, executor, log):
    def say(word):
        print(word)
        return len(os.listdir("/proc/self/fd"))

    plain = executor.submit(say, "plain").result()
    jobs = []
    for word in ("one", "two", "three"):
        jobs.append(executor.options(output=str(log)).submit(say, word))
        assert jobs[-1].result() == plain
    assert [said(spool, "logs", job.id) for job in jobs] == [("one\n", ""), ("two\n", ""), ("three\n", "")]


def test_failure_quotes_only_the_jobs_own_last_lines(spool, executor, log, gates):
    failing = begin(spool, log, f"echo 'KeyError: mine'; {gates[0].wait}; exit 1")
    until(lambda: text_of(log))
    run(spool, log, "echo 'ValueError: theirs'")
    gates[0].open()
    assert spool.final(failing)["reason"] == "exit code 1: KeyError: mine"
    error = executor.job(failing).exception()
    assert isinstance(error, spooler.JobFailed) and error.stderr == "KeyError: mine"


def test_top_shows_only_the_jobs_own_lines_or_says_that_they_are_gone(spool, log):
    job, _ = (run(spool, log, f"echo {word}") for word in ("mine", "theirs"))
    client = SpoolClient(spool.layout, print)
    (status,) = client.find([str(job)])
    assert _log_of(client, status, {})[1] == ["mine"]
    write(log, "something else\n")
    (line,) = _log_of(client, status, {})[1]
    assert GONE in line


def test_launcher_under_the_oldest_python_keeps_a_span(spool, log):
    call = {"function": pickle.dumps(print, 4), "argument": pickle.dumps({"args": ["mine"], "kwargs": {}}, 4)}
    job = spool.run("call", call | {"job.toml": f'python = "{python_or_skip(9)}"\noutput = "{log}"'})["id"]
    run(spool, log, "echo theirs")
    assert said(spool, "logs", job) == ("mine\n", "")


def test_each_attempt_keeps_its_own_output(spool, log):
    job = run(spool, log, "echo attempt $SPOOL_ATTEMPT; exit 1")
    run(spool, log, "echo between")
    spool.ask("pause", reason="")
    spool.ctl("retry", job)
    until(lambda: (spool.folder(job) / "attempts/1/.stdout.log.span").exists())
    assert spool.ctl("logs", job).stdout == "attempt 1\n"
    spool.ask("resume")
    spool.when(job, attempt=2, state="failed")
    assert said(spool, "logs", job) == ("attempt 2\n", "")


def test_job_that_runs_inside_anothers_pause_is_told_apart_by_any_path_to_the_file(spool, log, gates):
    outer = begin(spool, log, f"echo begin; {gates[0].wait}; echo end")
    until(lambda: text_of(log))
    (spool.scratch / "elsewhere").mkdir()
    (hard := spool.scratch / "elsewhere/hard").hardlink_to(log)
    (soft := spool.scratch / "soft").symlink_to(log)
    inner = [run(spool, path, f"echo {path.name}") for path in (hard, soft)]
    assert said(spool, "logs", outer) == ("begin\n", "")
    gates[0].open()
    assert_own(spool, outer, "begin\nend\n")
    assert_own(spool, inner[0], "hard\n")
    assert_own(spool, inner[1], "soft\n")
    assert log.read_text() == "begin\nhard\nsoft\nend\n"


def test_jobs_that_overlap_at_one_end_are_told_apart_while_the_daemon_is_down(spool, log, gates):
    first = begin(spool, log, f"{gates[0].wait}; echo first")
    second = begin(spool, log, f"{gates[1].wait}; echo second")
    launchers = [launcher_of(spool, job) for job in (first, second)]
    spool.crash()
    for gate, launcher in zip(gates, launchers, strict=False):
        gate.open()
        until(lambda: not is_alive(launcher))  # noqa: B023
    with log.open("a") as file:
        file.write("a note by hand\n")
    spool.start()
    assert_own(spool, first, "first\n")
    assert_own(spool, second, "second\n")


@pytest.mark.parametrize("ends_first", [0, 1])
def test_job_that_writes_nothing_gets_nothing_and_casts_no_doubt(spool, log, gates, ends_first):
    jobs = [begin(spool, log, gates[0].wait), begin(spool, log, f"seq 3; {gates[1].wait}; echo 4")]
    until(lambda: text_of(log))
    for index in (ends_first, 1 - ends_first):
        gates[index].open()
        spool.final(jobs[index])
    assert_own(spool, jobs[0], "")
    assert_own(spool, jobs[1], "1\n2\n3\n4\n")


def test_many_tasks_at_once_each_get_their_own_output_or_a_note(idle, log):
    spool = idle.configure(cpus=6).start()
    sweep = run(spool, log, "echo a{task}; echo b{task}", "--array", "0-35")
    done = spool.ctl("result", sweep, "--json")
    for task, row in zip(spool.tasks(sweep), json.loads(done.stdout), strict=True):
        own = [f"a{task['task']}", f"b{task['task']}"]
        is_mixed = f"job {sweep}.{task['task']}: " in done.stderr
        assert bool(task["notes"]) == is_mixed
        assert set(own) <= set(row["result"].split()) if is_mixed else row["result"].split() == own


def test_every_reader_is_told_of_output_that_cannot_be_told_apart(spool, executor, log, gates, caplog):
    ended = run_mixed(spool, log, gates[0])
    for status in ended:
        assert MIXED in status["notes"][0]
    job = ended[-1]["id"]
    for words in (["logs"], ["logs", "-f"], ["result"], ["result", "--csv"], ["result", "--json"]):
        warnings = spool.ctl(*words, job).stderr
        assert warnings.count(MIXED) == 1 and str(log) in warnings
    assert executor.job(job).result().count("1") == 1000
    assert MIXED in caplog.text
    assert MIXED in str(executor.submit(len, executor.job(job)).exception())


def test_following_gives_no_line_of_another_job(spool, log, gates):
    job = begin(spool, log, f"echo begin; {gates[0].wait}; echo end")
    command = [spool.spoolctl, "logs", "-f", str(job)]
    with subprocess.Popen(command, env=spool.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as follow:
        try:
            assert follow.stdout.readline() == "begin\n"
            run(spool, log, "seq 1000")
        finally:
            gates[0].open()
        assert follow.communicate() == ("end\n", "")


def test_job_that_is_alone_keeps_what_it_appends_by_opening_the_file_anew_and_may_lock_it(spool, log):
    lock = f"{sys.executable} -c 'import fcntl; fcntl.lockf(1, fcntl.LOCK_EX | fcntl.LOCK_NB)'"
    assert_own(spool, run(spool, log, f"echo a; flock -n 1 && {lock} && echo b >> /dev/stderr"), "a\nb\n")


def test_bytes_that_either_of_two_jobs_may_have_written_are_not_given_in_silence(spool, log, gates):
    other = begin(spool, log, gates[0].wait)
    job = run(spool, log, "echo whose >> /dev/stderr")
    gates[0].open()
    spool.final(other)
    text, warning = said(spool, "result", job)
    assert text == "whose\n" and MIXED in warning


@pytest.mark.parametrize(
    "change",
    [
        "rm run.log",
        ": > run.log",
        "echo SAME > run.log",
        "seq 100 > new; mv new run.log",
        "rm run.log; mkfifo run.log",
    ],
)
def test_output_that_the_user_has_changed_is_said_to_be_gone(spool, executor, log, change):
    job = run(spool, log, "echo mine")
    subprocess.run(change, shell=True, cwd=log.parent, check=True)
    for text, warning in (said(spool, "logs", job), said(spool, "result", job, code=1)):
        assert text == "" and GONE in warning
    (row,) = json.loads(spool.ctl("result", job, "--json", code=1).stdout)
    assert GONE in row["error"]
    with pytest.raises(SpoolError, match=GONE):
        executor.job(job).result()
    assert GONE in str(executor.submit(len, executor.job(job)).exception())


def test_long_output_is_read_whole_from_a_copy_of_its_file_but_not_from_a_rewritten_one(spool, log):
    job = run(spool, log, "seq 400000")
    text = log.read_text()
    write(log.with_name("copy"), text + "more\n").replace(log)
    assert_own(spool, job, text)
    write(log, text.replace("\n2", "\n3"))
    assert GONE in spool.ctl("result", job, code=1).stderr


def test_job_whose_file_is_truncated_under_it_keeps_the_rest_and_says_so(spool, log, gates):
    earlier = run(spool, log, "echo earlier")
    job = begin(spool, log, f"echo before; {gates[0].wait}; echo after, and at some length")
    until(lambda: "before" in text_of(log))
    write(log, "")
    gates[0].open()
    assert "truncated or rewritten while it ran" in spool.final(job)["notes"][0]
    text, warning = said(spool, "result", job)
    assert text == "after, and at some length\n" and "truncated" in warning
    assert GONE in spool.ctl("result", earlier, code=1).stderr


def test_job_whose_file_is_replaced_under_it_does_not_get_the_new_one(spool, log, gates):
    job = begin(spool, log, f"{gates[0].wait}; echo mine")
    write(log.with_name("new"), "theirs\n").replace(log)
    assert spool.ctl("logs", job).stdout == ""
    gates[0].open()
    assert GONE in spool.final(job)["notes"][0]
    assert spool.ctl("result", job, code=1).stdout == ""


def test_output_to_a_device_a_fifo_or_a_terminal_is_said_not_to_be_kept(spool, log):
    os.mkfifo(log)
    reader, (screen, terminal) = os.open(log, os.O_RDONLY | os.O_NONBLOCK), os.openpty()
    try:
        for path in (os.devnull, log, os.ttyname(terminal)):
            job = run(spool, path, "echo hello")
            text, warning = said(spool, "result", job)
            assert text == "" and "was not kept" in warning and spool.status(job)["notes"] == []
        assert (os.read(reader, 99), os.read(reader, 99), os.read(screen, 5)) == (b"hello\n", b"", b"hello")
    finally:
        for descriptor in (reader, screen, terminal):
            os.close(descriptor)


def test_job_that_waits_for_a_fifos_reader_still_meets_its_time_limit(spool, log):
    os.mkfifo(log)
    assert spool.status(run(spool, log, "true", "--time", "1s"))["state"] == "timeout"


def test_job_whose_launcher_died_is_in_doubt_and_so_is_one_beside_it_but_not_a_later_one(spool, log, gates):
    orphan = begin(spool, log, f"echo orphan; {gates[0].wait}")
    until(lambda: text_of(log))
    span = output_span.load(str(spool.folder(orphan) / "stdout.log"))
    os.kill(launcher_of(spool, orphan), signal.SIGKILL)
    until(lambda: f"-{span.inode}-" in (table := open_sockets()) and "-unwatched" in table)
    assert MIXED in spool.ctl("result", run(spool, log, "echo beside")).stderr
    gates[0].open()
    assert "may include what others wrote" in spool.final(orphan)["notes"][0]
    assert_own(spool, run(spool, log, "echo later"), "later\n")
    text, warning = said(spool, "logs", orphan)
    assert text == "orphan\nbeside\nlater\n" and "may include what others wrote" in warning


def open_sockets():
    with open("/proc/net/unix", errors="replace") as table:
        return table.read()


def test_folder_with_no_span_reads_as_it_did_and_one_with_a_damaged_span_warns(spool, log):
    _, job, _ = (run(spool, log, f"echo {word}") for word in ("before", "mine", "after"))
    span = spool.folder(job) / ".stdout.log.span"
    for damage in ("", '{"parts": [[5, 1]]}'):
        text, warning = said(spool, "result", write(span, damage) and job)
        assert text == "mine\nafter\n" and "may include what others wrote" in warning
    span.unlink()
    assert said(spool, "result", job) == ("mine\nafter\n", "")


def test_output_that_names_the_jobs_own_log_is_an_ordinary_log(spool):
    status = spool.run("a.sh", "#SPOOL --output stdout.log\necho out; echo err >&2")
    assert_own(spool, status["id"], "out\nerr\n")


def test_job_on_dask_keeps_its_own_output_and_is_given_only_its_dependencys(spool, executor, log, tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"), hidden=spool.scratch)
    try:
        cluster.start_scheduler()
        cluster.start_worker("MEMORY=8e9")
        _, job, _ = (run(spool, log, f"echo {word}", "--dask", cluster.address) for word in ("before", "mine", "after"))
        assert_own(spool, job, "mine\n")
        there = executor.options(dask=cluster.address)
        assert there.submit(str.upper, executor.job(job)).result() == "MINE\n"
        write(log, "something else, of some length\n")
        assert GONE in str(there.submit(str.upper, executor.job(job)).exception())
    finally:
        cluster.close()


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_stopped_launcher_costs_no_job_its_time_limit_and_learns_later_who_wrote_beside_it(spool, log, gates):
    job = begin(spool, log, f"echo first; {gates[0].wait}")
    until(lambda: text_of(log))
    launcher = psutil.Process(launcher_of(spool, job))
    with stopped(launcher.pid):
        beside = spool.final(submit(spool, log, "echo beside", "--time", "4s"))
        gates[0].open()
        until(lambda: not any(is_alive(child.pid) for child in launcher.children()))
    assert beside["state"] == "completed" and MIXED in beside["notes"][0]
    spool.final(job)
    text, warning = said(spool, "result", job)
    assert (text, warning) == ("first\n", "") or ("first\n" in text and MIXED in warning)


@pytest.fixture
def lab_log(shared):
    """A file that alice and bob may write to, and carol and dave may not."""
    (log := write(shared.scratch / "lab.log", "")).chmod(0o660)
    os.chown(log, 0, GROUPS["lab"][0])
    return log


@pytest.mark.xdist_group("shared")
def test_users_who_follow_one_another_get_their_own_output_and_so_does_an_admin_who_reads_for_them(shared, lab_log):
    alice, bob, carol = map(shared.start().user, ("alice", "bob", "carol"))
    jobs = [(user, run(user, lab_log, f"echo {user.name}")) for user in (alice, bob)]
    for owner, job in jobs:
        assert_own(owner, job, f"{owner.name}\n")
        assert said(carol, "result", job) == (f"{owner.name}\n", "")
    write(lab_log, "")
    assert GONE in carol.ctl("result", jobs[0][1], code=1).stderr


@pytest.mark.xdist_group("shared")
def test_job_does_not_wait_for_another_users_launcher_and_both_are_warned(shared, lab_log):
    alice, bob, carol = map(shared.start().user, ("alice", "bob", "carol"))
    gate = Gate(shared.scratch / "gate")
    hers = begin(alice, lab_log, f"echo alice; {gate.wait}")
    until(lambda: text_of(lab_log))
    with stopped(launcher_of(alice, hers)):
        his = run(bob, lab_log, "echo bob", "--time", "1s")
        gate.open()
    for owner, job in ((alice, hers), (bob, his)):
        status = owner.final(job)
        assert status["state"] == "completed" and MIXED in status["notes"][0]
        text, warning = said(carol, "logs", job)
        assert f"{owner.name}\n" in text and MIXED in warning


@pytest.mark.xdist_group("shared")
def test_user_who_cannot_write_to_the_file_learns_nothing_and_casts_no_doubt(shared, lab_log):
    alice, dave = map(shared.start().user, ("alice", "dave"))
    gate = Gate(shared.scratch / "gate")
    job = begin(alice, lab_log, f"echo alice; {gate.wait}")
    found = lab_log.stat()
    name = re.search(rf"spooler-output-{found.st_dev}-{found.st_ino}-\w+", open_sockets())[0]
    with dave.acting(), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(f"\0{name}")
        assert connection.recv(99) == b""
    gate.open()
    assert_own(alice, job, "alice\n")
