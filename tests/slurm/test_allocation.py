"""srun and salloc outside a job."""

import signal
import subprocess

from harness import until, write
from terminal import Terminal


def test_srun_queues_a_job_and_passes_its_streams_and_exit_code(slurm):
    body = "cat; echo $SLURM_JOB_ID $SLURM_NTASKS $SLURM_CPUS_PER_TASK >&2; exit 5"
    done = slurm.run("srun", "-n2", "-c2", "-t5", "--mem=1G", "-l", "sh", "-c", body, input="hi\n", code=5)
    assert sorted(done.stdout.splitlines()) == ["0: hi", "1: hi"] and "1: 1 2 2\n" in done.stderr
    status = slurm.spool.final(1)
    assert (status["name"], status["state"], status["exit_code"]) == ("sh", "failed", 5)
    assert status["request"].items() >= {"cpus": 4, "time": 300, "mem": 1 << 30}.items()
    assert not list(slurm.cwd.glob("slurm-*"))


def test_srun_takes_its_files_and_directory_as_in_a_job(slurm):
    (slurm.cwd / "sub").mkdir()
    assert slurm.out("srun", "-D", "sub", "-n6", "-O", "-o", "%t.out", "echo", "{id}", "$HOME") == ""
    assert (slurm.cwd / "sub/5.out").read_text() == "{id} $HOME\n"


def test_srun_blocks_until_there_is_room_and_a_signal_cancels_it(slurm):
    slurm.sbatch("-c4", "--wrap", "sleep 600")
    with subprocess.Popen(["srun", "true"], env=slurm.spool.env, cwd=slurm.cwd, stderr=subprocess.PIPE) as srun:
        assert b"job 2" in srun.stderr.readline()
        srun.send_signal(signal.SIGTERM)
        assert srun.wait() == 143
    assert slurm.spool.final(2)["state"] == "cancelled"


def test_srun_passes_usr1_on_to_its_tasks(slurm):
    words = ["srun", "-n2", "sh", "-c", "trap 'echo usr1; exit 0' USR1; echo ready; sleep 600 & wait"]
    with subprocess.Popen(words, env=slurm.spool.env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as srun:
        assert srun.stdout.readline() == srun.stdout.readline() == b"ready\n"
        srun.send_signal(signal.SIGUSR1)
        assert (srun.stdout.read(), srun.wait()) == (b"usr1\n" * 2, 0)


def test_what_cannot_be_queued_is_refused(slurm):
    assert "2 machines" in slurm.run("srun", "-N2", "true", code=1).stderr
    assert "99" in slurm.run("srun", "-c99", "true", code=1).stderr
    assert "999" in slurm.run("srun", "--jobid=999", "true", code=1).stderr
    assert "--no-shell does not work" in slurm.run("salloc", "--no-shell", code=1).stderr
    assert "unrecognized option '--array'" in slurm.run("srun", "--array=1-2", "true", code=255).stderr


def test_pty_without_a_terminal_warns_and_goes_on(slurm):
    done = slurm.run("srun", "--pty", "echo", "ran")
    assert done.stdout == "ran\n" and "--pty needs a terminal" in done.stderr


def test_salloc_runs_its_command_once_and_srun_in_it_starts_the_tasks(slurm):
    done = slurm.run("salloc", "-n2", "sh", "-c", "echo $SLURM_JOB_ID; srun printenv SLURM_NTASKS; exit 3", code=3)
    assert (done.stdout, done.stderr) == ("1\n2\n2\n", "salloc: Granted job allocation 1\n")


def at_terminal(slurm, command, *words):
    write(slurm.spool.home / ".bashrc", "PS1='prompt$ '\n")
    slurm.spool.env["SHELL"] = "/bin/bash"
    terminal = Terminal(slurm.spool, *words, program=slurm.programs / command)
    terminal.shows("prompt$")
    return terminal


def check_shell(terminal):
    """Checks that the shell has job control, can start steps, and gives its exit code."""
    terminal.press("srun -n2 -l sh -c 'echo rank$SLURM_PROCID; exec sleep 600'\r")
    terminal.shows("0: rank0", "1: rank1")
    terminal.press("\x03")
    terminal.shows("tasks 0,1: Interrupt")
    terminal.press("exit 4\r")
    terminal.ended()
    assert terminal.process.returncode == 4


def test_srun_pty_gives_a_shell(slurm):
    with at_terminal(slurm, "srun", "-c2", "--pty", "bash") as terminal:
        check_shell(terminal)


def test_salloc_gives_a_shell(slurm):
    with at_terminal(slurm, "salloc", "-n2") as terminal:
        check_shell(terminal)
    assert slurm.spool.final(1)["name"] == "interactive"


def test_srun_with_jobid_gives_a_shell_in_a_running_job(slurm):
    job = slurm.sbatch("-n2", "--wrap", "srun sh -c 'touch began; sleep 600'")
    until((slurm.cwd / "began").exists)
    with at_terminal(slurm, "srun", "--jobid", job, "--overlap", "--pty", "bash") as terminal:
        check_shell(terminal)
    assert slurm.spool.status(job)["state"] == "running"


def test_a_stop_ends_a_shell_under_srun_without_its_grace(slurm):
    with at_terminal(slurm, "srun", "--pty", "bash") as terminal:
        slurm.spool.kill(1, grace=600)
        terminal.ended()
        assert terminal.process.returncode != 0
    assert slurm.spool.final(1)["state"] == "cancelled"
