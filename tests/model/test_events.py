"""The table of states and events, and what other users may see of a status."""

import pytest

from spooler.model.events import TRANSITIONS, Change, Event, transition
from spooler.model.states import ReasonCode, State
from spooler.model.status import Allocation, Request, Status, Usage

STARTED, ENDED = "2026-01-01T00:00:00.000Z", "2026-01-01T01:00:00.000Z"


def job(state, **fields):
    return Status(1, "name", "user", state, "reason", "code", **fields)


@pytest.mark.parametrize("state", State)
def test_only_the_tables_events_can_happen(state):
    for event in Event:
        change = Change(event, ReasonCode.QUEUE, "why")
        if target := TRANSITIONS.get((state, event)):
            changed, entry = transition(job(state, ended=STARTED if state.is_final else None), change)
            assert changed.state is target.state and bool(changed.ended) == target.state.is_final
            assert (entry and (entry.event, entry.state)) == (None if event is Event.EXPLAIN else (event, target.state))
        else:
            with pytest.raises(AssertionError, match=f"{event} cannot happen"):
                transition(job(state), change)


def test_job_starts_only_from_the_queue_and_a_rejected_one_never_does():
    assert {state for (state, _), to in TRANSITIONS.items() if to.state is State.RUNNING} == {"queued", "running"}
    assert {to.state for (state, _), to in TRANSITIONS.items() if state is State.REJECTED} == {"rejected"}


def test_attempts_end_records_what_it_booked_and_used_and_a_retry_forgets_it():
    running = job(State.RUNNING, started=STARTED, request=Request(2, 100, 1, 60), allocation=Allocation((0, 1), (3,)))
    facts = {"ended": ENDED, "exit_code": 7, "usage": Usage(1.5, 90)}
    failed, entry = transition(running, Change(Event.FAIL, ReasonCode.EXIT_CODE, "exit code 7", fields=facts))
    assert (entry.started, entry.time, entry.cpus, entry.mem, entry.cards) == (STARTED, ENDED, 2, 100, (3,))
    assert (entry.exit_code, entry.cpu_seconds, entry.peak_mem) == (7, 1.5, 90)
    again, entry = transition(failed, Change(Event.RETRY, by="ann"))
    assert again == job(State.QUEUED, request=running.request, attempt=2)._replace(
        reason="waiting for its turn", reason_code="queue", earlier_attempts=[failed.attempt_json()]
    )
    assert (entry.by, entry.attempt, entry.is_attempt) == ("ann", 2, False)


def test_attempt_that_never_started_uses_up_no_number():
    cancelled, _ = transition(job(State.QUEUED), Change(Event.KILL))
    assert transition(cancelled, Change(Event.RETRY))[0].attempt == 1


def test_other_users_see_only_the_listed_fields_and_no_reason_that_is_not_listed():
    secret = Status(*(f"secret {name}" for name in Status._fields))._replace(state=State.RUNNING, reason_code="new")
    seen = {name for name, value in secret.public()._asdict().items() if "secret" in str(value)}
    assert seen == {
        *("id", "task", "user", "attempt", "submitted", "started", "ended", "request", "allocation", "usage"),
        *("grace", "priority", "tasks", "at_once", "pool", "after", "after_any", "retries_left", "retry_at"),
        "preemptible",
        *("begin", "task_ids", "growing"),
    }
    assert job(State.QUEUED)._replace(reason_code="cpus").public().reason == "reason"
