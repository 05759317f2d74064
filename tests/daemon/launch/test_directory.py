"""A job's directory: placeholders in ``cwd``, and the status field that shows it."""

import json
from pathlib import Path

import pytest

from harness import until
from spooler.model.status import Status, incomplete


def folders(where, *names):
    for name in names:
        (where / name).mkdir(parents=True)
    return [str(where / name) for name in names]


def ran_in(spool, job):
    """The directories that a sweep's tasks printed, which their statuses must show too."""
    sweep = spool.final(job)
    assert sweep["state"] == "completed", spool.tasks(sweep["id"])
    tasks = spool.tasks(sweep["id"])
    printed = [spool.stdout(task).removesuffix("\n") for task in tasks]
    assert [task["cwd"] for task in tasks] == printed
    return printed


def test_each_task_of_an_array_runs_in_its_own_directory(spool, tmp_path):
    made = folders(tmp_path, "case0", "case1")
    job = spool.submit("--array", "0-1", "--cwd", "case{task}", "pwd")
    assert ran_in(spool, job) == made
    assert spool.status(job)["cwd"] == f"{tmp_path}/case{{task}}"


def test_parameter_in_cwd_counts_as_used(spool, tmp_path):
    made = folders(tmp_path, "lr 1", "lr $x")
    job = spool.submit("--param", "lr=1,$x", "--cwd", "lr {lr}", "pwd")
    assert (ran_in(spool, job), spool.status(job)["notes"]) == (made, [])


def test_line_in_cwd_is_not_appended_and_may_be_absolute(spool, tmp_path):
    made = folders(tmp_path, "a", "b")
    job = spool.submit("--each", "-", "--cwd", "{}", "--command", "echo $PWD", input=f"a\n{made[1]}\n")
    assert ran_in(spool, job) == made


def test_dropped_script_has_placeholders_in_cwd(spool):
    made = folders(spool.home, "case0", "case1")
    assert ran_in(spool, spool.drop("job.sh", "#SPOOL --array 0-1 --cwd ~/case{task}\npwd")) == made


def test_task_can_run_in_its_own_folder(spool):
    job = spool.submit("--array", "0-1", "--cwd", "{dir}", "pwd")
    assert ran_in(spool, job) == [str(spool.folder(task)) for task in spool.tasks(job)]


def test_calls_of_a_sweep_have_placeholders_in_cwd(executor, tmp_path):
    made = folders(tmp_path, "case0", "case1")
    assert list(executor.options(cwd=f"{tmp_path}/case{{task}}").map(lambda _: str(Path.cwd()), "ab")) == made


def test_directory_named_after_the_id_is_made_and_no_other(spool, tmp_path):
    job = spool.final(spool.submit("--cwd", "runs/{id}", "pwd"))
    assert spool.stdout(job).strip() == job["cwd"] == f"{tmp_path}/runs/{job['id']}"
    sweep = spool.final(spool.submit("--array", "0", "--cwd", "case{task}", "pwd"))
    assert spool.tasks(sweep["id"])[0]["reason_code"] == "bad_cwd"


def test_placeholder_that_nothing_fills_is_noted(spool):
    said = spool.ctl("submit", "--array", "0", "--cwd", "{lr}", "pwd").stderr
    assert "{lr} in cwd is not filled in; this job has {id}, {task}, {dir}" in said


def test_folder_with_braces_in_its_name_is_taken_as_it_is(spool, tmp_path):
    here, below = folders(tmp_path, "{id}{}", "{id}{}/case0")
    for job in (spool.submit("pwd", cwd=here), spool.submit("--cwd", "{id}{}", "pwd")):
        assert spool.stdout(spool.final(job)) == f"{here}\n"
    assert spool.stdout(spool.run("job.toml", f'command = "pwd"\ncwd = "{here}"')) == f"{here}\n"
    assert ran_in(spool, spool.submit("--array", "0", "--cwd", "case{task}", "pwd", cwd=here)) == [below]
    sweep = spool.final(spool.submit("--each", "-", "echo", cwd=here, input="appended\n"))
    assert spool.stdout(spool.tasks(sweep["id"])[0]) == "appended\n"


def test_status_shows_the_directory(spool, tmp_path):
    job = spool.final(spool.submit("true"))
    assert f"\ndirectory  {tmp_path}\n" in spool.ctl("status", job["id"]).stdout
    assert json.loads(spool.ctl("status", "--json", job["id"]).stdout)[0]["cwd"] == str(tmp_path)
    assert until(lambda: spool.on_disk(job))["cwd"] == str(tmp_path)
    dropped = spool.run("job.sh", "true")
    assert dropped["cwd"] == str(spool.folder(dropped))


@pytest.mark.parametrize("ledger", ["whole", "lost"])
def test_directories_outlive_the_daemon(spool, tmp_path, ledger):
    made = folders(tmp_path, "case0", "case1")
    ended = spool.final(spool.submit("true"))
    spool.ask("pause", reason="")
    sweep = spool.submit("--array", "0-1", "--cwd", "case{task}", "pwd")
    spool.end()
    if ledger == "lost":
        spool.layout.ledger.unlink()
    assert spool.start().status(ended["id"])["cwd"] == str(tmp_path)
    assert [task["cwd"] for task in spool.tasks(sweep)] == made
    spool.ask("resume")
    assert ran_in(spool, sweep) == made


def test_other_users_do_not_see_the_directory(shared):
    alice, bob = shared.start().user("alice"), shared.user("bob")
    job = alice.submit("--array", "0-1", "--cwd", "{id}/{task}", "pwd")
    made = ran_in(alice, job)
    assert made == [f"{alice.home}/{job}/{task}" for task in (0, 1)]
    assert Path(made[0]).stat().st_uid == alice.uid
    assert str(alice.home) not in json.dumps([bob.status(job), bob.jobs()])


def test_jobs_share_one_copy_of_a_directory_and_old_rows_have_none():
    row = incomplete("drop", "ada", "arriving", "")._replace(cwd="/home/ada/project").pack()
    assert Status.unpack(json.loads(row)).cwd is Status.unpack(json.loads(row)).cwd
    assert Status.unpack(json.loads(row)[: Status._fields.index("dask") + 1]).cwd is None
