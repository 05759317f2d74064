"""``spoolctl report``, and the timeline: every attempt counts once, and only for its part within the period."""

import csv
import itertools
import json
import random
import re
import subprocess
import time
from collections import Counter, defaultdict

import psutil
import pytest

import preempting_daemon
from gpu_lab import job as gpu_job
from gpu_lab import until_sampled
from harness import until
from nvml import G
from spooler.client import usage
from spooler.client.spool_client import SpoolClient
from spooler.executor import protocol
from spooler.executor.system import cgroup
from spooler.host.machine import boot_id
from spooler.model.errors import SpoolError
from spooler.model.states import State
from spooler.model.status import seconds_of, timestamp
from usage_lab import DAY, HOUR, attempt, has, rows, with_past

START = seconds_of("2025-03-01T00:00Z")
BERLIN = {"TZ": "CET-1CEST,M3.5.0,M10.5.0/3"}
BUSY = "i=0; while [ $i -lt 30000 ]; do i=$((i+1)); done"


def hours_of(*attempts):
    return sum(seconds_of(each["ended"]) - seconds_of(each["started"]) for each in attempts) / HOUR


def near(hours):
    return pytest.approx(hours, abs=1e-7)


def attempts_of(spool, job):
    return json.loads(spool.ctl("status", "--json", job).stdout)[0]["attempts"]


def client_of(spool):
    return SpoolClient(spool.layout, print)


def random_past(count):
    """Jobs of one to three attempts, from no time at all to three weeks long, many of them on the hour."""
    draw, found = random.Random(1), []
    for job in range(1, count):
        at, earlier = START + draw.choice((1, HOUR)) * draw.randrange(60 * DAY) % (60 * DAY), None
        fixed = {"user": draw.choice("abc"), "name": f"n{draw.randrange(60)}", "cpus": draw.randrange(4)}
        for number in range(1, draw.choice((2, 2, 4))):
            seconds, cards = draw.choice((0, 1, 700, HOUR, 5 * HOUR, DAY, 21 * DAY)), draw.choice(((), (0,), (1, 2)))
            use = {"used": draw.choice((None, 0.5)), "busy": draw.choice((None, 0.25)), "wait": draw.randrange(99)}
            state = draw.choice((State.COMPLETED, State.FAILED))
            found.append(attempt(job, at, seconds, cards=cards, **fixed, **use, state=state, attempt=number))
            found[-1], earlier = found[-1]._replace(earlier_attempts=earlier), [{"ended": found[-1].ended}]
            at += seconds + draw.choice((0, 3 * DAY))
    return sorted(found, key=lambda each: each.ended)


def added_up(past, since, end, key):
    """The report by its definition, one attempt at a time."""
    sums, jobs = defaultdict(Counter), defaultdict(set)
    for each in past:
        started, ended, row = seconds_of(each.started), seconds_of(each.ended), sums[key(each)]
        if started < end and ended >= since:
            hours, cpus, gpus = (min(ended, end) - max(started, since)) / HOUR, each.request.cpus, each.request.gpus
            jobs[key(each)].add(each.id)
            row.update(["attempts", each.state.value if ended < end else "running"])
            row.update(cpu_hours=hours * cpus, gpu_hours=hours * gpus)
            is_measured, busy = each.usage.cpu_seconds is not None, each.usage.gpu_busy
            row.update({"cpu_hours_used": hours / 2} if is_measured else {"cpu_hours_unmeasured": hours * cpus})
            row.update({"gpu_hours_idle": hours * gpus * 0.75} if busy else {"gpu_hours_unmeasured": hours * gpus})
            row["max_wait"] = max(row["max_wait"], (started - seconds_of(each.submitted)) * (started >= since))
    return {name: dict(sums[name], jobs=len(ids)) for name, ids in jobs.items()}


def test_any_period_has_the_figures_that_its_attempts_add_up_to_one_by_one(idle):
    past, draw = random_past(900), random.Random(2)
    client = client_of(with_past(idle, past))
    periods = [(0, time.time()), (START + 9 * DAY, START + 50 * DAY), (START + 30 * HOUR, START + 31 * HOUR)]
    periods += [sorted(START + draw.randrange(80 * DAY) for _ in "ab") for _ in range(8)]
    for (since, end), by_name in itertools.product(periods, (False, True)):
        expected = added_up(past, since, end, lambda each, by_name=by_name: (each.user, each.name if by_name else None))
        found = {(row.user, row.name): row for row in usage.report(client, since, end, by_name=by_name).rows}
        assert found.keys() == expected.keys()
        for key, figures in expected.items():
            assert {name: getattr(found[key], name) or 0 for name in figures} == pytest.approx(figures, abs=1e-4)


def test_local_days_add_up_to_the_period_also_in_a_zone_of_half_hours(idle, monkeypatch):
    client, period = client_of(with_past(idle, random_past(400))), (START + 5 * DAY + 77, START + 40 * DAY)
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "ACST-9:30ACDT,M10.1.0,M4.1.0/3")
        time.tzset()
        days = usage.report(client, *period, by_day=True)
    time.tzset()
    assert vars(days.total) == vars(usage.report(client, *period).total)
    lengths = {seconds_of(row.until) - seconds_of(row.since) for row in days.rows[3:-3]}
    assert lengths == {DAY, DAY + HOUR} and days.rows[3].since.endswith("T13:30:00.000Z")
    with pytest.raises(SpoolError, match="at most 1000 days"):
        usage.report(client, 0, time.time(), by_day=True)


def test_job_is_split_at_the_local_edges_of_a_month_in_which_summer_time_begins(idle):
    long = attempt(1, seconds_of("2025-02-27T23:00Z"), 33 * DAY, cpus=2, cards=[0], wait=90, used=1, busy=0.25)
    spool = with_past(idle, [long])
    found = [
        rows(spool, "--since", month, "--until", month, env=BERLIN)[0] for month in ("2025-02", "2025-03", "2025-04")
    ]
    assert [row["gpu_hours"] for row in found] == [24, 31 * 24 - 1, 25]
    assert has(found[0], jobs=1, running=1, completed=0, mean_wait=90, cpu_hours=48, cpu_hours_used=24)
    assert has(found[1], jobs=1, running=1, mean_wait=None, since="2025-02-28T23:00:00.000Z")
    assert has(found[2], jobs=1, running=0, completed=1, gpu_hours_used=6.25, gpu_hours_idle=18.75)


def test_table_tells_unknown_use_from_none_and_says_from_when_it_is_complete(idle):
    past = [
        attempt(1, START, 2 * HOUR, cpus=4, cards=[0, 1], wait=60, used=1, busy=0.5),
        attempt(2, START, HOUR, cards=[2], wait=180, used=0, state=State.TIMEOUT),
        attempt(3, START, HOUR, user="bob", cards=[3], state=State.LOST),
    ]
    spool = with_past(idle, past, complete_from=START)
    assert spool.ctl("report", "--since", "2025-03-01", "--until", "2025-03-01", env={"TZ": "UTC"}).stdout == (
        "jobs that ran from 2025-03-01 00:00 UTC to 2025-03-02 00:00 UTC\n"
        "USER   JOBS   WAIT  MAX-WAIT  CPU-H  CPU-USED  GPU-H  GPU-USED  GPU-IDLE\n"
        "ada       2     2m        3m   9.00      2.00   5.00     2.00+     2.00+\n"
        "bob       1     0s        0s   1.00         ?   1.00         ?         ?\n"
        "total     3  1m20s        3m  10.00     2.00+   6.00     2.00+     2.00+\n"
        "not measured: 1.00 CPU-H and 2.00 GPU-H; ? is unknown, + is at least\n"
        "\n"
        "how their attempts ended; jobs that never started are not counted\n"
        "USER   COMPLETED  TIMEOUT  LOST\n"
        "ada            1        1     0\n"
        "bob            0        0     1\n"
        "total          1        1     1\n"
        "\n"
        "the history is complete from 2025-03-01 00:00 UTC\n"
    )
    done = spool.ctl("report", "--json", "--since", "2025-02", "--user", "bob")
    assert has(*json.loads(done.stdout), cpu_hours_used=None, gpu_hours_idle=None, complete_from=timestamp(START))
    assert "attempts before that may be missing" in done.stderr
    assert spool.ctl("report").stdout.startswith("no job ran from ")
    assert spool.ctl("report", "--since", "2025-02", "--user", "eve").stdout.startswith("no matching job ran from ")


def test_moment_of_unmeasured_use_does_not_mark_a_month_as_incomplete(idle):
    spool = with_past(idle, [attempt(1, START, DAY, used=1), attempt(2, START, 0.01, state=State.FAILED)])
    text = spool.ctl("report", "--since", "2025-02").stdout
    assert "24.00" in text and "24.00+" not in text and "not measured" not in text


def test_names_stay_text_in_a_spreadsheet_and_at_a_terminal(idle):
    names = ["=cmd|' /C calc'!A0", "@x", 'a,"b"', "\x1b[2J\n+1", "\udcff"]
    spool = with_past(idle, [attempt(job, START, 9 - job, name=name) for job, name in enumerate(names)])
    words = "--since", "2025-01", "--by", "name"
    table = list(csv.DictReader(spool.ctl("report", "--csv", *words).stdout.splitlines()))
    assert [row["name"] for row in table] == ["'" + names[0], "'@x", 'a,"b"', r"\x1b[2J\n+1", r"\udcff"]
    assert table[0]["cpu_hours_used"] == "" and list(table[0]) == list(rows(spool, *words)[0])
    assert [row["name"] for row in rows(spool, *words)] == names
    assert "\x1b" not in spool.ctl("report", *words).stdout
    assert has(*rows(spool, "--since", "2025-01", "--name", "[@=]*"), jobs=2)


def test_every_attempt_counts_through_retries_clean_and_a_crash(idle):
    spool = idle.configure(top='retry_backoff = "0.01s"').start()
    job = spool.submit("--cpus", "2", "--retries", "2", "--", "sh", "-c", f"{BUSY}; exit $((3 - SPOOL_ATTEMPT))")
    spool.final(job)
    spool.kill(spool.submit("--hold", "--", "true"))
    ran, (before,) = attempts_of(spool, job), rows(spool)
    used = near(sum(each["usage"]["cpu_seconds"] for each in ran) / HOUR)
    assert has(before, jobs=1, attempts=3, failed=2, completed=1, cancelled=0, cpu_hours=near(2 * hours_of(*ran)))
    assert before["cpu_hours_used"] == pytest.approx(used.expected, abs=1e-6) and before["gpu_hours_used"] == 0
    assert has(*rows(spool, "--since", ran[2]["started"]), jobs=1, attempts=1, completed=1)
    spool.ctl("clean", "--yes")
    spool.crash()
    assert has(*rows(spool.start()), **{key: before[key] for key in before.keys() - {"since", "until"}})


@pytest.mark.parametrize("flags", [(), ("--array", "0-0")])
def test_wait_starts_at_the_release_or_the_end_of_a_dependency(spool, gate, flags):
    first = spool.submit("--name", "first", "--command", gate.wait)
    follower = spool.submit("--name", "follower", "--after", first, *flags, "--", "true")
    held = spool.submit("--name", "held", "--hold", *flags, "--", "true")
    gate.open()
    spool.ctl("release", held)
    ready = {"follower": spool.final(first)["ended"], "held": spool.ask("history", job=str(held))["entries"][1]["time"]}
    started = {status["name"]: status["started"] for status in map(spool.final, (follower, held))}
    for name, stamp in ready.items():
        wait = pytest.approx(seconds_of(started[name]) - seconds_of(stamp), abs=1e-4)
        assert has(*rows(spool, "--name", name), mean_wait=wait, max_wait=wait)


def test_short_tasks_count_once_each_while_they_run_and_are_filed(spool):
    job, client = spool.submit("--array", "0-599", "--", "true"), client_of(spool)
    while (total := usage.report(client, 0, time.time() + 99).total).completed < 600:
        assert total.jobs == total.attempts == total.completed + total.running and total.running <= 2
    spool.final(job)
    tasks = spool.tasks(job)
    waits = [seconds_of(task["started"]) - seconds_of(task["submitted"]) for task in tasks]
    expected = {"jobs": 600, "attempts": 600, "completed": 600, "cpu_hours": near(hours_of(*tasks))}
    expected["mean_wait"] = pytest.approx(sum(waits) / 600, abs=0.001)
    expected["cpu_hours_used"] = pytest.approx(sum(task["usage"]["cpu_seconds"] for task in tasks) / HOUR, abs=1e-6)
    assert has(*rows(spool), **expected)
    spool.ctl("clean", "--yes")
    spool.end()
    assert has(*rows(spool.start()), **expected)


def test_preempted_and_requeued_attempts_are_not_cancellations_and_a_running_one_counts(idle, gate):
    spool = idle.start(preempting_daemon.COMMAND)
    job = spool.submit("--preemptible", "--", "sh", "-c", f"{BUSY}; echo $$; {gate.wait}")
    spool.pids(job)
    (spool.root / f"preempt-{job}").touch()
    spool.when(job, attempt=2, state="running")
    spool.ask("requeue", jobs=[str(job)])
    started = spool.when(job, attempt=3, state="running")["started"]
    assert has(*rows(spool), jobs=1, attempts=3, preempted=1, requeued=1, cancelled=0, running=1)
    (row,) = until(lambda: (found := rows(spool, "--since", started)) and found[0]["cpu_hours_used"] and found)
    assert has(row, jobs=1, running=1, cpu_hours=near(hours_of({"started": started, "ended": row["until"]})))


def test_shared_card_counts_as_its_part_of_the_nominal_size(driver, idle, gate):
    driver.set(cards=[(24564 << 20, 0, 0)])
    spool = idle.start()
    (pid,) = spool.pids(name := gpu_job(spool, "part", "--gpu-mem 6G", gate.wait))
    driver.set(cards=[(24564 << 20, 0, 0)], processes=[(0, pid, G)], busy=[(0, 10)])
    until_sampled(spool, 1, gpu_busy=0.1)
    gate.open()
    hours, busy = hours_of(ended := spool.final(name)), ended["usage"]["gpu_busy"]
    expected = {"gpu_hours": hours / 4, "gpu_hours_used": hours * busy, "gpu_hours_idle": hours * (0.25 - busy)}
    assert has(*rows(spool), **{key: pytest.approx(value, abs=1e-6) for key, value in expected.items()})


def test_job_on_dask_is_counted_but_uses_nothing_here_and_forged_use_is_unknown(idle):
    past = [attempt(1, START, HOUR, cpus=8, used=8, dask="tcp://far"), attempt(2, START, HOUR, "bob", used=1e300)]
    forger, on_dask = rows(with_past(idle, past), "--since", "2025-01")
    assert has(on_dask, jobs=1, completed=1, cpu_hours=0, cpu_hours_used=0)
    assert has(forger, cpu_hours=1, cpu_hours_used=None)


@pytest.mark.parametrize(
    ("has_rebooted", "is_killed", "code", "outcome"),
    [
        (True, False, "reboot", "lost"),
        (True, True, "cancelled", "cancelled"),
        (False, False, "launcher_died", "lost"),
    ],
)
def test_attempt_that_is_found_dead_is_booked_until_it_was_last_seen(spool, has_rebooted, is_killed, code, outcome):
    job = spool.submit("--grace", "10m", "--", "sh", "-c", "trap '' TERM; echo $$; exec sleep 600")
    (pid,) = spool.pids(job)
    if is_killed:
        spool.kill(job)
    spool.end()
    saved = json.loads((use := spool.layout.facts / "use").read_text())
    psutil.Process(pid).parent().kill()
    psutil.Process(pid).kill()
    (record,) = spool.layout.records.iterdir()
    if group := protocol.parse(record.read_bytes()).cgroup:
        until(lambda: cgroup.remove(group))
    for file in (use, record) if has_rebooted else ():
        file.write_text(file.read_text().replace(boot_id(), "an-earlier-boot"))
    dead = spool.start().final(job)
    hours = pytest.approx((saved["at"] - seconds_of(dead["started"])) / HOUR, abs=1e-6)
    assert dead["reason_code"] == code and has(*rows(spool), **{outcome: 1}, cpu_hours=hours, cpu_hours_used=None)


def test_attempt_that_outlives_the_daemon_is_booked_whole(spool, gate):
    spool.when(job := spool.submit("--command", gate.wait), state="running")
    spool.end()
    (row,) = rows(spool.start())
    so_far = hours_of({"started": spool.status(job)["started"], "ended": row["until"]})
    assert has(row, running=1, cpu_hours=pytest.approx(so_far, abs=1e-6))
    gate.open()
    hours = hours_of(spool.final(job))
    assert has(*rows(spool), completed=1, cpu_hours=near(hours))


def test_rebuild_keeps_the_attempts_in_the_folders_and_is_complete_only_from_then(idle):
    spool = idle.configure(top='retry_backoff = "0.01s"').start()
    kept, cleaned = spool.submit("--retries", "1", "--", "false"), spool.submit("--", "true")
    spool.final(cleaned), spool.final(kept)
    spool.ctl("clean", "--yes", cleaned)
    ran, lost_at = attempts_of(spool, kept), timestamp()
    spool.end()
    spool.layout.ledger.unlink()
    (row,) = rows(spool.start())
    assert has(row, jobs=1, attempts=2, failed=2, mean_wait=None, cpu_hours=near(hours_of(*ran)))
    assert row["complete_from"] > lost_at


def test_restored_backup_is_complete_only_from_its_restoring(spool, tmp_path):
    spool.final(spool.submit("--", "true"))
    spool.ctl("backup", "spool.tar")
    missing = spool.final(spool.submit("--", "true"))
    assert rows(spool)[0]["complete_from"] < missing["started"]
    spool.end()
    spool.root.rename(tmp_path / "lost")
    spool.root.mkdir()
    subprocess.run(["tar", "-xpf", "spool.tar", "-C", spool.root], cwd=tmp_path, check=True)
    (row,) = rows(spool.start())
    assert row["jobs"] == 1 and row["complete_from"] > missing["ended"]
    spool.end()
    assert has(*rows(spool.start()), complete_from=row["complete_from"])


def test_attempt_that_ran_at_a_backup_is_not_booked_until_its_restoring(spool, gate, tmp_path):
    spool.when(job := spool.submit("--command", gate.wait), state="running")
    spool.ctl("backup", "spool.tar")
    gate.open()
    at_most = hours_of(spool.final(job))
    spool.end()
    spool.root.rename(tmp_path / "lost")
    spool.root.mkdir()
    subprocess.run(["tar", "-xpf", "spool.tar", "-C", spool.root], cwd=tmp_path, check=True)
    assert spool.start().final(job)["state"] == "lost"
    (row,) = rows(spool)
    assert has(row, attempts=1, lost=1) and row["cpu_hours"] <= at_most


def test_timeline_has_the_longest_attempts_and_merges_the_rest_without_losing_any(idle, gate):
    past = random_past(600)
    spool = with_past(idle, past)
    spool.when(running := spool.submit("--name", "now", "--command", gate.wait), state="running")
    *ended, last = usage.timeline(client_of(spool), START, time.time() + 9, most=200).spans
    assert (last.job, last.name, last.outcome) == (str(running), "now", "running")
    assert len(ended) <= 400 and sum(span.count for span in ended) == len(past)
    assert {span.end - span.start for span in ended if span.job} == {21 * DAY}
    booked = sum(span.cpus * (span.end - span.start) for span in ended) / HOUR
    assert booked == pytest.approx(added_up(past, 0, time.time(), lambda _: 0)[0]["cpu_hours"], rel=1e-3)
    hour = usage.timeline(client_of(spool), START + 9 * DAY, START + 9 * DAY + HOUR).spans
    assert len(hour) == added_up(past, START + 9 * DAY, START + 9 * DAY + HOUR, lambda _: 0)[0]["attempts"]
    assert all(span.job for span in hour)


def test_report_with_too_many_names_is_refused_with_a_way_out(idle):
    spool = with_past(idle, (attempt(job, START, 1, name=f"n{job}") for job in range(20_001)), is_filed=False)
    refusal = spool.ctl("report", "--since", "2025-01", "--by", "name", code=1).stderr
    assert "over 20000 rows; choose a shorter period" in refusal
    assert has(*rows(spool, "--since", "2025-01"), jobs=20_001)
    assert has(*rows(spool, "--since", "2025-01", "--name", "n*"), jobs=20_001)


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("--by group", '--by cannot be "group"; write user or name'),
        ("--json --csv", "give only one of"),
        ("--since soon", '--since "soon" is not a time'),
        ("--since 2025-13", "is not a time: month must be"),
        ("--since today --until 2025-01", "which is before --since"),
        ("--user=", "--user cannot be empty"),
        ("", "is not running; run spoolctl start"),
    ],
)
def test_bad_request_is_told_what_is_wrong(idle, words, error):
    assert error in idle.ctl("report", *words.split(), code=1).stderr


def test_users_see_everyones_totals_and_only_their_own_names(shared):
    alice, bob, carol = map(shared.start().user, ("alice", "bob", "carol"))
    for user, name in ((alice, "secret-1"), (alice, "secret-2"), (bob, "own")):
        user.final(user.submit("--name", name, "--", "true"))
    alice.when(alice.submit("--name", "secret-3", "--", "sleep", "600"), state="running")

    def seen(viewer, *words):
        return {(row["user"], row["name"]): row["jobs"] for row in rows(viewer, "--by", "name", *words)}

    assert seen(bob) == {("alice", None): 3, ("bob", "own"): 1}
    assert seen(bob, "--mine") == seen(bob, "--name", "*") == {("bob", "own"): 1}
    assert rows(bob, "--name", "secret*") == []
    assert seen(carol) == seen(shared) == {("bob", "own"): 1, **{("alice", f"secret-{n}"): 1 for n in (1, 2, 3)}}
    assert re.search(r"(?m)^alice +- +3 ", bob.ctl("report", "--by", "name").stdout)
    spans = bob.ask("timeline", since=0, until=time.time() + 9, most=9)["spans"]
    assert [span["name"] for span in spans] == [None, None, "own", None]
    assert "secret" not in json.dumps(bob.ask("measure")) + bob.ctl("metrics").stdout
    users = {row["user"]: row for row in json.loads(bob.ctl("status", "--users", "--json").stdout)}
    assert has(users["alice"], running=1, cpus=1) and sum(row["share"] for row in users.values()) == pytest.approx(1)
