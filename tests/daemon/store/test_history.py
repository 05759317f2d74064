"""Each event is kept in the ledger, and ``status JOB`` shows the attempts and who acted on the job."""

import json
import re
import shutil

import pytest

from harness import until
from spooler.daemon.store.ledger import Ledger
from spooler.model.history import HistoryEntry
from spooler.model.layout import Layout, own_name
from spooler.model.target import Key

BUSY = "i=0; while [ $i -lt 30000 ]; do i=$((i+1)); done"


def history(spool, job):
    return spool.ask("history", job=str(job))["entries"]


def story(spool, job):
    return [(entry["event"], entry["by"], entry["attempt"], entry["state"]) for entry in history(spool, job)]


def attempts(spool, job):
    return json.loads(spool.ctl("status", "--json", job).stdout)[0].get("attempts")


def test_history_has_every_event_with_who_asked_and_outlasts_a_restart_and_clean(spool, gate):
    me = own_name()
    spool.ask("pause", reason="")
    job = spool.submit("--mem", "300M", "--time", "1h", "--", "sh", "-c", f"echo 1; {gate.wait}")
    spool.ctl("hold", job)
    spool.ctl("release", job)
    spool.ask("resume")
    spool.pids(job)
    spool.kill(job)
    killed = spool.final(job)
    gate.open()
    spool.ctl("retry", job)
    spool.final(job)
    expected = [
        *(("accept", me, 1, "queued"), ("hold", me, 1, "held"), ("release", me, 1, "queued")),
        *(("start", None, 1, "running"), ("kill", me, 1, "running"), ("stop", None, 1, "cancelled")),
        *(("retry", me, 2, "queued"), ("start", None, 2, "running"), ("complete", None, 2, "completed")),
    ]
    assert story(spool, job) == expected
    spool.ctl("clean", job, "--yes")
    spool.crash()
    assert story(spool.start(), job) == expected
    entries = history(spool, job)
    assert [entry["time"] for entry in entries] == sorted(entry["time"] for entry in entries)
    booked = {"cpus": 1, "mem": 300 << 20, "gpus": 0, "time_limit": 3600}
    assert (booked | killed["usage"]).items() <= entries[5].items()
    assert (entries[5]["started"], entries[5]["time"]) == (killed["started"], killed["ended"])
    assert [attempt["state"] for attempt in attempts(spool, job)] == ["cancelled", "completed"]


def test_status_lists_automatic_retries_with_their_total_use_also_without_the_daemon(idle):
    spool = idle.configure(top='retry_backoff = "0.01s"').start()
    job = spool.submit("--retries", "2", "--", "sh", "-c", f"{BUSY}; exit $((3 - SPOOL_ATTEMPT))")
    last = spool.final(job)
    listed = attempts(spool, job)
    assert [(each["attempt"], each["state"], each["exit_code"]) for each in listed] == [
        (1, "failed", 2),
        (2, "failed", 1),
        (3, "completed", 0),
    ]
    assert listed[2].items() <= last.items()
    shown = spool.ctl("status", job).stdout
    assert re.search(r"attempt 1 +failed \(exit code 2\); ran \S+, used \S+ of CPU time, peak ", shown)
    total = float(re.search(r"total +3 attempts; ran \S+, used (\S+)s of CPU time", shown)[1])
    assert abs(total - sum(each["usage"]["cpu_seconds"] for each in listed)) <= 0.051
    spool.end()
    assert attempts(spool, job) == listed


def test_sweep_counts_the_use_of_attempts_that_were_retried(idle):
    spool = idle.configure(top='retry_backoff = "0.01s"').start()
    job = spool.submit("--array", "0-0", "--retries", "1", "--", "sh", "-c", f'{BUSY}; test "$SPOOL_ATTEMPT" = 2')
    sweep = spool.final(job)
    used = [attempt["usage"]["cpu_seconds"] for attempt in attempts(spool, f"{job}.0")]
    assert (sweep["state"], sweep["attempt"], len(used)) == ("completed", 1, 2)
    assert sweep["usage"]["cpu_seconds"] == round(sum(used), 3)


def test_killing_a_large_sweep_is_one_event_which_its_untouched_tasks_share(spool):
    spool.ask("pause", reason="")
    job = spool.submit("--array", "0-999999", "--", "true")
    spool.kill(job)
    expected = [("accept", own_name(), 1, "queued"), ("kill", own_name(), 1, "cancelled")]
    assert story(spool, job) == story(spool, f"{job}.7") == expected


def test_sweeps_history_has_what_each_action_came_to_and_its_end(spool):
    me = own_name()
    spool.ask("pause", reason="")
    job = spool.submit("--array", "0-2", "--", "true")
    spool.ctl("hold", f"{job}.1")
    spool.ctl("release", f"{job}.1")
    spool.ctl("release", job)  # nothing is held
    spool.ctl("hold", job)
    spool.kill(job)
    spool.ctl("retry", job)
    spool.ask("resume")
    spool.final(job)
    actions = [("accept", me, 1, "queued"), ("hold", me, 1, "held"), ("kill", me, 1, "cancelled")]
    assert story(spool, job) == [*actions, ("retry", me, 2, "queued"), ("last_task_ends", None, 2, "completed")]
    run = [("retry", me, 1, "queued"), ("start", None, 1, "running"), ("complete", None, 1, "completed")]
    assert story(spool, f"{job}.0") == actions + run
    own = [("hold", me, 1, "held"), ("release", me, 1, "queued")]
    assert story(spool, f"{job}.1") == actions[:1] + own + actions[1:] + run


def test_holding_and_releasing_without_end_does_not_grow_the_ledger(tmp_path):
    (layout := Layout(tmp_path)).state.mkdir()
    ledger = Ledger(layout)
    hold = HistoryEntry("2026-01-01T00:00:00.000Z", "hold", "ada", 1, "held", "held", "")
    attempt = hold._replace(event="fail", by=None, started=hold.time)
    with ledger.filling():
        ledger.add_history((Key(1), entry) for entry in [hold._replace(event="accept"), attempt, *[hold] * 6000])
    counts = ledger.file.connection.execute("SELECT event, count(*) FROM events GROUP BY event").fetchall()
    assert dict(counts) == {"accept": 1, "fail": 1, "hold": 5000}
    ledger.close()


def test_total_says_when_attempts_are_missing_from_it(idle):
    spool = idle.configure(top='retry_backoff = "0.01s"').start()
    job = spool.final(spool.submit("--name", "flaky", "--retries", "2", "--", "false"))["id"]
    spool.end()
    shutil.rmtree(spool.layout.root / "outbox" / f"flaky@{job}" / "attempts" / "1")
    assert re.search(r"total +2 of 3 attempts", spool.ctl("status", job).stdout)


def test_forged_status_does_not_keep_a_rebuild_from_ending(spool):
    job = spool.final(spool.submit("--name", "forged", "--", "true"))["id"]
    spool.end()
    spool.layout.ledger.unlink()
    path = spool.layout.root / "outbox" / f"forged@{job}" / "status.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"reason_code": "\ud800", "attempt": 10**15}))
    assert history(spool.start(), job)[0]["reason_code"] == "\ud800"
    assert len(attempts(spool, job)) == 1


@pytest.mark.parametrize("sweep", [(), ("--array", "0-2")])
def test_job_submitted_with_hold_waits_for_its_release_also_after_a_restart(spool, sweep):
    job = spool.submit("--hold", *sweep, "--", "true")
    spool.crash()
    assert spool.start().final(spool.submit("--hold=false", "--", "true"))["state"] == "completed"
    assert story(spool, job) == [("accept_held", own_name(), 1, "held")]
    assert spool.status(job).get("tasks") == ({"held": 3} if sweep else None)
    spool.ctl("release", job)
    assert spool.final(job)["state"] == "completed"


def test_reason_that_is_not_unicode_is_kept(spool):
    job = spool.run("job.sh", b"#SPOOL --cwd /no/\xff\ntrue")
    assert "\udcff" in job["reason"]
    assert history(spool, job["id"])[-1]["reason"] == job["reason"]


def test_rebuild_starts_the_history_again_and_the_attempts_still_show(idle):
    spool = idle.configure(top='retry_backoff = "0.01s"').start()
    job = spool.final(spool.submit("--retries", "1", "--", "false"))["id"]
    before = attempts(spool, job)
    spool.end()
    spool.layout.ledger.unlink()
    assert story(spool.start(), job) == [("restore", None, 2, "failed")]
    assert attempts(spool, job) == before and len(before) == 2


def test_owner_sees_which_admin_held_or_killed_a_job_and_other_users_do_not(shared):
    alice, bob, carol = map(shared.start().user, ("alice", "bob", "carol"))
    running = alice.submit("--cpus", "2", "--", "sh", "-c", "echo 1; sleep 600")
    waiting = alice.submit("--", "true")
    alice.pids(running)
    shared.ctl("hold", waiting)
    carol.kill(running)
    until(lambda: alice.status(running)["state"] == "cancelled")
    assert re.search(r"(?m)^held +by root at \d{4}-", alice.ctl("status", waiting).stdout)
    for viewer in (alice, carol):
        assert re.search(r"(?m)^killed +by carol at \d{4}-", viewer.ctl("status", running).stdout)
    assert "carol" not in bob.ctl("status", running).stdout
    assert attempts(bob, running) is None
