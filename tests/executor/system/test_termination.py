"""A job that listens for the stop gets to save before its helpers are ended. ``test_pytorch.py`` has the real thing."""

import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

import spooler
from harness import is_alive, until, write
from spooler.executor.system import procfs

PYTHON = sys.executable
TRAIN = f"{PYTHON} trainer.py stopping fork-loader"
DRIVER = """
import ctypes, signal, subprocess, sys
subprocess.run(sys.argv[1:], preexec_fn=lambda: ctypes.CDLL(None).prctl(1, signal.SIGINT))  # as torch's spawn does
print("went on")
"""


@pytest.fixture(autouse=True)
def programs(tmp_path):
    for name in ("trainer.py", "rank_launcher.py"):
        shutil.copy(Path(__file__).with_name(name), tmp_path)
    write(tmp_path / "driver.py", DRIVER)


def started(spool, line, *options, ready=1):
    job = spool.submit("--grace", "1h", *options, "--command", line)
    until(lambda: spool.stdout(job).count("ready") == ready)
    return job


def saves(spool, job, told=1):
    """Lets a job save that is being stopped, and returns its final status."""
    until(lambda: spool.stdout(job).count("told") == told)
    (spool.scratch / "may-save").touch()
    status = spool.final(job)
    assert "saved" in spool.stdout(job), spool.stderr(job)
    assert "went on" not in spool.stdout(job)
    return status


def processes_of(spool, job):
    folder = str(spool.folder(job))
    found = psutil.Process().children(recursive=True)
    return [process for process in found if process.as_dict(["environ"], {})["environ"].get("SPOOL_JOB_DIR") == folder]


@pytest.mark.parametrize("helper", ["fork", "fork-loader", "spawn-loader", "forkserver-loader", "server"])
@pytest.mark.parametrize("how", ["stopping", "handler"])
def test_a_listener_saves_before_its_helpers_are_ended(spool, how, helper):
    job = started(spool, f"exec {PYTHON} trainer.py {how} {helper}")
    processes = processes_of(spool, job)
    spool.kill(job)
    assert saves(spool, job).items() >= {"state": "cancelled", "exit_code": 1}.items()
    assert len(processes) > 1 and not any(is_alive(process.pid) for process in processes)


def test_a_function_saves_before_its_helpers_are_ended(spool):
    def train():
        import trainer

        trainer.train("stopping", "fork-loader")

    job = spooler.Spool(spool.root, snapshot=False).options(cwd=spool.scratch, grace="1h").submit(train).id
    until(lambda: "ready" in spool.stdout(job))
    spool.kill(job)
    saves(spool, job)


@pytest.mark.parametrize(
    "line",
    [
        f"{TRAIN}; echo went on",
        f"{TRAIN} | tee log | cat; echo went on",
        f"exec > >(tee log); {TRAIN}; echo went on",
        f"sh -c '{TRAIN}; echo went on'; echo went on",
        f"{TRAIN} & wait; echo went on",
        f"trap 'exit 143' TERM; {TRAIN} | cat; echo went on",
        f"trap 'kill 0' EXIT; {TRAIN}; echo went on",
        f"timeout 1h {TRAIN}; echo went on",
        f"{PYTHON} driver.py {TRAIN}",
    ],
    ids=["plain", "pipe", "tee", "nested", "background", "trap", "exit-trap", "timeout", "driver"],
)
def test_what_runs_a_listener_neither_ends_it_nor_goes_on_to_its_next_command(spool, line):
    job = started(spool, line)
    spool.kill(job)
    saves(spool, job)


@pytest.mark.parametrize("how", ["stopping", "handler"])
def test_one_rank_goes_on_saving_after_the_other_has_exited(spool, how):
    job = started(spool, f"{PYTHON} rank_launcher.py trainer.py {how} fork-loader; echo went on", ready=2)
    (launcher,) = (process for process in processes_of(spool, job) if process.cmdline()[1] == "rank_launcher.py")
    spool.kill(job)
    until(lambda: launcher.status() == psutil.STATUS_STOPPED)
    saves(spool, job, told=2)


def test_a_job_saves_at_its_time_limit_with_the_daemon_down(spool):
    job = started(spool, f"{TRAIN}; echo went on", "--time", "4s")
    log = spool.folder(job) / "stdout.log"
    spool.crash()
    until(lambda: "told" in log.read_text())
    assert saves(spool.start(), job)["state"] == "timeout"


def test_a_job_whose_launcher_has_died_saves_too(limited):
    spool = limited.start()
    job = started(spool, f"echo $PPID; {TRAIN} | cat; echo went on")
    os.kill(*spool.pids(job), signal.SIGKILL)
    spool.when(job, reason_code="launcher_died")
    spool.kill(job)
    assert saves(spool, job)["state"] == "cancelled"


@pytest.mark.parametrize(
    ("line", "ready"),
    [
        (f"{PYTHON} trainer.py deaf fork-loader | cat; echo went on", 1),
        (f"{PYTHON} trainer.py deaf server", 1),
        (f"{PYTHON} rank_launcher.py trainer.py deaf fork-loader", 2),
        ("trap 'echo bye' EXIT; sleep 600 & sh -c 'echo ready; exec sleep 600'; echo went on", 1),
    ],
    ids=["loader", "server", "ranks", "shell"],
)
def test_a_job_that_does_not_listen_ends_without_waiting_for_its_grace(spool, line, ready):
    job = started(spool, line, ready=ready)
    spool.kill(job)
    assert spool.final(job)["state"] == "cancelled"
    assert "went on" not in spool.stdout(job)


def test_a_trap_saves_before_the_scripts_background_helpers_are_ended(spool):
    save = "echo told; until [ -e may-save ]; do sleep 0.02; done; kill -0 $helper && echo saved; exit"
    job = started(spool, f"sleep 600 & helper=$!; trap '{save}' TERM; sh -c 'echo ready; exec sleep 600'")
    spool.kill(job)
    saves(spool, job)


def test_a_trap_runs_at_once_while_the_listener_is_in_the_background(spool):
    job = started(spool, f"trap 'touch may-save; wait' TERM; {TRAIN} & wait")
    spool.kill(job)
    spool.final(job)
    assert "saved" in spool.stdout(job)


def test_a_script_under_bash_i_gets_to_run_its_trap(spool):
    write(spool.scratch / "job.sh", "trap 'echo saved; exit' TERM; echo ready; sleep 600 & wait")
    job = started(spool, "exec bash -i job.sh")
    spool.kill(job)
    spool.final(job)
    assert "saved" in spool.stdout(job)


def listening_parent(spool, call, *options):
    """Starts a listener that does not pass the signal on, and prints "parent saved" once ``call`` has returned."""
    code = f"import os, signal, subprocess\nprint(os.getpid())\nsignal.signal(15, lambda *_: None)\n{call}"
    write(spool.scratch / "parent.py", f"{code}\nprint('parent saved')")
    return started(spool, f"exec {PYTHON} parent.py", *options)


def test_a_child_that_reads_stopping_is_told_even_if_its_parent_listens_too(spool):
    job = listening_parent(spool, f"subprocess.run({TRAIN.split()}, stderr=subprocess.PIPE)")
    spool.kill(job)
    saves(spool, job)
    assert spool.stdout(job).endswith("parent saved\n")


@pytest.mark.parametrize("child", [f"{PYTHON} trainer.py handler fork-loader", "echo ready; sleep 600"])
def test_the_child_that_a_listener_is_waiting_for_is_told_along_with_it(spool, child):
    (spool.scratch / "may-save").touch()
    job = listening_parent(spool, f"subprocess.run({child!r}, shell=True)")
    (parent,) = spool.pids(job)
    if not os.access(f"/proc/{parent}/wchan", os.R_OK):
        pytest.skip("needs a kernel that says where a process waits")
    until(lambda: procfs.child_waited_for(parent))
    spool.kill(job)
    assert spool.final(job)["exit_code"] == 0
    assert ("\nsaved" in spool.stdout(job)) == ("trainer" in child)


def test_a_listener_that_is_reading_from_a_program_still_gets_the_end_of_its_grace(spool):
    job = listening_parent(spool, "subprocess.run('echo ready; sleep 600', shell=True, stderr=subprocess.PIPE)")
    spool.kill(job, grace=8)
    assert spool.final(job)["exit_code"] == 0
    assert spool.stdout(job).endswith("parent saved\n")


def test_the_end_of_the_grace_kills_the_listener_and_all_that_was_spared_or_suspended(limited):
    spool = limited.start()
    job = started(spool, f"{TRAIN} | cat; echo went on")
    processes = processes_of(spool, job)
    spool.kill(job)
    until(lambda: "told" in spool.stdout(job))
    spool.kill(job, grace=0)
    assert spool.final(job)["signal"] == signal.SIGKILL
    assert len(processes) == 4 and not any(is_alive(process.pid) for process in processes)
