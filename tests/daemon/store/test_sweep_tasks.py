import json
import sys

import pytest

from harness import until
from spooler.model.errors import SpoolError
from spooler.model.target import Key


def sweep(spool, command, options):
    name = spool.drop("sweep.toml", f"command = {json.dumps(command)}\n{options}")
    return until(lambda: spool.status(name)["id"])


def states(spool, job):
    return [task["state"] for task in spool.tasks(job)]


def retry(spool, *jobs, failed=False, **limits):
    return spool.ask("retry", jobs=list(map(str, jobs)), failed=failed, limits=limits)


def test_each_task_has_its_own_folder_status_and_variables(spool):
    job = sweep(spool, "echo $SPOOL_JOB_ID $SPOOL_TASK_ID {id} {task} {dir} $PWD", 'array = "7,2001"')
    ended, top = spool.final(job), spool.folder(job)
    assert (ended["state"], ended["tasks"]) == ("completed", {"completed": 2})
    assert spool.on_disk(ended) == ended
    for number, folder in ((7, top / "tasks/0/7"), (2001, top / "tasks/2/2001")):
        assert (folder / "stdout.log").read_text() == f"{job} {number} {job} {number} {folder} {top}\n"
        assert json.loads((folder / "status.json").read_text()) == spool.status(Key(job, number))
    assert [listed["id"] for listed in spool.jobs()] == [job]
    with pytest.raises(SpoolError, match=r"there is no task 1\.8"):
        spool.status(Key(job, 8))


def test_failure_or_crash_spares_the_rest_and_retry_failed_reruns_just_those(spool, gate):
    line = f"echo >> runs; [ -e {gate.path} ] || case {{task}} in 1) exit 3;; 2) kill -9 $$;; esac"
    job = sweep(spool, line, 'array = "0-3"')
    dependent = spool.submit("--after", job, "--", "true")
    assert spool.final(job)["reason"] == "2 of 4 tasks did not complete: 2 failed"
    assert spool.final(dependent)["reason_code"] == "dependency"
    gate.open()
    spool.ctl("retry", "--failed", job)
    assert (spool.final(dependent)["state"], spool.status(job)["tasks"]) == ("completed", {"completed": 4})
    assert [task["attempt"] for task in spool.tasks(job)] == [1, 2, 2, 1]
    assert len((spool.folder(job) / "runs").read_text()) == 6
    assert json.loads((spool.folder(Key(job, 1)) / "attempts/1/status.json").read_text())["exit_code"] == 3


def test_limits_and_retries_hold_for_each_task(spool):
    spool.configure(top='retry_backoff = "10ms"').reload()
    job = sweep(spool, "[ {task} = 0 ] || sleep 60", 'array = "0-1"\ntime = "1s"\nretries = 1')
    assert spool.final(job)["tasks"] == {"completed": 1, "timeout": 1}
    assert [task["attempt"] for task in spool.tasks(job)] == [1, 2]
    retry(spool, job, failed=True, time="1h")
    assert spool.when(Key(job, 1), state="running")["request"]["time"] == 3600


def test_limit_on_tasks_at_once_lets_later_jobs_pass(spool, gate):
    job = sweep(spool, gate.wait, 'array = "0-2%1"')
    spool.when(Key(job, 1), reason_code="at_once")
    assert spool.run("later.sh", "true")["state"] == "completed"
    assert states(spool, job) == ["running", "queued", "queued"]
    gate.open()
    spool.final(job)
    first, second, third = spool.tasks(job)
    assert first["ended"] <= second["started"] <= second["ended"] <= third["started"]


def test_million_tasks_have_no_folder_until_they_start_and_end_in_one_kill(spool, gate):
    job = sweep(spool, gate.wait, 'array = "0-999999"')
    spool.when(job, tasks={"queued": 999_998, "running": 2})
    dependent = spool.submit("--after-any", f"{job}.999999", "--", "true")
    spool.kill(job, grace=0)
    assert spool.final(job)["tasks"] == {"cancelled": 1_000_000}
    assert spool.status(Key(job, 999_999))["state"] == "cancelled"
    assert sorted(path.name for path in spool.folder(job).glob("tasks/*/*")) == ["0", "1"]
    assert spool.final(dependent)["state"] == "completed"


def test_tasks_can_be_killed_held_and_resumed_one_by_one_and_through_a_crash(spool, gate):
    job = sweep(spool, f"echo {{task}} >> runs; {gate.wait}", 'array = "0-5"')
    until(lambda: (runs := spool.folder(job) / "runs").exists() and len(runs.read_text().split()) == 2)
    spool.kill(Key(job, 4))
    spool.ask("hold", jobs=[str(job)])
    spool.crash()
    spool.start()
    assert states(spool, job) == ["running", "running", "held", "held", "cancelled", "held"]
    spool.crash()
    gate.open()
    assert spool.start().when(job, state="held")["tasks"] == {"held": 3, "completed": 2, "cancelled": 1}
    spool.ask("release", jobs=[str(job)])
    assert spool.final(job)["reason"] == "1 of 6 tasks did not complete: 1 cancelled"
    assert not spool.folder(Key(job, 4)).exists()
    retry(spool, job)
    assert spool.final(job)["state"] == "completed"
    assert sorted((spool.folder(job) / "runs").read_text().split()) == list("012345")
    retry(spool, job)
    assert spool.final(job)["attempt"] == 3
    assert len((spool.folder(job) / "runs").read_text().split()) == 12


def test_sweep_waits_for_its_dependency_and_comes_back_with_it(spool, gate):
    first = spool.submit("--command", f"[ -e {gate.path} ]")
    job = sweep(spool, "true", f'array = "0-2"\nafter = {first}')
    assert (spool.final(job)["reason_code"], spool.status(job)["tasks"]) == ("dependency", {"cancelled": 3})
    gate.open()
    retry(spool, first)
    assert spool.final(job)["tasks"] == {"completed": 3}
    spool.ctl("clean", "--yes")
    assert not list(spool.outbox.glob("*@*"))


def test_script_gets_its_line_as_an_argument_and_its_parameters_as_variables(spool, tmp_path):
    (tmp_path / "list").write_bytes(b"a b\r\n\r\n\xff\r\n")
    (tmp_path / "run.sh").write_text('#SPOOL --param n=1 --output {n}-{task}.out\necho "$#:$1:$SPOOL_PARAM_n"')
    spool.ask("pause", reason="")
    job = spool.submit("--each", "list", "run.sh")
    (tmp_path / "list").unlink()
    spool.ask("resume")
    spool.final(job)
    assert [(tmp_path / f"1-{task}.out").read_bytes() for task in (0, 1)] == [b"1:a b:1\n", b"1:\xff:1\n"]


def test_slurm_array_runs_with_slurms_variables(spool):
    script = "#SBATCH --array=2-4:2%1 -o out-%A_%a\necho $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID ${SLURM_NTASKS-no}"
    ended = spool.run("array.sh", script)
    assert [(spool.folder(ended) / f"out-1_{task}").read_text() for task in (2, 4)] == ["1 2 no\n", "1 4 no\n"]
    assert "SLURM" not in spool.stdout(spool.run("plain.sh", "env"))


def test_sweep_that_cannot_run_is_rejected_with_the_cause(spool):
    for options, cause in (
        ('array = "%2"', "there is none"),
        ('array = "0-1"\nparam = "a=1"', "would both number"),
        ('each = "list"', "is not in the drop"),
        ('each = "/dev/null"', "not a regular file"),
        ("chunksize = 5", "for Python functions"),
        ('array = "0-1"\ncpus = 99', "99 CPUs"),
    ):
        ended = spool.final(sweep(spool, "true", options))
        assert (ended["state"], cause in ended["reason"], "tasks" in ended) == ("rejected", True, False)
    for command, cause in (
        ("echo # comment", "write {} where it goes"),
        (["fish", "-c", "echo {}"], "safely for fish"),
    ):
        ended = spool.run("each", {"job.toml": f"command = {json.dumps(command)}\neach = 'list'", "list": "a"})
        assert (ended["state"], cause in ended["reason"]) == ("rejected", True)


def test_status_files_stop_saying_failed_before_a_retry_returns(spool, gate):
    line = f"[ $SPOOL_ATTEMPT = 2 ] && {gate.wait}"
    job, many = spool.submit("--command", line), sweep(spool, line, 'array = "0"')
    ended = [spool.final(job), spool.final(many), spool.status(Key(many, 0))]
    retry(spool, job, many)
    assert {spool.on_disk(status)["state"] for status in ended} <= {"queued", "running"}


def test_long_command_is_not_kept_again_for_each_task(spool):
    sweep = spool.run("long.toml", f'command = ["true", "{"x" * 3000}"]\narray = "0-1"')
    assert (sweep["state"], len(sweep["command"][1])) == ("completed", 3000)
    assert [task["command"] for task in spool.tasks(sweep["id"])] == [None, None]


def test_list_of_too_many_lines_is_rejected(spool):
    sweep = spool.run("many", {"job.toml": 'command = "echo {}"\neach = "list"', "list": "a\n" * 2_000_001})
    assert "more than 2000000 lines" in sweep["reason"]


def test_slurm_script_has_none_of_its_submitters_slurm_variables(spool):
    (spool.scratch / "q.sh").write_text("#!/bin/bash\n#SBATCH -c 1\nenv")
    found = spool.stdout(spool.final(spool.submit("q.sh", env={"SLURM_NTASKS": "4"})))
    assert "SLURM_JOB_ID=1\n" in found and "SLURM_NTASKS=" not in found


def test_sweep_does_not_end_while_its_retry_is_still_queueing_tasks(idle):
    """This daemon pauses after each task, for longer than a task takes."""
    slow = "from spooler.daemon import turns; turns._TURN, turns.PAUSE = 0, 0.1"
    run = "import runpy; runpy.run_module('spooler.daemon', {}, '__main__')"
    spool = idle.start([sys.executable, "-c", f"{slow}; {run}"])
    spool.final(job := sweep(spool, "true", 'array = "0-2"'))
    retry(spool, job)
    assert (spool.final(job)["tasks"], spool.status(job)["attempt"]) == ({"completed": 3}, 2)
