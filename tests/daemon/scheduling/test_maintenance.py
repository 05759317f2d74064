"""``pause --at``: a window that no job starts in, or runs into."""

import pytest

from harness import until
from spooler.model.status import seconds_of, timestamp


def test_only_jobs_that_end_before_the_window_start_and_the_rest_say_why(spool):
    assert "no running job can run into it" in spool.ctl("pause", "--at", "+1h", "--reason", "new disks").stdout
    long, unlimited = spool.submit("--time", "2h", "--", "true"), spool.submit("--array", "0-1", "--", "true")
    slow_to_stop = spool.submit("--time", "50m", "--grace", "20m", "--", "true")
    assert spool.final(spool.submit("--time", "30m", "--", "true"))["state"] == "completed"
    reasons = [spool.when(job, reason_code="maintenance")["reason"] for job in (long, slow_to_stop, unlimited)]
    assert reasons[0] == reasons[1] and reasons[0].startswith("its time limit would run into the maintenance from")
    assert reasons[2].startswith("with no time limit it could run into the maintenance")
    assert all("(new disks)" in reason and "spoolctl update --time" in reason for reason in reasons)

    assert "resumed, and called off the maintenance from" in spool.ctl("resume").stdout
    assert [spool.final(job)["state"] for job in (long, unlimited, slow_to_stop)] == ["completed"] * 3
    assert "maintenance" not in spool.ctl("status").stdout


def test_window_is_shown_and_outlasts_a_crash_and_the_ledger(spool):
    spool.ctl("pause", "--at", "2099-01-05T08:00Z", "--for", "2h")
    job = spool.submit("--", "true")
    shown = spool.ctl("status").stdout.splitlines()[-1]
    assert shown.startswith("maintenance from 2099-01-0") and "only if its time limit ends before it" in shown
    spool.crash()
    assert spool.start().ctl("status").stdout.splitlines()[-1] == shown
    spool.end()
    spool.layout.ledger.unlink()
    spool.start().when(job, reason_code="maintenance")
    spool.ctl("resume")
    spool.crash()
    assert spool.start().ask("notices")["lines"] == []


def test_window_begins_and_ends_by_itself(spool):
    spool.ask("pause_at", start="+1s", seconds=None, reason="")
    waiting = spool.submit("--time", "1m", "--", "true")
    spool.when(waiting, reason="waiting out the maintenance until an admin resumes the spool")
    start = timestamp()
    assert spool.ask("pause_at", start=start, seconds=1, reason="")["replaced"]
    assert seconds_of(spool.final(waiting)["started"]) >= seconds_of(start) + 0.999
    until(lambda: not spool.ask("notices")["lines"])


def test_admin_is_told_which_running_jobs_may_run_into_it(idle, gate):
    idle.configure(cpus=3).start()
    for name, *limit in (["short", "--time", "10m"], ["long", "--time", "3h"], ["endless"]):
        idle.when(idle.submit("--name", name, *limit, "--command", gate.wait), state="running")
    _, heading, long, endless = idle.ctl("pause", "--at", "+1h").stdout.splitlines()
    assert heading == "these jobs may run into it, and are not stopped:"
    assert long.startswith("  job 2 (long) reaches its time limit at ")
    assert endless == "  job 3 (endless) has no time limit"
    idle.ctl("pause")
    again = idle.ctl("pause", "--for", "1h")
    assert "this replaces the maintenance from" in again.stdout and "is also paused" in again.stderr


def test_damaged_record_of_the_window_starts_nothing_until_resume(spool):
    spool.ctl("pause", "--at", "+1h")
    spool.end()
    (spool.layout.facts / "maintenance").write_text("[17")
    job = spool.start().submit("--time", "1s", "--", "true")
    assert "was damaged" in spool.when(job, reason_code="maintenance")["reason"]
    spool.ctl("resume")
    assert spool.final(job)["state"] == "completed"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--at soon", '--at "soon" is not a time; write 22:00'),
        ("--at +1h --for 2", '--for "2" has no unit'),
        ("--at +1h --for 0m", "--for leaves no time"),
        ("--at 2020-01-05T08:00 --for 2h", "that window is already over"),
        ("--at +1h --gpu 0", "do not go with --gpu"),
    ],
)
def test_bad_window_is_refused_and_pauses_nothing(spool, words, message):
    assert message in spool.ctl("pause", *words.split(), code=1).stderr
    assert spool.ask("notices")["lines"] == []
