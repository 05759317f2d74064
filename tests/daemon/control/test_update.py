"""``spoolctl update`` on jobs that wait. ``running/test_time_limit.py`` has the jobs that run."""

import json
import os

import pytest

import spooler
from harness import Gate, until, write
from spooler.model.target import Key

M = 1 << 20


@pytest.fixture
def paused(spool):
    spool.ask("pause", reason="")
    return spool


def updates(spool, job):
    return [entry["reason"] for entry in spool.ask("history", job=str(job))["entries"] if entry["event"] == "update"]


def rebuild(spool):
    spool.end()
    spool.layout.ledger.unlink()
    return spool.start()


def test_job_runs_with_its_new_resources_under_its_id_and_in_its_place(paused):
    order = paused.scratch / "order"
    jobs = [paused.submit("--cpus", n, "--command", f"echo $SPOOL_JOB_ID >> {order}") for n in (2, 1, 2)]
    before = paused.status(2)
    said = paused.ctl("update", 2, "--cpus", 2, "--mem", "200M", "--time", "1h").stdout
    assert said == "job 2 (echo): cpus from 1 to 2, mem from none to 200M, time from none to 1h\n"
    after = paused.status(2)
    assert after["request"] == {"cpus": 2, "mem": 200 * M, "gpus": 0, "time": 3600}
    assert after == paused.on_disk(after) == before | {"request": after["request"], "updated": after["updated"]}
    assert sorted(after["updated"]) == ["cpus", "mem", "time"]
    paused.ask("resume")
    assert [len(paused.final(job)["allocation"]["cpus"]) for job in jobs] == [min(2, len(os.sched_getaffinity(0)))] * 3
    assert order.read_text().split() == ["1", "2", "3"]
    assert updates(paused, 2) == [said.partition(": ")[2].strip()]
    assert "cpus from 1 to 2" in paused.ctl("status", 2).stdout.partition("\nupdated    by ")[2]


def test_smaller_request_or_higher_priority_takes_effect_at_once(spool, gate):
    spool.when(spool.submit("--command", gate.wait), state="running")
    first, second = (spool.submit("--cpus", 2, "--", "true") for _ in range(2))
    spool.when(second, reason_code="cpus")
    spool.ctl("update", second, "--cpus", 1)
    assert spool.status(second)["reason_code"] == "reserved"
    spool.ctl("update", second, "--priority", 1)
    assert (spool.final(second)["state"], spool.status(first)["state"]) == ("completed", "queued")


def test_held_job_stays_held_and_one_that_backs_off_goes_on_doing_so_until_it_gets_a_begin(idle):
    spool = idle.configure(top='retry_backoff = "9m"').start()
    held, flaky = spool.submit("--hold", "--", "true"), spool.submit("--retries", 1, "--", "false")
    before = [spool.status(held), spool.when(flaky, reason_code="backoff")]
    spool.ctl("update", held, flaky, "--priority", 3)
    for job in before:
        assert spool.status(job["id"]) | {"updated": 0} == job | {"priority": 3, "updated": 0}
    spool.ctl("update", flaky, "--begin", "now")
    assert spool.final(flaky)["attempt"] == 2


def test_begin_can_be_set_moved_and_taken_away(paused):
    jobs = [paused.submit("--", "true") for _ in range(3)]
    paused.ctl("update", *jobs, "--begin", "2099-01-05T08:00", env={"TZ": "JST-9"})
    paused.ask("resume")
    paused.when(1, reason_code="begin", begin="2099-01-04T23:00:00.000Z")
    paused.ctl("update", 1, "--begin", "+1s")
    paused.ctl("update", 2, "--begin", "none")
    assert (moved := paused.final(1))["started"] >= moved["begin"]
    assert (paused.final(2)["state"], paused.status(3)["reason_code"]) == ("completed", "begin")


def test_shorter_limit_lets_a_job_start_before_a_maintenance_window(spool):
    spool.ctl("pause", "--at", "+1h")
    spool.when(job := spool.submit("--", "true"), reason_code="maintenance")
    spool.ctl("update", job, "--time", "10m")
    assert spool.final(job)["state"] == "completed"


def test_default_cpus_follow_the_cards_and_chosen_ones_do_not(idle, driver):
    idle.start().ask("pause", reason="")
    default, chosen = idle.submit("--", "true"), idle.submit("--cpus", 1, "--", "true")

    def after(*words):
        idle.ctl("update", default, chosen, *words)
        return [tuple(map(idle.status(job)["request"].get, ("cpus", "gpus", "gpu_mem"))) for job in (default, chosen)]

    assert after("--gpus", 2) == [(4, 2, None), (1, 2, None)]
    assert after("--gpus", 1, "--gpu-mem", "100M") == [(1, 1, 100 * M)] * 2
    assert after("--GPU_mem=none") == [(2, 1, None), (1, 1, None)]
    assert after("--gpu-mem", "100M", "--cpus", 3) == [(3, 1, 100 * M)] * 2
    assert after("--gpus", 0) == [(3, 0, None)] * 2


def test_slurm_script_is_told_its_new_resources(paused):
    text = "#SBATCH -c 1 --mem 100\necho $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE $SLURM_JOB_NAME"
    job = paused.submit(write(paused.scratch / "job.sh", text))
    paused.ctl("update", job, "--cpus", 2, "--mem", "200M", "--name", "new")
    paused.ask("resume")
    assert paused.stdout(paused.final(job)) == "2 200 new\n"


REFUSALS = {
    "1 --cpus 3": "job 1 cannot be updated: asks for 3 CPUs, and the spool has 2",
    "1 --gpus 9": "asks for 9 GPUs",
    "1 --mem 2G": "asks for 2G of memory, and a job may have 1G",
    "1 --time 3h": "asks for 3h, and a job may have 2h; an admin can give more to a job or a task once it runs",
    "1 --time +1m": "asks for 2h1m, and a job may have 2h",
    "1 --time -2h": "job 1 has a time limit of 2h, which cannot be changed by that much",
    "1 --time +90": 'time = "+90" is not a change of the limit',
    "1 --mem 8": 'mem = "8" has no unit',
    "1 --gpus 0 --gpu-mem 1G": "gpu_mem is given, but gpus is 0",
    "1 --begin soon": 'begin = "soon" is not a time',
    "1 --array %2": "job 1 is not a sweep",
    "2 --array 0-9": "a sweep's tasks cannot be changed",
    "2.0 --array %1": "job 2.0 is a task, so its array is that of its sweep",
    "1 2.0 --name new": "job 2.0 is a task, so its name is that of its sweep",
    "1 3 --priority 1": "job 3 was cancelled, and only a job that waits or runs can be updated",
    "1 99 --priority 1": "99",
    "1 half --priority 1": "the drop half has not been accepted yet",
    "1 --retries 2": "retries cannot be changed, so submit the job anew",
    "1 --hold": "use spoolctl hold",
    "1 --name lr-* --priority 1": "with a JOB, --name is its new name",
    "--mine --name new": "without a JOB, --name selects jobs",
    "1": "nothing to change",
}


def test_what_cannot_be_changed_is_refused_with_the_cause_and_nothing_changes(idle):
    idle.configure(rest='[users]\nmax_time = "2h"\nmax_mem = "1G"').start().ask("pause", reason="")
    idle.submit("--", "true"), idle.submit("--array", "0-1", "--", "true"), idle.kill(idle.submit("--", "true"))
    write(idle.inbox / "half", {"data": ""})
    until(lambda: len(idle.jobs()) == 4)
    before = idle.jobs()[:3]
    for words, message in REFUSALS.items():
        assert message in idle.ctl("update", *words.split(), code=1).stderr, words
    assert idle.jobs()[:3] == before
    assert "name a JOB" in idle.ctl("update", "--cpus", 1, code=2).stderr


def test_name_that_several_live_jobs_have_is_refused(paused):
    jobs = [paused.submit("--name", "fit", "--time", "1h", "--", "true") for _ in range(2)]
    assert '2 live jobs are named "fit" (1, 2); update' in paused.ctl("update", "fit", "--time", "+1h", code=1).stderr
    assert not any(updates(paused, job) for job in jobs)


def test_selectors_take_the_jobs_that_the_change_is_for(spool, gate):
    spool.when(spool.submit("--name", "lr-0", "--time", "1h", "--command", gate.wait), state="running")
    for name in ("lr-1", "other"):
        spool.submit("--hold", "--name", name, "--", "true")
    assert spool.ctl("update", "--name", "lr-*", "--priority", 5).stdout == "job 2 (lr-1): priority from 0 to 5\n"
    some = spool.ctl("update", "--name", "lr-*", "--time", "+1h", code=1)
    assert some.stdout == "job 1 (lr-0): time from 1h to 2h\n"
    assert "not updated: job 2 has no time limit to change by an amount" in some.stderr
    assert "job 1 is running" in spool.ctl("update", "--state", "running", "--cpus", 2, code=1).stderr
    assert "no job matches" in spool.ctl("update", "--name", "x*", "--cpus", 2).stderr


def test_renamed_job_has_its_folder_its_link_and_its_directory_under_the_new_name(paused):
    old = paused.folder(paused.when(paused.drop("job.sh", "#SPOOL --name old\npwd"), state="queued"))
    paused.ctl("update", "old", "--name", "between")
    assert paused.ctl("update", 1, "--name", "a/b").stdout == 'job 1 (a/b): name from "between" to "a/b"\n'
    new = old.with_name("a_b@1")
    assert sorted(name for name in os.listdir(paused.outbox) if name[0] != ".") == ["a_b", "a_b@1"]
    assert "old" in paused.ctl("status", "old", code=1).stderr
    paused.ask("resume")
    assert paused.stdout(done := paused.final("a/b")) == f"{new}\n"
    assert json.loads((paused.outbox / "a_b/status.json").read_text()) == done
    assert (done["cwd"], done["renamed_from"]) == (str(new), "between")


def test_rename_is_refused_where_the_folder_cannot_follow(paused):
    job, sweep = paused.submit("--", "true"), paused.submit("--array", "0-1", "--", "true")
    (paused.outbox / "taken@1").mkdir()
    assert "taken@1 is in the way" in paused.ctl("update", job, "--name", "taken", code=1).stderr
    paused.ctl("hold", f"{sweep}.1")
    assert "can no longer be renamed" in paused.ctl("update", sweep, "--name", "new", code=1).stderr


def test_link_of_the_old_name_goes_back_to_the_newest_job_that_has_it(paused):
    jobs = [paused.submit("--name", "fit", "--", "true") for _ in range(3)]
    paused.ctl("update", jobs[2], "--name", "other")
    assert os.readlink(paused.outbox / "fit") == "fit@2"


@pytest.mark.parametrize("entry", ["fit", "fit@1"])
def test_job_is_not_renamed_while_another_has_the_path_of_its_folder(paused, entry):
    job = paused.submit("--name", "fit", "--", "true")
    reader = paused.submit("--after", job, "--", "cat", paused.outbox / entry / "stdout.log")
    assert "since job 2 has the path of its folder" in paused.ctl("update", job, "--name", "new", code=1).stderr
    paused.kill(reader)
    paused.ctl("update", job, "--name", "new")


@pytest.mark.parametrize("loses_ledger", [False, True])
def test_crash_in_the_middle_of_a_rename_loses_no_job(paused, loses_ledger):
    job = paused.submit("--name", "old", "--", "echo", "ran")
    paused.ctl("update", job, "--name", "new")
    paused.crash()
    (paused.outbox / "new@1").rename(paused.outbox / "old@1")
    if loses_ledger:
        paused.layout.ledger.unlink(), paused.layout.ledger_log.unlink()
    paused.start().ask("resume")
    assert paused.stdout(done := paused.final(job)) == "ran\n"
    assert done["name"] == ("old" if loses_ledger else "new")


def test_futures_can_update_and_still_find_a_renamed_jobs_files(paused, executor):
    job, sweep = executor.options(mem="1G").submit(pow, 2, 3), executor.sweep(round, number=[1.2, 2.8])
    follower, task = executor.submit(str, job), sweep.tasks[1]
    job.update(name="power", mem=None, time="1h")
    job.update(time="+1h")
    paused.ctl("update", sweep.id, "--name", "grid", "--array", "%1")
    assert (job.dir.name, job.status()["request"]) == ("power@1", {"cpus": 1, "mem": None, "gpus": 0, "time": 7200})
    assert task.inputs == {"number": 2.8}
    with pytest.raises(spooler.SpoolError, match="asks for 3 CPUs"):
        job.update(cpus=3)
    with pytest.raises(spooler.SpoolError, match="env cannot be changed"):
        job.update(env={"A": "b"})
    paused.ask("resume")
    assert (follower.result(), [value for _, value in sweep.result()]) == ("8", [1, 3])


def test_width_of_a_running_sweep_can_be_set_raised_and_lifted(idle):
    gates = [Gate(idle.scratch / f"gate{number}") for number in range(7)]
    wait = f"until [ -e {idle.scratch}/gate{{task}} ]; do sleep 0.02; done"
    sweep = idle.configure(cpus=3).start().submit("--array", "0-6", "--command", wait)
    idle.when(sweep, tasks={"running": 3, "queued": 4})
    assert idle.ctl("update", sweep, "--array", "%1").stdout.endswith(": array from none to %1\n")
    gates[0].open(), gates[1].open()
    idle.when(sweep, tasks={"running": 1, "queued": 4, "completed": 2})
    idle.crash()
    idle.start().when(Key(sweep, 3), reason="waiting at its limit of 1 at once")
    idle.ctl("update", sweep, "--array", "%2")
    assert idle.status(sweep)["tasks"] == {"running": 2, "queued": 3, "completed": 2}
    idle.ctl("update", sweep, "--array", "none")
    assert idle.status(sweep)["tasks"] == {"running": 3, "queued": 2, "completed": 2}


def test_sweeps_update_reaches_each_task_now_or_at_its_next_attempt(idle, gate):
    line = f'[ {{task}} != 0 ] && {{ {gate.wait}; [ {{task}} != 1 ]; }} || [ "$SPOOL_ATTEMPT" -gt 1 ]'
    sweep = idle.start().submit("--array", "0-4%1", "--mem", "100M", "--time", "1h", "--command", line)
    idle.when(Key(sweep, 1), state="running")
    idle.ctl("hold", f"{sweep}.2")
    idle.ctl("update", f"{sweep}.3", "--time", "5h")

    def requests():
        return [(task["request"]["mem"] // M, task["request"]["time"] / 3600) for task in idle.tasks(sweep)]

    said = idle.ctl("update", sweep, f"{sweep}.3", "--mem", "200M", "--time", "+1h").stderr
    assert "has 1 running task, whose mem will change only for a further attempt" in said
    assert requests() == [(100, 1), (100, 2), (200, 2), (200, 6), (200, 2)]
    assert [len(updates(idle, job)) for job in (sweep, f"{sweep}.4")] == [1, 1]
    assert idle.status(Key(sweep, 2))["state"] == "held"
    gate.open()
    idle.ctl("release", sweep)
    assert idle.final(sweep)["tasks"] == {"completed": 3, "failed": 2}
    idle.ctl("retry", f"{sweep}.0", "--mem", "300M")
    idle.ctl("retry", f"{sweep}.1")
    assert idle.final(sweep)["state"] == "completed"
    assert requests() == [(300, 2), (200, 2), (200, 2), (200, 6), (200, 2)]


def test_retries_keep_an_update(idle):
    idle.configure(top="retry_backoff = 0").start()
    job = idle.submit("--hold", "--retries", 1, "--", "false")
    idle.ctl("update", job, "--cpus", 2, "--time", "1h", "--priority", 4, "--name", "new")
    updated = idle.status(job)
    idle.ctl("release", job)
    idle.when(job, attempt=2, state="failed")
    idle.ctl("retry", job)
    last = idle.when(job, attempt=4, state="failed")
    assert [last[key] for key in ("request", "priority", "name")] == [updated["request"], 4, "new"]


def test_updates_outlast_a_crash_and_the_ledger(paused):
    job = paused.submit("--mem", "1G", "--time", "1h", "--", "true")
    sweep = paused.submit("--array", "0-9%4", "--", "true")
    grid = paused.submit("--param", "a=1,2", "--array", "%1", "--", "echo", "{a}")
    paused.ctl("update", job, "--cpus", 2, "--mem", "none", "--time", "+1h", "--priority", -2, "--name", "new")
    paused.ctl("update", sweep, "--array", "%2", "--begin", "+1d", "--name", "renamed")
    paused.ctl("update", grid, "--array", "none")
    before = paused.jobs()
    paused.crash()
    assert paused.start().jobs() == before
    assert rebuild(paused).jobs() == before


def test_forged_update_in_a_folder_gets_no_more_than_a_submit_would(paused):
    for forged in ({"request": {"cpus": 99, "mem": None, "gpus": 0, "time": None}}, {"priority": "high"}):
        path = paused.folder(paused.submit("--", "true")) / "status.json"
        updated = {"updated": {"cpus": "", "priority": ""}}
        path.write_text(json.dumps(json.loads(path.read_text()) | forged | updated))
    too_large, invalid = rebuild(paused).jobs()
    assert (too_large["state"], too_large["reason_code"]) == ("rejected", "too_large")
    assert (invalid["state"], invalid["priority"]) == ("queued", 0)
