"""How many messages a stream of jobs can cause."""

import pytest

from spooler.daemon.notifying.allowance import BURST, EVERY, QUIET_FOR, Allowance

DAY = 86400


@pytest.mark.parametrize("is_idle", [False, True])
def test_day_of_jobs_causes_a_burst_and_then_six_messages_an_hour(is_idle):
    allowance, now, sent = Allowance(0), 0, 0
    while (now := now + allowance.wait(now, now if is_idle else None)) < DAY:
        allowance.take(now)
        sent += 1
    assert BURST + 143 <= sent <= BURST + 149


def test_summary_is_followed_by_a_pause_even_within_the_burst():
    (allowance := Allowance(0)).take(0, is_summary=True)
    assert (allowance.wait(0, None), allowance.wait(0, idle_since=0)) == (60, QUIET_FOR)


def test_summary_that_closes_a_batch_does_not_wait_for_its_turn():
    allowance = Allowance(0)
    for _ in range(BURST):
        assert allowance.wait(0, None) == 0
        allowance.take(0)
    assert (allowance.wait(0, None), allowance.wait(0, idle_since=0)) == (EVERY, QUIET_FOR)
