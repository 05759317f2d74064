"""``exec``: a process inside a running job."""

import os
import socket
import subprocess
import sys

import psutil

from harness import bundle, is_alive, needs_cgroups, text_of, until, write
from spooler.executor import protocol
from spooler.executor.system import abstract_sockets, launcher_socket
from spooler.model.target import Key
from terminal import Terminal

_LOOK = "echo $SPOOL_JOB_ID $COLOUR $PWD $(umask) $(ulimit -n); grep Cpus_a /proc/$$/status; cat /proc/$$/cgroup"


def test_command_sees_what_the_job_sees_and_its_streams_and_exit_code_pass_through(limited):
    spool, work = limited.start(), write(limited.scratch / "work", {})
    job = spool.submit("--env", "COLOUR=red", "--command", f"{_LOOK}; echo end; sleep 600", cwd=work, umask=0o027)
    until(lambda: spool.stdout(job).endswith("end\n"))
    seen = spool.ctl("exec", job, "--", "bash", "-c", _LOOK, env={"COLOUR": "blue"}).stdout
    assert f"{seen}end\n" == spool.stdout(job) and seen.startswith(f"1 red {work} 0027")
    done = spool.ctl("exec", job, "sh", "-c", "rev; echo $0 >&2; exit 9", "--spool", input="abc\n", code=9)
    assert (done.stdout, done.stderr) == ("cba\n", "--spool\n")
    assert "command not found: no-such" in spool.ctl("exec", job, "--", "no-such", code=127).stderr
    spool.crash()
    assert spool.ctl("exec", job, "--", "echo", "no daemon").stdout == "no daemon\n"
    assert spool.start().status(job)["reason_code"] == "running"


def test_function_and_task_can_be_entered_also_in_a_launcher_that_ran_others(spool, gate):
    for number in (1, 2, 3):  # the later ones may be preforked
        gate.path.unlink(missing_ok=True)
        spool.drop("call", bundle(gate.function) | {"job.toml": 'env = {COLOUR = "red"}'})
        until(lambda: len(spool.jobs()) == number and spool.jobs()[-1]["state"] == "running")  # noqa: B023
        assert spool.ctl("exec", number, "sh", "-c", "echo $SPOOL_JOB_ID $COLOUR").stdout == f"{number} red\n"
        gate.open()
        assert spool.final(number)["state"] == "completed"
    sweep = spool.submit("--name", "grid", "--param", "lr=0.1,0.2", "--", "sleep", 600)
    spool.when(sweep, tasks={"running": 2})
    assert "name one of its tasks, such as 4.0" in spool.ctl("exec", "grid", code=1).stderr
    assert spool.ctl("exec", "grid.1", "printenv", "SPOOL_TASK_ID").stdout == "1\n"


def test_shell_has_a_terminal_and_ends_with_the_job_whose_ending_it_does_not_change(spool, gate):
    spool.env["SHELL"] = "/bin/bash"
    job = spool.submit("--name", "train", "--grace", "10m", "--command", gate.wait)
    spool.when(job, state="running")
    with Terminal(spool, "exec", "train", columns=90) as terminal:
        terminal.press("sleep 600 & echo $! > pid; echo $(stty size) $SPOOL_JOB_ID\r")
        terminal.shows("inside job 1 (train)", "30 90 1")
        terminal.resize(70, 20)
        terminal.press("until [ \"$(stty size)\" = '20 70' ]; do :; done; echo size $COLUMNS\r")
        terminal.shows("size 70")
        gate.open()
        assert "job 1 (train)" in terminal.ended().splitlines()[-1]
        assert terminal.process.returncode and not terminal.is_raw()
    ended = spool.final(job)
    assert (ended["state"], ended["notes"], spool.stdout(job)) == ("completed", [], "")
    assert not is_alive(int(text_of(spool.scratch / "pid")))


def test_process_ends_with_its_client_and_the_job_goes_on(spool):
    spool.when(job := spool.submit("--", "sleep", 600), state="running")
    command = [spool.spoolctl, "exec", "1", "sh", "-c", "echo $$; exec sleep 600"]
    with subprocess.Popen(command, env=spool.env, stdout=subprocess.PIPE) as client:
        pid = int(client.stdout.readline())
        client.kill()
    until(lambda: not is_alive(pid))
    assert spool.status(job)["reason_code"] == "running"


def test_process_that_sits_out_term_does_not_keep_it_from_the_job(spool):
    spool.when(job := spool.submit("--grace", "10m", "--", "sleep", 600), state="running")
    stubborn = "import signal; signal.signal(15, lambda *_: print('told')); print('ready'); input()"
    command = [spool.spoolctl, "exec", "1", sys.executable, "-uc", stubborn]
    with subprocess.Popen(command, env=spool.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        assert client.stdout.readline() == b"ready\n"
        spool.kill(job)
        assert client.stdout.readline() == b"told\n"
        launcher = psutil.Process(protocol.parse(spool.layout.record(Key(1), 1).read_bytes()).launcher.pid)
        until(lambda: len(launcher.children()) == 1)
        client.communicate(b"\n")
    assert spool.final(job)["signal"] == 15


def test_command_that_makes_the_job_finish_has_its_own_exit_code(spool):
    spool.when(job := spool.submit("--command", "echo $$; exec sleep 600"), state="running")
    (pid,) = spool.pids(job)
    done = spool.ctl("exec", job, "sh", "-c", f"kill {pid}; while kill -0 {pid} 2>&-; do :; done")
    assert done.stderr == ""


def test_bad_messages_cost_only_their_connection(spool):
    spool.when(job := spool.submit("--command", "echo $PPID; exec sleep 600"), state="running")
    launcher = psutil.Process(*spool.pids(job))
    (name,) = until(lambda: abstract_sockets.names_with(spool.layout.launcher_socket_prefix(Key(1), 1)))
    files = launcher.num_fds()
    start = b'{"kind": "exec", "argv": ["sleep", "600"], "env": {}, "has_terminal": false}'
    for count, *messages in [
        (3, b"\xff"),
        (3, b"[" * 10_000),
        (0, start),
        (3, start, b'{"kind": "signal", "number": 99999999999999999999}'),
    ]:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client, open(os.devnull) as nothing:
            client.connect(f"\0{name}")
            for message in messages:
                socket.send_fds(client, [message], [nothing.fileno()] * count)
            assert [answer.kind for answer in iter(lambda: launcher_socket.receive(client), None)][-1] == "refused"
    until(lambda: launcher.num_fds() == files and len(launcher.children()) == 1)
    assert spool.ctl("exec", job, "echo", "still").stdout == "still\n"


@needs_cgroups
def test_memory_counts_as_the_jobs(spool):
    spool.when(job := spool.submit("--mem", "60M", "--", "sleep", 600), state="running")
    assert "job 1 (sleep)" in spool.ctl("exec", job, "--", "tail", "/dev/zero", code=137).stderr
    assert spool.final(job)["state"] == "out_of_memory"


def test_only_a_running_job_can_be_entered(spool):
    held = spool.submit("--hold", "--", "true")
    assert "; only a running job can be entered" in spool.ctl("exec", held, code=1).stderr
    spool.kill(held)
    assert "was cancelled" in spool.ctl("exec", held, code=1).stderr
    spool.when(job := spool.submit("--", "sleep", 600), state="running")
    assert "put it in a script" in spool.ctl("exec", job, "echo", "x" * 100_000, code=1).stderr
    assert "-it is no option of exec" in spool.ctl("exec", job, "-it", "bash", code=1).stderr


def test_job_with_a_snapshot_is_entered_in_its_copy_and_run_brings_its_files_back(spool):
    project = write(spool.scratch / "project", {"config": "as submitted\n"})
    subprocess.run(["git", "init", "--quiet", project], check=True)
    spool.when(job := spool.submit("--snapshot", "--", "sleep", 600, cwd=project), state="running")
    write(project / "config", "edited\n")
    assert spool.ctl("exec", job, "cat", "config", project / "config").stdout == "as submitted\n" * 2
    spool.ctl("run", "--snapshot", "--", "cp", "config", "result", cwd=project)
    assert text_of(project / "result") == "edited\n"
