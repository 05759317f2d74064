"""The requests behind the web page: a search by pages, and the plan."""

import contextlib
import sqlite3

from sizes import copy_job

from spooler.model.status import seconds_of


def search(spool, most=1000, newest_first=False, **where):
    pages = [{"jobs": [], "after": None}]
    while len(pages) == 1 or pages[-1]["after"]:
        pages.append(spool.ask("search", where=where, most=most, newest_first=newest_first, after=pages[-1]["after"]))
    return [[job["id"] for job in page["jobs"]] for page in pages[1:]]


def test_search_finds_what_a_listing_does_in_either_direction(spool):
    spool.final(spool.submit("--name", "fit", "--", "true"))
    spool.final(spool.submit("--name", "gone", "--", "false"))
    spool.submit("--name", "fit[é]", "--hold", "--", "true")
    spool.ctl("clean", 2, "--yes")
    spool.end()
    with contextlib.closing(sqlite3.connect(spool.layout.ledger)) as ledger, ledger:
        copy_job(ledger, 1, 2500)
    last = spool.start().submit("--name", "last", "--hold", "--", "true")
    submitted = spool.status(3)["submitted"]
    for where in (
        *({}, {"states": ["held"]}, {"states": ["failed"]}, {"name": "fit*"}, {"name": "*[é]*"}, {"name": "job-1??9"}),
        *({"since": submitted}, {"until": submitted, "states": ["held"]}, {"user": "nobody"}, {"mine": True}),
    ):
        pages = [spool.ask("list", all=True, where=where)]
        while pages[-1]["after"]:
            pages.append(spool.ask("list", all=True, where=where, after=pages[-1]["after"]))
        listed = [job["id"] for page in pages for job in page["jobs"]]
        for newest_first in (False, True):
            found = [job for page in search(spool, 900, newest_first, **where) for job in page]
            assert found == sorted(listed, reverse=newest_first), where
    assert search(spool, 1, True, states=["held"]) == [[last], [3]]


def test_plan_has_each_likely_start_with_its_cards(driver, idle):
    spool = idle.start()
    for limit in ("20m", "10m"):
        spool.when(spool.submit("--gpus", 1, "--time", limit, "--", "sleep", 600), state="running")
    spool.submit("--gpus", 1, "--time", "5m", "--array", "0-1", "--", "true")
    spool.submit("--after", 3, "--", "true")
    spool.submit("--hold", "--", "true")
    plan = spool.ask("plan")
    began = seconds_of(plan["runs"][0]["start"])

    def minutes(stamp):
        return stamp and round((seconds_of(stamp) - began) / 60)

    runs = [
        (r["job"]["id"], r["is_under_way"], r["cards"], minutes(r["start"]), minutes(r["end"])) for r in plan["runs"]
    ]
    assert runs == [
        *((1, True, [0], 0, 20), (2, True, [1], 0, 10)),
        *((3, False, [1], 10, 15), (3, False, [1], 15, 20), (4, False, [], 20, None)),
    ]
    assert (plan["known_until"], plan["maintenance"]) == (None, [])
    spool.submit("--gpus", 1, "--time", "5m", "--array", "1-100000", "--", "true")
    long = spool.ask("plan")
    assert len(long["runs"]) < 600 and long["known_until"] >= max(run["start"] for run in long["runs"])
    spool.ask("pause", reason="")
    assert [run["job"]["id"] for run in spool.ask("plan")["runs"]] == [1, 2]


def test_plan_ends_a_preemptible_job_where_it_gives_way_and_starts_it_again(idle):
    spool = idle.start()
    spool.when(spool.submit("--cpus", 1, "--time", "10m", "--", "sleep", 600), state="running")
    spool.when(spool.submit("--preemptible", "--time", "1h", "--", "sleep", 600), state="running")
    spool.submit("--cpus", 2, "--time", "5m", "--", "true")
    first, giving_way, large, again = spool.ask("plan")["runs"]
    assert [(run["job"]["id"], run["is_under_way"]) for run in (giving_way, again)] == [(2, True), (2, False)]
    assert first["end"] == giving_way["end"] == large["start"] < large["end"] == again["start"]
