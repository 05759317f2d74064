"""How many messages a stream of jobs causes, and how late they come."""

import pytest

from spooler.daemon.notifying.dispatch import Channel
from spooler.daemon.store.owed import Owed
from spooler.model.states import State

HOUR = 3600


def messages_for(ends, urgent=(), kind="end"):
    """For jobs that end at these seconds, each message's time and the times of the jobs in it."""
    channel, sent = Channel(0), []
    for now in range(max(ends) + HOUR):
        if now in ends:
            is_failure = now in urgent and kind == "end"
            channel.add(Owed(now, now, "ada", kind if now in urgent else "end", State.COMPLETED, is_failure), now)
        while channel.waiting and not channel.wait(now):
            sent.append((now, [owed.job for owed in channel.take(now)]))
    assert [job for _, jobs in sent for job in jobs] == list(ends)
    return sent


@pytest.mark.parametrize("ends", [range(0, HOUR, 120), range(0, 8 * HOUR, 61), range(20)])
def test_jobs_at_a_persons_pace_each_get_a_message_at_once(ends):
    assert messages_for(ends) == [(end, [end]) for end in ends]


@pytest.mark.parametrize("gap", [1, 20])
def test_flood_causes_a_burst_and_then_six_messages_an_hour_and_its_end_is_told_soon(gap):
    sent = messages_for(ends := range(0, 10 * HOUR, gap))
    assert len([at for at, _ in sent if HOUR <= at < 9 * HOUR]) == 6 * 8
    assert sent[-1][0] - ends[-1] <= 60


@pytest.mark.parametrize("kind", ["end", "limit", "idle"])
def test_failure_or_warning_waits_at_most_a_minute_even_in_a_flood(kind):
    urgent = range(25, HOUR, 311)
    waits = [at - job for at, jobs in messages_for(range(HOUR), urgent, kind) for job in jobs if job in urgent]
    assert len(waits) == len(urgent) and max(waits) <= 60
