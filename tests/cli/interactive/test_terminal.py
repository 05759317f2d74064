"""``run`` and ``attach`` at a real terminal."""

import os
import shutil
import signal
import sys
import time

import psutil
import pytest

from harness import is_alive, text_of, until, write
from terminal import Terminal

DETACH = "\x1d"


@pytest.fixture
def spool(idle):
    write(idle.home / ".bashrc", "PS1='prompt$ '\n")
    idle.env["SHELL"] = "/bin/bash"
    return idle.start()


def shell(spool, *flags, **size):
    terminal = Terminal(spool, "run", *flags, **size)
    terminal.shows("prompt$")
    return terminal


def says(terminal, line, *texts):
    terminal.press(f"{line}\r")
    return terminal.shows(*texts)


def running(spool, name):
    """The process of that name in job 1, once there is one."""
    folder = str(spool.folder(1))

    def found():
        for process in psutil.process_iter(["name", "environ"]):
            if process.info["name"] == name and (process.info["environ"] or {}).get("SPOOL_JOB_DIR") == folder:
                return process
        return None

    return until(found)


def test_shell_has_a_terminal_of_the_right_size_inside_the_job_and_its_exit_code_comes_back(spool):
    with shell(spool, "--cpus", 1, columns=91, lines=27) as terminal:
        terminal.shows("job 1 has 1 CPU, up to 4h; Ctrl-] detaches")
        says(terminal, "echo $(tty | cut -c-9) $(stty size) $SPOOL_JOB_ID $(nproc) $PWD.", "/dev/pts/ 27 91 1 1")
        terminal.resize(100, 30)
        says(terminal, "until [ \"$(stty size)\" = '30 100' ]; do :; done; echo size $COLUMNS", "size 100")
        assert (status := spool.status(1))["interactive"] and status["name"] == "shell" and terminal.is_raw()
        says(terminal, "exit 7")
        terminal.ended()
        assert terminal.process.returncode == 7 and not terminal.is_raw()
    assert spool.status(1)["exit_code"] == 7 and "size 100" in spool.stdout(1)


def test_ctrl_c_and_job_control_reach_the_foreground_and_not_the_session(spool):
    with shell(spool) as terminal:
        says(terminal, "sleep 600")
        sleep = running(spool, "sleep")
        says(terminal, "\x1ajobs", "Stopped")
        assert sleep.status() == psutil.STATUS_STOPPED
        says(terminal, "fg")
        until(lambda: sleep.status() == psutil.STATUS_SLEEPING)
        terminal.press("\x03")
        until(lambda: not is_alive(sleep.pid))
        says(terminal, "echo code $?", "code 130")


def test_pdb_works(spool):
    write(spool.scratch / "train.py", "loss = 6 * 7\nbreakpoint()\nprint('loss is', loss)\n")
    with Terminal(spool, "run", "--", sys.executable, "train.py") as terminal:
        terminal.shows("(Pdb)")
        says(terminal, "!loss += 1\rc", "loss is 43")
        terminal.ended()
        assert terminal.process.returncode == 0


@pytest.mark.skipif(not shutil.which("vim"), reason="needs vim")
def test_vim_is_left_and_found_again_and_the_terminal_is_put_back_meanwhile(spool):
    with Terminal(spool, "run", "--", "vim", "--clean", "notes.txt") as terminal:
        terminal.shows("notes.txt")
        terminal.press("ifirst words")
        terminal.shows("first words")
        terminal.press(DETACH)
        terminal.ended()
        assert terminal.output.rindex(b"\x1b[?1049l") > terminal.output.rindex(b"\x1b[?1049h")
        assert terminal.process.returncode == 124
    with Terminal(spool, "attach") as terminal:
        terminal.shows("first words")
        assert b"\x1b[6n" not in terminal.output
        terminal.press(" and more\x1b:wq\r")
        terminal.ended()
    assert text_of(spool.scratch / "notes.txt") == "first words and more\n"


def test_quick_commands_output_is_shown_whole(spool):
    with Terminal(spool, "run", "--", "seq", 50000) as terminal:
        terminal._stream.feed = lambda data: None  # drawing it would take long
        terminal.ended()
        assert terminal.output.split(b"detaches\r\n")[1].split() == [b"%d" % n for n in range(1, 50001)]


@pytest.mark.parametrize("how", ["key", "hang_up", "kill"])
def test_session_outlives_its_terminal_and_the_daemon_and_attach_shows_what_was_missed(spool, gate, how):
    with shell(spool) as terminal:
        says(terminal, f"kept=$((6*7)); echo begun$kept; {gate.wait}; echo missed$kept", "begun42")
        if how == "key":
            terminal.press(DETACH)
            assert "goes on; come back with: spoolctl attach 1" in terminal.ended()
            assert terminal.process.returncode == 0 and not terminal.is_raw()
        elif how == "hang_up":
            terminal.hang_up()
    spool.crash()
    gate.open()
    until(lambda: "missed42" in text_of(spool.outbox / "shell/stdout.log"))
    with Terminal(spool, "attach", "shell") as terminal:
        terminal.shows("begun42", "missed42")
        spool.start()
        says(terminal, "echo still$kept; exit", "still42")
        terminal.ended()
    assert spool.final(1)["state"] == "completed"


def test_second_terminal_takes_the_session_from_the_first(spool):
    with shell(spool) as first, Terminal(spool, "attach", 1, columns=70, lines=20) as second:
        assert "was attached to another terminal" in first.ended()
        second.shows("prompt$")
        says(second, "stty size", "20 70")


def test_client_that_has_stopped_reading_does_not_hold_the_job_up_for_good(spool, gate):
    with Terminal(spool, "run", "--command", f"echo begun; {gate.wait}; seq 400000; touch done; cat") as terminal:
        terminal.shows("begun")
        terminal._stream.feed = lambda data: None
        gate.open()
        until((spool.scratch / "done").exists)
        until(lambda: terminal.text() and b"\n400000\r" in terminal.output)
        assert b"output was skipped" in terminal.output
    assert spool.stdout(1).split()[1:] == list(map(str, range(1, 400001)))


def test_waiting_says_why_and_for_how_long_and_ctrl_c_cancels(spool):
    spool.when(spool.submit("--cpus", 2, "--time", "1h", "--", "sleep", 600), state="running")
    with Terminal(spool, "run") as terminal:
        terminal.shows("job 2 (shell) is queued: waiting for", "likely to start in")
        terminal.press("\x03")
        assert "job 2 (shell) is cancelled" in terminal.ended() and terminal.process.returncode == -signal.SIGINT
    assert (ended := spool.status(2))["state"] == "cancelled" and not ended["started"]


def test_job_keeps_its_place_when_the_login_drops_and_starts_with_nobody_there(spool):
    blocker = spool.submit("--cpus", 2, "--", "sleep", 600)
    with Terminal(spool, "run", "--command", "echo $(stty size) alone; read word; echo got $word") as terminal:
        terminal.shows("is queued")
        terminal.hang_up()
    with Terminal(spool, "attach") as terminal:
        terminal.shows("is queued")
        terminal.press("\x03")
        terminal.ended()
    assert spool.status(2)["state"] == "queued"
    spool.kill(blocker)
    until(lambda: "24 80 alone" in spool.stdout(2))
    with Terminal(spool, "attach") as terminal:
        says(terminal, "it", "24 80 alone", "got it")
        terminal.ended()
    assert spool.final(2)["state"] == "completed"


def test_limit_is_warned_of_and_a_program_in_the_shell_may_save_before_the_shell_ends(spool):
    saves = "import signal, sys, time\ndef save(*_):\n    time.sleep(0.5)\n    open('saved', 'w')\n    sys.exit()\n"
    write(spool.scratch / "train.py", f"{saves}signal.signal(15, save)\nprint('training')\ntime.sleep(600)\n")
    with shell(spool, "--grace", "10m") as terminal:
        says(terminal, f"{sys.executable} train.py; touch went-on", "training")
        spool.ctl("update", 1, "--time", f"{int(2 * (age_of(spool) + 2))}s")
        terminal.shows("left; for more, run: spoolctl update 1 --time +1h")
        assert "job 1 (shell) reached its time limit" in terminal.ended() and terminal.process.returncode
    assert (spool.scratch / "saved").exists() and not (spool.scratch / "went-on").exists()


def age_of(spool):
    return time.time() - running(spool, "bash").create_time()


@pytest.mark.parametrize("program", ["bash", "dash", "zsh"])
def test_killed_shell_does_not_sit_out_its_grace(spool, program):
    spool.env |= {"SHELL": shutil.which(program) or pytest.skip(f"needs {program}")}
    write(spool.home / ".zshrc", "")
    with Terminal(spool, "run", "--grace", "10m") as terminal:
        says(terminal, "sleep 600 & echo re$?dy; while :; do sleep 600; done", "re0dy")
        spool.kill(1)
        assert "job 1 (shell) was cancelled" in terminal.ended()


def test_death_of_the_launcher_is_told(spool):
    with shell(spool) as terminal:
        os.kill(running(spool, "bash").ppid(), signal.SIGKILL)
        assert "was lost: its launcher died" in terminal.ended()
        assert terminal.process.returncode == 1 and not terminal.is_raw()


def test_attach_from_inside_the_job_is_refused(spool):
    with shell(spool) as terminal:
        says(terminal, f"{spool.spoolctl} attach; echo code $?", "you are inside job 1 (shell) already", "code 1")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT])
def test_signal_to_the_client_puts_the_terminal_back_and_leaves_the_job(spool, number):
    with shell(spool) as terminal:
        terminal.process.send_signal(number)
        terminal.ended()
        assert not terminal.is_raw()
    assert spool.status(1)["reason_code"] == "running"


def test_shell_goes_without_a_default_signal_of_which_it_would_die(spool):
    write(spool.home / ".config", {"spooler": {"defaults.toml": 'signal = "USR1@5m"'}})
    with shell(spool):
        assert "signal" not in text_of(spool.folder(1) / "job.toml")


@pytest.fixture
def login(spool):
    """The user's own shell, outside any job."""
    spool.env["S"] = spool.spoolctl
    with Terminal(spool, program="bash") as terminal:
        terminal.shows("prompt$")
        yield terminal


@pytest.mark.parametrize("command", ["run", "exec 1"])
def test_job_without_a_terminal_gets_typed_lines_only_while_its_client_is_in_the_foreground(spool, login, command):
    spool.when(spool.submit("--", "sleep", 600), state="running")
    copy = spool.scratch / "copy"
    says(login, f"$S {command} -- sh -c 'test -t 0 && echo ready; exec cat' > copy &")
    until(lambda: text_of(copy) == "ready\n")
    says(login, "echo one$?", "one0")
    says(login, "echo two$?; fg", "two0")
    says(login, "typed")
    until(lambda: "typed" in text_of(copy))
    login.press("\x1a")
    login.shows("Stopped")
    says(login, "echo three$((0))", "three0")
    says(login, "bg; echo four$?", "four0")
    says(login, "echo five$?; fg; echo code $?", "five0")
    login.press("last\x04\x04")
    login.shows("code 0")
    assert text_of(copy) == "ready\ntyped\nlast"


def test_ctrl_c_ends_a_loop_of_runs(spool, login):
    says(login, "for n in 1 2; do $S run -- sleep 600 > /dev/null; done")
    running_job = until(lambda: spool.jobs() and running(spool, "sleep"))
    login.press("\x03")
    until(lambda: not is_alive(running_job.pid) and login.text().endswith("prompt$"))
    assert len(spool.jobs()) == 1


def test_attach_says_what_it_cannot_do(spool):
    assert "you have no interactive job" in spool.ctl("attach", code=1).stderr
    batch = spool.submit("--", "sleep", 600)
    assert "get a shell in it with spoolctl exec 1" in spool.ctl("attach", batch, code=1).stderr
    with shell(spool) as terminal:
        assert "needs a terminal" in spool.ctl("attach", code=1).stderr
        says(terminal, "exit")
        terminal.ended()
    assert "job 2 (shell) completed" in spool.ctl("attach", 2, code=1).stderr
    assert "start it again with spoolctl run" in spool.ctl("retry", 2, code=1).stderr
