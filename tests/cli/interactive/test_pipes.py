"""``run`` without a terminal."""

import contextlib
import random
import signal
import subprocess

import pytest

from harness import until, write
from terminal import Terminal


@contextlib.contextmanager
def started(spool, *words):
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [spool.spoolctl, "run", *words]
    with subprocess.Popen(command, env=spool.env, cwd=spool.scratch, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def in_shell(spool, line):
    env = spool.env | {"S": spool.spoolctl}
    return subprocess.run(["bash", "-c", line], env=env, cwd=spool.scratch, capture_output=True, text=True)


def test_streams_pass_through_apart_and_into_the_logs_and_the_exit_code_is_the_commands(spool):
    done = spool.ctl("run", "--", "sh", "-c", "sort; echo trouble >&2; test -t 0 || exit 3", input="b\na\n", code=3)
    assert (done.stdout, done.stderr) == (spool.stdout(1), spool.stderr(1)) == ("a\nb\n", "trouble\n")
    assert spool.status(1)["exit_code"] == 3
    assert spool.ctl("run", "--command", "kill -SEGV $$", code=139).stdout == ""
    assert "command not found: no-such" in spool.ctl("run", "no-such", "--spool", "x", code=127).stderr
    shell = spool.ctl("run", input="echo $SPOOL_JOB_ID", env={"SHELL": "/bin/sh"})
    assert (shell.stdout, shell.stderr) == ("4\n", "")
    assert "write `spoolctl run --command 'ls | wc'`" in spool.ctl("run", "ls | wc", code=127).stderr


def test_what_a_shell_or_the_status_would_say_of_the_ending_is_said(spool):
    assert "killed by SIGSEGV" in spool.ctl("run", "--command", "kill -SEGV $$", code=139).stderr
    assert "ended 1 process that it left running" in spool.ctl("run", "--command", "sleep 600 &").stderr


def test_script_that_is_no_command_is_refused_before_it_waits(spool):
    write(spool.scratch / "train.py", "")
    assert "-- python train.py --lr 1" in spool.ctl("run", "train.py", "--lr", 1, code=1).stderr
    assert not spool.jobs()


def test_log_is_private_and_a_note_says_what_it_lacks(idle):
    spool = idle.configure(limits='output = "1M"').start()
    spool.ctl("run", "--", "seq", 300_000)
    assert [log.stat().st_mode & 0o777 for log in spool.folder(1).glob("stdout.log*")] == [0o600, 0o600]
    done = spool.ctl("run", "--command", 'ln -s /dev/full "$SPOOL_JOB_DIR/stdout.log"; head -c 2048 /dev/zero')
    assert len(done.stdout) == 2048 and spool.status(2)["notes"] == ["2K of its output could not be logged"]


def test_bytes_pass_unchanged(spool):
    data = random.Random(1).randbytes(5 << 20)
    assert spool.ctl("run", "--", "cat", input=data, text=False, errors=None).stdout == data


def test_job_ends_although_its_reader_is_slow_and_nothing_is_lost(spool):
    with started(spool, "--", "head", "-c", "170000", "/dev/zero") as process:
        until(spool.jobs)
        assert spool.final(1)["state"] == "completed"
        assert process.stdout.read() == bytes(170000) and process.wait() == 0


def test_it_behaves_in_a_shell_as_the_command_itself_would(spool):
    assert in_shell(spool, "$S run -- yes | head -1; echo ${PIPESTATUS[0]}").stdout == "y\n141\n"
    assert in_shell(spool, "seq 2 | while read n; do $S run -- echo $n; done").stdout == "1\n2\n"
    merged = in_shell(spool, "$S run --command 'for n in $(seq 200); do echo $n; echo $n >&2; done' 2>&1")
    assert merged.stdout.split() == [str(n) for n in range(1, 201) for _ in "12"]
    full = in_shell(spool, "$S run -- echo words > /dev/full")
    assert full.returncode == 1 and "No space left on device" in full.stderr


def test_ctrl_c_goes_to_the_job(spool):
    with started(spool, "--command", "trap 'echo caught; exit 5' INT; echo ready; sleep 600 & wait") as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.SIGINT)
        assert (process.stdout.read(), process.wait()) == (b"caught\n", 5)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_job_is_stopped_with_its_client_and_may_still_write(spool, number):
    with started(spool, "--command", "trap 'echo saved; exit 0' TERM; echo ready; sleep 600 & wait") as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(number)
        ended = spool.final(1)
    assert (ended["state"], ended["reason_code"], spool.stdout(1)) == ("cancelled", "no_client", "ready\nsaved\n")


def test_pipe_goes_on_without_the_daemon_and_cannot_be_attached_to(spool):
    with started(spool, "--", "cat") as process:
        process.stdin.write(b"one\n")
        process.stdin.flush()
        assert process.stdout.readline() == b"one\n"
        with Terminal(spool, "attach", 1) as terminal:
            assert "has no terminal" in terminal.ended()
        spool.crash()
        assert process.communicate(b"two\n")[0] == b"two\n" and process.returncode == 0
    assert spool.start().final(1)["state"] == "completed"


def test_waiting_job_is_cancelled_with_its_client_and_one_that_is_killed_says_so(spool):
    with started(spool, "--begin", "+1h", "--", "true") as process:
        assert b"is queued: " in process.stderr.readline()
        process.terminate()
        assert process.wait() == 143 and spool.status(1)["state"] == "cancelled"
    with started(spool, "--hold", "--", "true") as process:
        assert b"is held" in process.stderr.readline()
        spool.kill(2)
        assert b"was cancelled" in process.stderr.read() and process.wait() == 1


def test_job_that_was_stopped_never_exits_0(spool):
    done = spool.ctl("run", "--time", "2s", "--command", "trap 'exit 0' TERM; sleep 600 & wait", code=1)
    assert "left; for more" in done.stderr and "reached its time limit of 2s" in done.stderr


@pytest.mark.parametrize(
    ("users", "flags", "limit"),
    [
        ("", [], 4 * 3600),
        ('interactive_time = "30m"\ndefault_time = "1d"', [], 1800),
        ('max_time = "1h"', [], 3600),
        ("interactive_time = false", [], None),
        ('interactive_time = "30m"', ["--time", "2d"], 2 * 86400),
    ],
)
def test_default_time_limit_is_a_setting(idle, users, flags, limit):
    idle.configure(rest=f"[users]\n{users}").start().ctl("run", *flags, "--", "true")
    assert idle.status(1)["request"]["time"] == limit


def test_options_that_need_nobody_there_are_refused_and_passed_over_as_defaults(spool):
    for flags in (["--array", "0-1"], ["--retries", 1], ["--preemptible"], ["--output", "log"]):
        assert "is not for an interactive job" in spool.ctl("run", *flags, "--", "true", code=1).stderr
    assert "asks for 99 CPUs" in spool.ctl("run", "--cpus", 99, code=1).stderr
    write(spool.scratch / "config", {"spooler": {"defaults.toml": 'retries = 2\noutput = "log"\nmem = "300M"'}})
    spool.ctl("run", "--", "false", code=1, env={"XDG_CONFIG_HOME": str(spool.scratch / "config")})
    assert [(job["state"], job["request"]["mem"]) for job in spool.jobs()[1:]] == [("failed", 300 << 20)]
