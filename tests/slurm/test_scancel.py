"""What is cancelled, who gets a signal, and the exit codes are those of Slurm 22.05.8."""

import sys

import pytest

from harness import text_of, until
from spooler.model.layout import own_name
from spooler.model.target import Key

LISTENER = """
import pathlib, signal, sys, time
name = sys.argv[1]
signal.signal(signal.SIGUSR1, lambda *_: pathlib.Path(f"got-{name}").touch())
signal.signal(signal.SIGUSR2, lambda *_: sys.exit())
pathlib.Path(f"ready-{name}").touch()
time.sleep(100)
"""


def live(slurm):
    return slurm.out("squeue", "-ho", "%i", "-t", "PD,R", "-S", "i").split()


def test_it_is_silent_and_takes_ended_and_unknown_jobs(slurm, gate):
    slurm.spool.final(slurm.sbatch("--wrap", "true"))
    slurm.spool.when(slurm.sbatch("--wrap", gate.wait), state="running")
    slurm.sbatch("-H", "--wrap", "true")
    done = slurm.run("scancel", "1", "999", "2,3", "3_4", "--clusters=all")
    assert done.stdout + done.stderr == ""
    assert [slurm.spool.final(job)["state"] for job in (1, 2, 3)] == ["completed", "cancelled", "cancelled"]


def test_selectors_narrow_one_another(slurm, gate):
    slurm.spool.when(slurm.sbatch("-J", "a", "--wrap", gate.wait), state="running")
    for flags in (["-J", "a"], ["-J", "a*"], ["-J", "b,c"], ["-p", "gpu"], []):
        slurm.sbatch("-H", *flags, "--wrap", "true")
    for words, left in [
        (["-n", "other", "1"], "123456"),
        (["--name", "a*"], "12456"),
        (["-n", "b,c"], "1256"),
        (["-p", "gpu"], "126"),
        (["-n", "a", "-t", "PD"], "16"),
        (["-u", own_name(), "-t", "running"], "6"),
        (["--me"], ""),
    ]:
        slurm.run("scancel", *words)
        assert live(slurm) == list(left), words


@pytest.mark.parametrize("words", [["-t", "PD"], ["1_[2-999999]"]])
def test_all_waiting_tasks_of_a_huge_array_go_at_once(slurm, gate, words):
    slurm.sbatch("-a", "0-999999%2", "--wrap", gate.wait)
    slurm.spool.when(Key(1, 1), state="running")
    slurm.run("scancel", *words)
    assert slurm.spool.status(1)["tasks"] == {"running": 2, "cancelled": 999_998}
    slurm.run("scancel", "1_0")
    assert live(slurm) == ["1_1"]


@pytest.mark.parametrize(
    ("flags", "reached"), [([], {"task"}), (["-b"], {"script"}), (["--full"], {"script", "child", "task"})]
)
def test_a_signal_reaches_what_it_does_under_slurm(slurm, flags, reached):
    (slurm.cwd / "listen.py").write_text(LISTENER)
    listen = f"{sys.executable} listen.py"
    job = slurm.sbatch("--wrap", f"{listen} child & srun {listen} task & exec {listen} script")
    until(lambda: len(list(slurm.cwd.glob("ready-*"))) == 3)
    slurm.run("scancel", "--signal=USR1", *flags, job)
    until(lambda: all((slurm.cwd / f"got-{name}").exists() for name in reached))
    slurm.run("scancel", "-f", "-s", "SIGUSR2", job)
    assert slurm.spool.final(job)["state"] == "completed"
    assert {path.name.removeprefix("got-") for path in slurm.cwd.glob("got-*")} == reached


def test_kill_gives_no_grace_and_a_signal_that_reaches_nothing_is_noted(slurm, gate):
    slurm.sbatch("--wrap", f"trap '' TERM; echo ready; {gate.wait}")
    until(lambda: text_of(slurm.cwd / "slurm-1.out"))
    assert "nothing got the signal" in slurm.run("scancel", "-s", "10", "1").stderr
    slurm.run("scancel", "-s", "KILL", "1")
    until(lambda: slurm.spool.status(1)["state"] == "cancelled", timeout=20)


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ([], "No job identification provided"),
        (["", "--me"], "No job identification provided"),
        (["-n", ""], "cannot be empty"),
        (["1", "x"], "Invalid job id"),
        (["1.0"], "a step of srun"),
        (["-t", "CG"], "Valid job states"),
        (["-s", "NOPE", "1"], "Unknown job signal"),
        (["-s", "USR1", "999"], "job id 999: Invalid job id specified"),
        (["-s", "USR1", "1"], "Job is pending"),
    ],
)
def test_a_mistake_cancels_nothing(slurm, words, error):
    slurm.sbatch("-H", "--wrap", "true")
    assert error in slurm.run("scancel", *words, code=1).stderr
    assert slurm.spool.status(1)["state"] == "held"


def test_with_the_daemon_down_it_fails(slurm):
    slurm.sbatch("-H", "--wrap", "true")
    slurm.spool.end()
    assert "nothing was changed" in slurm.run("scancel", "1", code=1).stderr


def test_the_raw_id_of_any_sweeps_task_leads_back_to_it(slurm):
    slurm.spool.submit("--hold", "--array", "0-2", "--", "true")
    slurm.spool.submit("--hold", "--array", "5", "--", "true")
    raw_ids = dict(line.split() for line in slurm.out("squeue", "-rho", "%i %A").splitlines())
    slurm.run("scancel", raw_ids["1_1"], raw_ids["2_5"])
    assert live(slurm) == ["1_[0,2]"]


def test_a_raw_id_that_two_tasks_have_cancels_neither(slurm):
    for tasks in ("100003", "0"):
        slurm.spool.submit("--hold", "--array", tasks, "--", "true")
    (raw_id,) = set(slurm.out("squeue", "-rho", "%A").split())
    assert "1_100003 and 2_0" in slurm.run("scancel", raw_id, code=1).stderr
    assert live(slurm) == ["1_100003", "2_0"]


def test_variables_select_unless_a_flag_does(slurm):
    for name in "abc":
        slurm.sbatch("-H", "-J", name, "--wrap", "true")
    assert slurm.out("squeue", "-ho", "%j", env={"SQUEUE_NAMES": "a,b", "SQUEUE_SORT": "-j"}) == "b\na\n"
    slurm.run("scancel", "--me", env={"SCANCEL_NAME": "a"})
    slurm.run("scancel", "--name=b", env={"SCANCEL_NAME": "c"})
    assert live(slurm) == ["3"]
