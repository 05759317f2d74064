"""What a user does with one job, from its submit to its end. Each returns the final state, or False for no job."""

import pickle
import time

import cloudpickle
import pytest

from faults.interposer import Fault
from harness import bundle, text_of, write
from spooler.executor.system import output_span
from spooler.model.errors import SpoolError


def command(trial):
    trial.submit(
        trial.rig.spoolctl, "submit", "--name", trial.name, "--", "sh", "-c", trial.witness.command(trial.name)
    )
    return trial.is_submitted and trial.final()["state"]


def python_map(trial):
    function = write(trial.rig.scratch / "function", cloudpickle.dumps(trial.witness.function(trial.name)))
    program = f"""if True:
        import os, pickle, sys, spooler
        spooler.Spool().options(name="{trial.name}").map(pickle.load(open(sys.argv[1], "rb")), range(2))
        os._exit(0)"""
    trial.submit(trial.rig.interpreter, "-c", program, function)
    return trial.is_submitted and trial.final()["state"]


def automatic_chunks(trial):
    """Its tasks make two, two and one of the calls, and a fourth is skipped. A retry makes up for any one crash."""

    def end_of_the_chunk(_, made):
        if made == 2:
            time.monotonic = lambda real=time.monotonic: real() + 3600

    function = write(
        trial.rig.scratch / "function", cloudpickle.dumps(trial.witness.call(trial.name, end_of_the_chunk))
    )
    program = f"""if True:
        import os, pickle, sys, spooler
        spool = spooler.Spool().options(name="{trial.name}", array="%1", retries=1)
        spool.map(pickle.load(open(sys.argv[1], "rb")), range(5), chunksize="auto")
        os._exit(0)"""
    trial.submit(trial.rig.interpreter, "-c", program, function)
    if not trial.is_submitted:
        return False
    status = trial.final()
    trial.wait(lambda: trial.promises.check_calls(status, 5) or True)
    assert status["state"] == "completed" or trial.fault is Fault.broken, status
    return status["state"]


def copied_script(trial):
    with trial.owner.acting():
        write(trial.owner.inbox / trial.name, f"#!/bin/sh\n{trial.witness.command(trial.name, 'echo said')}")
    status, board = trial.final(), trial.rig.board
    assert status["state"] != "completed" or trial.rig.stdout(status) == "said\n"
    commits = board.commits
    trial.rig.skip(30)  # on to the sync of its status.json, which the ledger then notes
    trial.wait(lambda: trial.is_struck or board.commits > commits)
    return status["state"]


def script_with_an_output_file(trial):
    """The file has other text before and after the job's. A reader gets none of it without a warning."""
    with trial.owner.acting():
        log = write(trial.owner.home / f"{trial.name}.log", "before\n")
    trial.promises.script(trial.name, then="echo said", options=f"--output {log}")
    status = trial.final()
    with log.open("a") as file:
        file.write("after\n")
    stdout = str(trial.rig.folder(status) / "stdout.log")
    span = output_span.current(stdout, is_over=True)
    if not (span and span.doubt):
        text = output_span.piece(stdout, 0, 99, is_over=True)[1]
        assert text == b"said\n" if status["state"] == "completed" else b"before" not in text and b"after" not in text
    return status["state"]


def script_that_leaves_a_process(trial):
    trial.promises.script(trial.name, then="setsid sleep 600 &")
    return trial.final()["state"]


def script_with_on_end(trial):
    """The command runs exactly once, unless the status says why it did not."""
    marks = trial.owner.home / f"{trial.name}.ends"
    trial.promises.script(trial.name, options=f"--on-end 'echo ran >> {marks}'")
    trial.final()
    trial.wait(lambda: not trial.rig.ask("load")["notifications"])
    status = trial.final()
    assert text_of(marks) == "ran\n" or (trial.fault is Fault.broken and "on_end was not run" in status["notes"][-1])
    return status["state"]


def function(trial):
    trial.promises.drop(trial.name, bundle(trial.witness.function(trial.name)))
    return trial.final()["state"]


def retried_function(trial):
    files = bundle(trial.witness.function(trial.name, failures=1))
    trial.promises.drop(trial.name, files | {"job.toml": "retries = 1"})
    status = trial.final()
    assert status["attempt"] == 2
    return status["state"]


def sweep(trial):
    trial.promises.script(trial.name, options="--array 0-1%1")
    return trial.final()["state"]


def leased_commands(trial):
    """Task 0 runs by itself, and the others in a lease."""
    trial.promises.script(trial.name, then="echo said", options="--array 0-4%1")
    return _end_of_a_lease(trial)


def leased_calls(trial):
    trial.promises.drop(trial.name, bundle(trial.witness.function(trial.name)) | {"job.toml": 'array = "0-3%1"'})
    return _end_of_a_lease(trial)


def _end_of_a_lease(trial):
    status = trial.final()
    assert trial.fault is Fault.broken or status["tasks"].get("lost", 0) + status["tasks"].get("failed", 0) <= 1
    return status["state"]


def lease_whose_task_is_killed(trial):
    """Task 3 stays in the slot, so that the lease is recalled under it."""
    trial.promises.script(trial.name, then='[ "$SPOOL_TASK_ID" != 3 ] || exec sleep 600', options="--array 0-5%1")
    trial.wait(lambda: trial.status()["ended"] or (trial.name, 3, 1) in trial.witness.runs())
    trial.insist("kill", unless=lambda: trial.status()["ended"], jobs=[trial.name], grace=0)
    status = trial.final()
    assert status["state"] != "cancelled" or status["tasks"] == {"completed": 3, "cancelled": 3}
    return status["state"]


def bad_drop(trial):
    trial.promises.drop(trial.name, {"job.toml": "comand = 1", "result": pickle.dumps(0)})
    status = trial.final()
    assert "comand" in status["reason"]
    return status["state"]


def withdrawn_drop(trial):
    with trial.owner.acting():
        write(trial.owner.inbox / trial.name, {"data": "half of a copy"})
    trial.insist("kill", jobs=[trial.name], grace=None)
    status = trial.final()
    assert status["reason"] == "cancelled before it was accepted"
    with pytest.raises(SpoolError, match="submit it anew"):
        trial.wait(lambda: trial.rig.ask("retry", jobs=[trial.name], failed=False, limits={}))
    return status["state"]


def kill_retry_clean(trial):
    name = trial.promises.script(trial.name, then='[ "$SPOOL_ATTEMPT" = 2 ] || exec sleep 600')
    trial.wait(lambda: trial.status() and trial.witness.has_run(name))
    trial.insist("kill", jobs=[name], grace=0)
    assert trial.final()["state"] == "cancelled"
    trial.insist("retry", unless=lambda: trial.status()["attempt"] == 2, jobs=[name], failed=False, limits={})
    trial.wait(lambda: trial.status()["attempt"] == 2)
    status = trial.final()
    trial.promises.removed.add(name)
    while passed_over := trial.insist("clean", jobs=[[status["id"], status["ended"]]])["passed_over"]:
        assert trial.is_struck and trial.fault.words in passed_over[0], passed_over
    assert not trial.rig.folder(status).exists()
    return status["state"]


def updated_while_waiting(trial):
    name = trial.promises.script(trial.name, then="pwd", options="--begin +1d --time 1h")
    trial.wait(lambda: trial.status()["id"])
    for new in (f"{name}-new", name):  # the promises know it by its first name
        job = str(trial.wait(lambda: trial.rig.status(name))["id"])
        trial.insist("update", jobs=[job], options={"name": new, "time": "2h"})
        assert trial.wait(lambda: trial.rig.status(name))["name"] == new
    trial.insist("update", unless=lambda: "begin" not in trial.status(), jobs=[name], options={"begin": None})
    status = trial.final()
    trial.promises.acknowledged.discard(f"{name}-new")
    assert status["request"]["time"] == 7200
    assert status["state"] != "completed" or trial.rig.stdout(status) == f"{trial.rig.folder(status)}\n"
    return status["state"]


def updated_while_running(trial):
    name = trial.promises.script(trial.name, then="exec sleep 600", options="--time 1h --grace 0")
    trial.wait(lambda: trial.status()["ended"] or trial.witness.has_run(name))
    for limit, seconds in (("2h", 7200), ("1ms", 0.001)):

        def is_moot(seconds=seconds):
            return (status := trial.status())["ended"] or status["request"]["time"] == seconds

        trial.insist("update", unless=is_moot, jobs=[name], options={"time": limit})
    status = trial.final()
    assert status["state"] != "timeout" or status["request"]["time"] == 0.001
    return status["state"]


def job_that_waits_for_maintenance(trial):
    trial.insist("pause_at", start="+1h", seconds=None, reason="")
    trial.promises.script(trial.name)
    assert trial.wait(lambda: (status := trial.status())["reason_code"] == "maintenance" or status["started"]) is True
    trial.insist("resume")
    return trial.final()["state"]


def requeued_after_a_timeout(trial):
    trial.promises.script(trial.name, then="exec sleep 600", options="--time 50ms --grace 0 --requeue 1")
    status = trial.final()
    assert status["state"] == "failed" or (status["attempt"], status["requeues_left"]) == (2, 0)
    return status["state"]


def requeued_after_its_launcher_died(trial):
    trial.promises.script(trial.name, then='[ "$SPOOL_ATTEMPT" = 2 ] || kill -9 $PPID', options="--requeue 1")
    status = trial.final()
    assert status["state"] != "completed" or (status["attempt"], status["requeues_left"]) == (2, 0)
    return status["state"]


def requeued_on_request(trial):
    """Its first attempt exits 0 when it is told to stop, and that is never shown as the job's end."""
    listen = f"trap 'exit 0' TERM; {trial.witness.command(trial.name)}"
    name = trial.promises.drop(trial.name, f'#!/bin/sh\n{listen}\n[ "$SPOOL_ATTEMPT" != 1 ] || {{ sleep 600 & wait; }}')
    trial.wait(lambda: trial.status()["ended"] or trial.witness.has_run(name))

    requests = 0

    def is_moot():
        nonlocal requests
        moot = (status := trial.status())["attempt"] > 1 or status["reason_code"] == "requeued" or status["ended"]
        requests += not moot
        return moot

    trial.insist("requeue", unless=is_moot, jobs=[name])
    status = trial.final()
    if status["state"] == "completed":
        first, *later = (each["reason_code"] for each in status["attempts"])
        # A request whose commit has failed holds all the same, so one that repeats it may reach the next attempt.
        assert first == "requeued" and 1 <= len(later) <= requests and later[-1] == "exit_code", status
    return status["state"]


def slurm_script_with_scratch_whose_launcher_died(trial):
    """Each attempt finds its scratch folder empty, and leaves something in it."""
    fill = 'cd "$SLURM_TMPDIR" && [ -z "$(ls)" ] && mkdir a && touch a/b || exit 9'
    body = trial.witness.command(trial.name, f'{fill}; [ "$SPOOL_ATTEMPT" != 1 ] || kill -9 $PPID')
    trial.promises.drop(trial.name, f"#!/bin/sh\n#SBATCH --requeue\n{body}\n")
    status = trial.final()
    assert status["exit_code"] != 9 and (status["state"] != "completed" or status["attempt"] == 2)
    return status["state"]


def preempted(trial):
    """It exits 0 when it is told to stop, and no final state is shown for that attempt."""
    listen = f"trap 'exit 0' TERM; {trial.witness.command(trial.name)}"
    header = "#!/bin/sh\n#SPOOL --preemptible --cpus 2 --grace 10m"
    trial.promises.drop(trial.name, f'{header}\n{listen}\n[ "$SPOOL_ATTEMPT" != 1 ] || {{ sleep 600 & wait; }}')
    trial.wait(lambda: trial.status()["ended"] or trial.witness.has_run(trial.name))
    other = trial.promises.script(f"{trial.name}-other")
    status = trial.final()
    trial.wait(lambda: trial.rig.status(other)["ended"])
    assert status["state"] != "completed" or status["attempts"][0]["reason_code"] == "preempted"
    return status["state"]
