"""The options ``begin`` and ``hold``, wherever an option can be given."""

import datetime

import spooler
from harness import write
from spooler.model.status import seconds_of
from spooler.model.target import Key

FAR = "2099-01-05T08:00Z"


def delay_of(status):
    return seconds_of(status["begin"]) - seconds_of(status["submitted"])


def test_job_starts_when_its_time_has_come_and_not_before(spool):
    job = spool.final(spool.drop("soon.sh", "#SPOOL --begin +1s\ntrue"))
    assert (job["state"], round(delay_of(job), 2)) == ("completed", 1)
    assert job["started"] >= job["begin"]


def test_job_says_why_it_waits_lets_others_pass_and_waits_through_a_restart_and_a_rebuild(idle):
    idle.env["TZ"] = "UTC"
    job = idle.start().drop("late.toml", 'command = "true"\nbegin = "+2h"\ncpus = 2')
    waiting = idle.when(job, state="queued", reason_code="begin")
    assert waiting["reason"].startswith(f"waiting for its begin time, {waiting['begin'][:16].replace('T', ' ')}")
    assert "\nbegin  " in idle.ctl("status", job).stdout
    for lose_ledger in (False, True):
        idle.end()
        if lose_ledger:
            idle.layout.ledger.unlink()
        assert idle.start().final(idle.submit("--", "true"))["state"] == "completed"
        assert idle.status(job) == waiting


def test_time_is_in_the_submitters_zone_and_a_drops_in_the_daemons(idle):
    idle.env["TZ"] = "UTC"
    idle.start()
    script = write(idle.scratch / "job.sh", "#SBATCH --begin=2099-01-05T08:00\ntrue")
    tokyo = {"TZ": "JST-9"}
    for words in (["--begin", "2099-01-05T08:00", "--", "true"], [script]):
        assert idle.status(idle.submit(*words, env=tokyo))["begin"] == "2099-01-04T23:00:00.000Z"
    assert idle.status(idle.submit("--begin", "22:00", "--", "true", env=tokyo))["begin"][10:] == "T13:00:00.000Z"
    idle.when(idle.drop("job.toml", 'command = "true"\nbegin = 2099-01-05T08:00:00'), begin="2099-01-05T08:00:00.000Z")


def test_begin_and_hold_work_in_every_place(spool):
    executor = spooler.Spool(spool.root, snapshot=False)
    jobs = [
        spool.drop("a.toml", f'command = "true"\nhold = true\nbegin = "{FAR}"'),
        spool.drop("b.sh", "#SPOOL --hold --begin 2099-01-05 08:00 UTC\ntrue"),
        spool.drop("c.sh", "#SBATCH --hold\n#SBATCH --begin=2099-01-05T08:00\ntrue"),
        spool.submit(write(spool.scratch / "d.sh", "#SBATCH -H -b now+1000weeks\ntrue")),
        spool.submit("--hold", "--begin", FAR, "--", "true"),
        executor.options(hold=True, begin=datetime.timedelta(days=9)).submit(abs, -1).id,
    ]
    for job in jobs:
        assert delay_of(spool.when(job, state="held", notes=[])) > 8 * 86400
    spool.ctl("release", *jobs)
    assert [spool.status(job)["reason_code"] for job in jobs] == ["begin"] * len(jobs)


def test_sweep_and_its_tasks_wait_for_its_time(spool):
    sweep = spool.submit("--array", "0-1", "--begin", FAR, "--", "true")
    spool.when(sweep, reason_code="begin")
    assert spool.status(Key(sweep, 1))["reason_code"] == "begin"
    done = spool.final(spool.submit("--array", "0-1", "--begin", "+1s", "--", "true"))
    assert done["tasks"] == {"completed": 2} and done["started"] >= done["begin"]


def test_more_jobs_than_one_turn_takes_all_start_at_their_common_time(spool):
    begin = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=2)
    executor = spooler.Spool(spool.root, snapshot=False).options(command="true", begin=begin)
    jobs = [executor.submit() for _ in range(60)]
    assert [job.result() for job in jobs] == [""] * 60
    assert all(job["started"] >= job["begin"] for job in spool.jobs())


def test_date_in_the_past_starts_at_once_with_a_note(spool):
    done = spool.ctl("submit", "--begin", "2020-01-05T08:00", "--", "true")
    assert "had already passed" in done.stderr
    assert spool.final(int(done.stdout))["state"] == "completed"
