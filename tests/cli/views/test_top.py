"""top at a real terminal: its layout with many cards, and the keys that change jobs."""

import re

import pytest

from gpu_lab import job
from harness import until
from nvml import G
from spooler.cli.views import top_actions
from spooler.client.spool_client import SpoolClient
from spooler.model.errors import SpoolError
from spooler.model.status import Status
from terminal import Terminal

DOWN = "\x1b[B"


def test_small_terminal_shows_eight_cards_a_dozen_jobs_a_log_and_the_keys(driver, idle):
    driver.set(cards=[(80 * G, 0, 0)] * 8)
    spool = idle.start()
    for number in range(20):
        spool.status(job(spool, f"fit-{number}", "--gpus 1 --cpus 1", "echo the log; sleep 600"))
    until(lambda: len(spool.jobs()) == 20)
    with Terminal(spool, "top", lines=24) as terminal:
        text = terminal.shows("8 of 8 booked", "the log", "fit-11", "k kill  h hold/release  r retry")
        assert len(re.findall(r"GPU \d .*? 0/80G job \d", text)) == 8
        assert len(re.findall(r"(?m)^ \d+ +fit-\d+ ", text)) >= 12
        terminal.press(DOWN * 19)
        terminal.shows("job 20 (", "\n 20 ")
        terminal.press("\t")  # the log takes the room, and the chosen job stays in view
        until(lambda: re.findall(r"(?m)^ (\d+) +fit", terminal.text()) == ["18", "19", "20"])


def test_keys_hold_release_kill_and_retry_and_errors_are_shown_in_place(spool, gate):
    spool.submit("--name", "[b]x", "--begin", "+1h", "--", "true")
    with Terminal(spool, "top", lines=24) as terminal:
        terminal.shows("queued")
        terminal.press("r")
        terminal.shows("only a job that has ended can be retried")
        terminal.press("h")
        until(lambda: re.search(r"\[b\]x +held", terminal.text()))
        terminal.press("h")
        terminal.shows("job 1 ([b]x) was released")
        terminal.press("k")
        terminal.shows("Kill job 1 ([b]x)? [y/N]")
        terminal.press("q")
        until(lambda: "Kill" not in terminal.text())
        assert spool.status(1)["state"] == "queued"
        terminal.press("ky")
        until(lambda: re.search(r"\[b\]x +cancelled", terminal.text()))
        terminal.press("r")
        terminal.shows("is queued again")
        assert spool.status(1)["state"] == "queued"
        spool.end()
        terminal.press("ky")
        terminal.shows("run spoolctl start")
    spool.start()


def test_a_key_acts_on_the_job_that_was_chosen_although_the_rows_have_moved(spool, gate):
    first, second = (spool.submit("--command", "sleep 600") for _ in range(2))
    with Terminal(spool, "top") as terminal:
        terminal.shows("job 1 (sleep) is running")
        terminal.press(DOWN + "k")
        terminal.shows(f"Kill job {second} ")
        spool.kill(first, grace=0)
        third = spool.submit("--command", "sleep 600")
        until(lambda: re.search(rf"(?s)\n {second} .*\n {third} .*\n {first} ", terminal.text()))
        terminal.press("y")
        assert spool.final(second)["state"] == "cancelled"
        assert spool.status(third)["state"] == "running"


def test_a_chosen_task_keeps_its_row_after_it_has_left_the_list(spool, gate):
    spool.submit("--array", "0-1", "--command", f"[ {{task}} = 0 ] || sleep 600; {gate.wait}")
    with Terminal(spool, "top") as terminal:
        terminal.shows("1.0", "1.1")
        terminal.press(DOWN)
        terminal.shows("job 1.0 ")
        gate.open()
        until(lambda: re.search(r"1\.0 .* completed", terminal.text()))
        terminal.press("k")
        terminal.shows("has already ended")
        assert spool.status(1)["tasks"]["running"] == 1


def test_on_a_shared_spool_an_admin_is_told_whose_job_it_is_and_a_user_is_refused(shared):
    alice, bob = shared.user("alice"), shared.user("bob")
    shared.start()
    seen = Status.from_json(alice.status(alice.submit("--hold", "--", "true")))
    with bob.acting(), pytest.raises(SpoolError, match="belongs to alice"):
        top_actions.carry_out(top_actions.kill, SpoolClient(shared.layout, print), seen)
    with Terminal(shared, "top") as terminal:
        terminal.shows("alice", "held")
        terminal.press("k")
        terminal.shows("of alice? [y/N]")
        terminal.press("y")
        assert alice.final(seen.id)["locked_by"] == "root"
