"""The selectors mean the same on every command. What they do across users is in tests/shared/test_admin.py."""

import json
import sys

import pytest


@pytest.fixture
def queue(spool):
    """Jobs 1 and 2 have ended, and 3 to 5 are queued."""
    for name, command in (("lr-a", "true"), ("lr-b", "false")):
        spool.run(f"{name}.toml", f'name = "{name}"\ncommand = "{command}"')
    spool.ask("pause", reason="")
    for name in ("lr-c", "lr-d", "other"):
        spool.when(spool.drop(f"{name}.toml", f'name = "{name}"\ncommand = "true"'), state="queued")
    return spool


def states(spool):
    return [job["state"] for job in spool.jobs()]


def test_status_lists_the_jobs_that_meet_every_condition(queue):
    def listed(*words):
        return [job["id"] for job in json.loads(queue.ctl("status", "--json", *words).stdout)]

    assert listed("--name", "lr-[a-c]") == [1, 2, 3]
    assert listed("--name", "lr-*", "--state", "failed,queued", "--mine", "--since", "1h") == [2, 3, 4]
    assert listed("--since", queue.status(4)["submitted"]) == [4, 5]
    assert listed("--user", "nobody") == []
    assert listed("--state", "queued", 2, 3) == [3]


def test_a_period_takes_whole_days_and_is_the_same_while_the_daemon_is_down(queue):
    def listed(*words):
        return [job["id"] for job in json.loads(queue.ctl("status", "--json", *words).stdout)]

    second, fourth = (queue.status(job)["submitted"] for job in (2, 4))
    for _ in ("up", "down"):
        assert listed("--since", second, "--until", fourth) == [2, 3, 4]
        assert listed("--since", "yesterday", "--until", "today") == [1, 2, 3, 4, 5]
        assert listed("--until", "2d") == []
        queue.end()
    queue.drop("late.sh", "true")
    assert listed("--until", fourth) == [1, 2, 3, 4]


WITHOUT_UNTIL = """
import runpy
from spooler.model.selector import Selector

del Selector.__annotations__["until"]
runpy.run_module("spooler.daemon", run_name="__main__")
"""


def test_a_daemon_that_does_not_know_until_changes_no_later_job(queue):
    queue.end()
    queue.start((sys.executable, "-c", WITHOUT_UNTIL))
    first, third = (queue.status(job)["submitted"] for job in (1, 3))
    assert len(queue.ask("list", all=True, where={"until": first})["jobs"]) == 5
    queue.ctl("retry", "--until", first)
    queue.ctl("kill", "--yes", "--until", third)
    queue.ctl("clean", "--yes", "--until", first)
    assert states(queue) == ["failed", "cancelled", "queued", "queued"]


def test_kill_shows_what_it_would_take_and_takes_nothing_unasked(queue):
    asked = queue.ctl("kill", "--name", "lr-*", input="", code=1)
    assert "lr-c" in asked.stdout and "other" not in asked.stdout and "Kill 2 jobs (2 queued)? [y/N]" in asked.stdout
    assert states(queue)[2:] == ["queued"] * 3
    assert queue.ctl("kill", "--name", "lr-*", input="y\n").stdout.endswith("killed 2 jobs\n")
    assert states(queue) == ["completed", "failed", "cancelled", "cancelled", "queued"]


def test_hold_release_retry_wait_and_clean_take_only_what_matches(queue):
    assert queue.ctl("hold", "--mine").stdout == "3 jobs are held\n"
    assert queue.ctl("release", "--name", "lr-*").stdout == "released 2 jobs\n"
    queue.ctl("retry", "--name", "lr-*")
    assert states(queue) == ["completed", "queued", "queued", "queued", "held"]
    queue.ask("resume")
    assert "job 2 (lr-b) failed" in queue.ctl("wait", "--name", "lr-*", code=1).stderr
    assert states(queue) == ["completed", "failed", "completed", "completed", "held"]
    assert "job 2 (lr-b) failed" in queue.ctl("wait", "--until", queue.status(2)["submitted"], code=1).stderr
    queue.ctl("clean", "--name", "lr-[bc]", "--yes")
    assert [job["id"] for job in queue.jobs()] == [1, 4, 5]


def test_selector_that_is_mistyped_or_empty_takes_nothing(queue):
    for words, cause in {
        ("kill", "--yes", "--name", ""): "cannot be empty",
        ("kill", "--yes", "--state", "qeued"): "did you mean queued?",
        ("kill", "--yes", "--since", "someday"): "is not a time",
        ("kill", "--yes", "--until", ""): "--until cannot be empty",
        ("kill", "--yes", "--since", "today", "--until", "yesterday"): "which is before --since",
        ("wait", "--name", "rl-*"): "no job matches",
    }.items():
        assert cause in queue.ctl(*words, code=1).stderr
    assert states(queue)[2:] == ["queued"] * 3


def test_killing_a_chain_by_selector_starts_none_of_it(idle, gate):
    spool = idle.configure(cpus=1).start()
    spool.when(spool.drop("first.sh", gate.wait), state="running")
    spool.drop("after.sh", "#SPOOL --after-any 1\ntrue")
    spool.when(spool.drop("next.sh", "true"), state="queued")
    spool.ctl("kill", "--mine", "--yes")
    assert [(job["state"], bool(job["started"])) for job in map(spool.final, (1, 2, 3))] == [
        ("cancelled", True),
        ("cancelled", False),
        ("cancelled", False),
    ]
