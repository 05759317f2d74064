import contextlib
import os
import signal
from pathlib import Path

import psutil
import pytest

import spooler
from harness import is_alive, preforked_process_of, text_of, until


@pytest.fixture
def warm(idle):
    """A spool of one slot, an executor, the launcher of its calls, and the preforked process."""
    executor = spooler.Spool(idle.configure(cpus=1).start().root, snapshot=False)
    launcher = executor.submit(os.getppid).result()
    preforked = psutil.Process(preforked_process_of(launcher))
    yield idle, executor, launcher, preforked.pid
    with contextlib.suppress(psutil.NoSuchProcess):
        preforked.resume()


def test_call_in_a_preforked_process_is_like_one_that_was_forked_for_it(limited, warm):
    def look():
        job = os.environ["SPOOL_JOB_ID"]
        files = [Path("/proc/self", name).read_text() for name in ("comm", "oom_score_adj")]
        is_confined = f"-{job}-1\n" in Path("/proc/self/cgroup").read_text()
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        alike = sorted(os.listdir("/proc/self/fd")), blocked, files, os.getcwd(), len(os.sched_getaffinity(0))
        return os.getpid(), job, is_confined, os.getsid(0) == os.getpid(), alike

    _, executor, _, preforked = warm
    pid, job, is_confined, leads, alike = executor.submit(look).result()
    assert (pid, job, is_confined, leads) == (preforked, "2", limited.uses_cgroups, True)
    assert alike == executor.options(env={"NEEDS": "a new launcher"}).submit(look).result()[-1]


def test_call_in_a_preforked_process_is_held_to_its_limits(limited, warm):
    def hoard():
        print(os.getpid())
        return bytearray(b"x") * (200 << 20), signal.pause()

    _, executor, _, preforked = warm
    job = executor.options(mem="50M").submit(hoard)
    assert isinstance(job.exception(), spooler.JobOutOfMemory)
    assert text_of(job.dir / "stdout.log") == f"{preforked}\n"


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=lambda s: s.name)
def test_call_does_not_die_with_a_preforked_process_that_was_killed_before_it(warm, how):
    _, executor, launcher, preforked = warm
    os.kill(preforked, how)
    until(lambda: not is_alive(preforked))
    assert executor.submit(os.getppid).result() == launcher


def hand_to_suspended(spool, executor, _, preforked):
    os.kill(preforked, signal.SIGSTOP)
    job = executor.submit(print, "once")
    until(lambda: '"launcher"' in text_of(spool.layout.records / "2-1"))
    return job


def test_call_runs_once_if_its_preforked_process_dies_with_the_call_in_hand(warm):
    job = hand_to_suspended(*warm)
    os.kill(warm[-1], signal.SIGKILL)
    assert job.result() is None
    assert text_of(job.dir / "stdout.log") == "once\n"


def test_call_that_is_killed_before_its_preforked_process_begins_never_runs(warm):
    job = hand_to_suspended(*warm)
    job.kill()
    assert warm[0].final(2)["state"] == "cancelled"
    assert text_of(job.dir / "stdout.log") == ""


def test_call_that_dies_in_a_preforked_process_does_not_run_again(warm):
    _, executor, _, preforked = warm
    job = executor.submit(lambda: (print(os.getpid()), os.kill(os.getpid(), signal.SIGKILL)))
    assert "SIGKILL" in str(job.exception())
    assert text_of(job.dir / "stdout.log") == f"{preforked}\n"


@pytest.mark.parametrize("is_suspended", [False, True])
def test_preforked_process_goes_with_its_launcher(warm, is_suspended):
    _, executor, launcher, preforked = warm
    if is_suspended:
        os.kill(preforked, signal.SIGSTOP)
    os.kill(launcher, signal.SIGKILL)
    until(lambda: not is_alive(preforked))
    assert executor.submit(abs, -1).result() == 1


def test_call_runs_once_if_the_launcher_dies_while_a_suspended_preforked_process_holds_it(warm):
    job = hand_to_suspended(*warm)
    os.kill(warm[2], signal.SIGKILL)
    assert job.result(timeout=40) is None
    assert text_of(job.dir / "stdout.log") == "once\n"


def test_call_that_has_begun_in_a_preforked_process_outlives_its_launcher(warm, gate):
    spool, executor, launcher, preforked = warm
    held = gate.function
    job = executor.submit(lambda: (print(os.getpid()), held(), print("went on")))
    assert spool.pids(2) == [preforked]
    os.kill(launcher, signal.SIGKILL)
    until(lambda: not is_alive(launcher))
    gate.open()
    spool.final(2)
    assert text_of(job.dir / "stdout.log") == f"{preforked}\nwent on\n"
