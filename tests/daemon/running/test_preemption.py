"""What happens to a job once it has been chosen to give way."""

import json
import os
import signal
import sys

import psutil
import pytest

import preempting_daemon
import spooler
from harness import Gate, is_alive, text_of, until
from spooler.executor import protocol
from spooler.model.target import Key


@pytest.fixture
def spool(idle):
    return idle.start(preempting_daemon.COMMAND)


@pytest.fixture
def saving(tmp_path):
    """Holds a job that has been told to stop, as if it were still saving."""
    saving = Gate(tmp_path / "saved")
    yield saving
    saving.open()


def preempt(spool, job):
    request = spool.root / f"preempt-{job}"
    request.touch()
    until(lambda: not request.exists())


def listening(spool, gate, saving, *options):
    """Submits a job that exits 0 when it is told to stop, and returns its id once it listens."""
    script = f'trap "{saving.wait}; exit 0" TERM; echo $$; {gate.wait}'
    job = spool.submit("--preemptible", *options, "--", "bash", "-c", script)
    spool.pids(job)
    return job


def causes(spool, job):
    (status,) = json.loads(spool.ctl("status", job, "--json").stdout)
    return [attempt["reason_code"] for attempt in status["attempts"]]


def test_a_preempted_job_runs_again_with_no_retry_spent_and_no_final_state_shown(spool, gate, saving):
    job = listening(spool, gate, saving, "--retries", 2)
    dependant = spool.submit("--after-any", job, "--", "true")
    future = spooler.Spool(spool.root).job(job)
    preempt(spool, job)
    assert "job 999" in spool.when(job, state="running", reason_code="preempted")["reason"]
    spool.ctl("pause")
    saving.open()
    queued = spool.when(job, state="queued", attempt=2, retries_left=2, retry_at=None)
    assert spool.on_disk(queued)["state"] == "queued"
    spool.ctl("resume")
    spool.when(job, state="running", attempt=2)
    assert not future.done() and spool.status(dependant)["state"] == "queued"
    gate.open()
    future.result(40)
    assert causes(spool, job) == ["preempted", "exit_code"]
    assert spool.final(dependant)["state"] == "completed"


def test_the_value_that_a_function_returns_when_told_to_stop_is_never_its_result(spool):
    def train():
        import time

        from spooler import current

        if current.load_checkpoint():
            return "whole"
        print(os.getpid(), flush=True)
        while not current.stopping:
            time.sleep(0.01)
        current.save_checkpoint("saved")
        return "partial"

    job = spooler.Spool(spool.root, snapshot=False).options(preemptible=True).submit(train)
    spool.pids(job.id)
    preempt(spool, job.id)
    assert job.result(40) == "whole"


def test_a_kill_during_a_preemption_wins(spool, gate, saving):
    job = listening(spool, gate, saving, "--retries", 1)
    preempt(spool, job)
    spool.kill(job)
    saving.open()
    assert spool.final(job).items() >= {"state": "cancelled", "reason_code": "cancelled", "attempt": 1}.items()


def test_a_job_that_is_being_killed_is_not_preempted(spool, gate, saving):
    job = listening(spool, gate, saving)
    spool.kill(job)
    preempt(spool, job)
    assert spool.status(job)["reason_code"] == "stopping"
    saving.open()
    assert spool.final(job).items() >= {"state": "cancelled", "attempt": 1}.items()


def test_a_job_whose_first_process_had_ended_is_completed(spool, gate):
    script = f"(trap '' TERM; {gate.wait}) & echo $$"
    job = spool.submit("--preemptible", "--", "bash", "-c", f"trap '' TERM; {script}")
    first = int(until(lambda: spool.stdout(job)))
    until(lambda: not psutil.pid_exists(first))
    preempt(spool, job)
    gate.open()
    assert spool.final(job).items() >= {"state": "completed", "attempt": 1}.items()


@pytest.mark.parametrize("is_committed", [True, False])
def test_a_preemption_holds_through_a_crash_of_the_daemon(spool, gate, saving, is_committed):
    job = listening(spool, gate, saving)
    if is_committed:
        preempt(spool, job)
        spool.when(job, reason_code="preempted")
    spool.crash()
    if not is_committed:
        with spool.layout.record(Key(job), 1).open("ab") as record:
            record.write(protocol.line(stop=protocol.Stop(30, protocol.PREEMPTED, for_job="999")))
    spool.start()
    assert "job 999" in spool.when(job, state="running", reason_code="preempted")["reason"]
    saving.open()
    spool.when(job, state="running", attempt=2)


def test_a_job_that_gave_way_while_the_daemon_was_down_is_queued_again(spool, gate, saving):
    job = listening(spool, gate, saving)
    (first,) = spool.pids(job)
    preempt(spool, job)
    spool.crash()
    saving.open()
    until(lambda: not is_alive(first))
    spool.start().when(job, state="running", attempt=2)


def test_a_job_whose_launcher_has_died_is_preempted_like_any_other(spool, gate, saving):
    job = listening(spool, gate, saving)
    os.kill(psutil.Process(*spool.pids(job)).ppid(), signal.SIGKILL)
    spool.when(job, reason_code="launcher_died")
    saving.open()
    preempt(spool, job)
    spool.when(job, state="running", attempt=2)


def test_a_preempted_task_runs_again_and_its_sweep_completes(spool, gate):
    code = f"import os, time\nprint(os.getpid(), flush=True)\nwhile not os.path.exists('{gate.path}'): time.sleep(0.01)"
    job = spool.submit("--preemptible", "--array", "0-1", "--", sys.executable, "-c", code)
    task = spool.when(Key(job, 1), state="running")
    until(lambda: text_of(spool.folder(task) / "stdout.log"))
    preempt(spool, f"{job}.1")
    spool.when(Key(job, 1), state="running", attempt=2)
    gate.open()
    assert spool.final(job).items() >= {"state": "completed", "tasks": {"completed": 2}}.items()


def test_a_job_that_ignores_the_order_and_finishes_is_completed(spool, gate):
    # A shell will not do, since it blocks TERM as it forks, and a signal that is blocked may be noticed.
    code = "import os, signal, time\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\nprint(os.getpid())\n"
    code += f"while not os.path.exists('{gate.path}'): time.sleep(0.01)"
    job = spool.submit("--preemptible", "--", sys.executable, "-c", code)
    spool.pids(job)
    preempt(spool, job)
    gate.open()
    assert spool.final(job).items() >= {"state": "completed", "attempt": 1}.items()


def test_a_function_that_had_returned_runs_its_exit_handlers_and_is_completed(spool, gate):
    wait = gate.function

    def finish():
        import atexit

        atexit.register(lambda: print(os.getpid(), flush=True) or wait())
        return "whole"

    job = spooler.Spool(spool.root, snapshot=False).options(preemptible=True).submit(finish)
    spool.pids(job.id)
    preempt(spool, job.id)
    gate.open()
    assert (job.result(40), job.status()["attempt"]) == ("whole", 1)
