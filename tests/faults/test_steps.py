"""Each durable step of each process, struck in turn. Without --soak, a seeded few."""

import itertools

import pytest

from faults import stories
from faults.interposer import Fault, Role
from faults.rig import on_both_kinds
from faults.trial import Trial
from harness import is_alive, skip_without_cgroups, until

STORIES = {
    Role.client: [stories.command, stories.python_map, stories.automatic_chunks],
    Role.daemon: [
        *(stories.command, stories.copied_script, stories.retried_function, stories.sweep),
        *(stories.bad_drop, stories.withdrawn_drop, stories.kill_retry_clean),
        *(stories.updated_while_waiting, stories.updated_while_running, stories.job_that_waits_for_maintenance),
        *(stories.requeued_after_a_timeout, stories.requeued_after_its_launcher_died, stories.preempted),
        *(stories.requeued_on_request, stories.slurm_script_with_scratch_whose_launcher_died),
        stories.script_with_on_end,
        *(stories.leased_commands, stories.lease_whose_task_is_killed, stories.automatic_chunks),
    ],
    Role.launcher: [
        *(stories.copied_script, stories.script_with_an_output_file, stories.retried_function, stories.sweep),
        *(stories.requeued_after_a_timeout, stories.leased_commands, stories.leased_calls),
        stories.automatic_chunks,
    ],
    Role.job: [  # a lease's runner counts as a job's process
        *(stories.function, stories.script_with_an_output_file, stories.retried_function),
        *(stories.leased_commands, stories.leased_calls, stories.automatic_chunks),
    ],
}
ENDS = {
    stories.bad_drop: "rejected",
    stories.withdrawn_drop: "cancelled",
    stories.updated_while_running: "timeout",
    stories.requeued_after_a_timeout: "timeout",
    stories.lease_whose_task_is_killed: "cancelled",
}
SWEEPS = (
    *(stories.sweep, stories.automatic_chunks),
    *(stories.leased_commands, stories.leased_calls, stories.lease_whose_task_is_killed),
)
RECOVERY_STEPS = 25


@pytest.fixture
def strike(rig, promises, interposer):
    """Plays a story with one step struck, and checks the promises."""
    if rig.interpose(interposer).start().full_user:
        promises.fill_one_users_space()
    names = (f"job{number}" for number in itertools.count(1))

    def strike(story, victim, fault, step, recovery_steps=()):
        with Trial(promises, next(names), victim, fault, step, recovery_steps) as trial:
            state = story(trial)
            trial.end()
            allowed = {ENDS.get(story, "completed")}
            if trial.struck and (victim is Role.client or fault in (Fault.full, Fault.broken)):
                allowed.add(False)
            if trial.struck and (
                fault is Fault.broken or (fault is Fault.crash and victim in (Role.launcher, Role.job))
            ):
                allowed |= {"lost", "failed"}
            assert state in allowed, rig.status(trial.name)
            if state == "failed" and fault is not Fault.crash and story not in SWEEPS:
                assert fault.words in rig.status(trial.name)["reason"], rig.status(trial.name)["reason"]
            promises.check_new()
        rig.skip(30)  # or each recovery would write the status files of all earlier trials again
        return trial

    return strike


def strike_every_step(strike, story, victim, fault, recovery_steps=tuple):
    """Until N is past the last."""
    trials = (strike(story, victim, fault, step, recovery_steps()) for step in itertools.count(1))
    struck = [len(trial.struck) for trial in itertools.takewhile(lambda trial: trial.struck, trials)]
    print(f"{len(struck)} steps, {sum(struck)} faults")
    assert struck, "the interposer saw no step"


@pytest.mark.soak
@on_both_kinds
@pytest.mark.parametrize("fault", Fault, ids=lambda fault: fault.name)
@pytest.mark.parametrize(
    ("victim", "story"),
    [pytest.param(victim, story, id=f"{victim.name}-{story.__name__}") for victim in Role for story in STORIES[victim]],
)
def test_promises_hold_whichever_step_is_struck(strike, promises, chance, victim, story, fault):
    strike_every_step(strike, story, victim, fault, lambda: [chance.randint(1, RECOVERY_STEPS)])
    promises.check()


@pytest.mark.soak
@on_both_kinds
def test_promises_hold_when_each_recovery_crashes_a_step_later_than_the_last(strike, promises):
    strike_every_step(strike, stories.retried_function, Role.daemon, Fault.crash, lambda: itertools.count(1))
    promises.check()


@pytest.mark.soak
@on_both_kinds
@pytest.mark.parametrize("means", ["cgroups", "polling"])
def test_crash_at_any_step_of_a_launcher_leaves_no_detached_process(strike, rig, promises, means):
    rig.uses_cgroups = means == "cgroups"
    if rig.uses_cgroups:
        skip_without_cgroups()
    rig.configure().restart()
    strike_every_step(strike, stories.script_that_leaves_a_process, Role.launcher, Fault.crash)
    promises.check()


@on_both_kinds
def test_crash_at_any_step_of_the_daemon_loses_no_job_and_runs_none_twice(strike, promises):
    strike_every_step(strike, stories.function, Role.daemon, Fault.crash)
    promises.check()


def test_crash_at_any_step_of_a_runner_costs_at_most_one_task_and_runs_none_twice(strike, promises):
    skip_without_cgroups()
    strike_every_step(strike, stories.leased_commands, Role.job, Fault.crash)
    promises.check()


def test_crash_at_any_step_of_an_automatic_chunk_loses_no_call_and_makes_none_twice(strike, promises):
    strike_every_step(strike, stories.automatic_chunks, Role.job, Fault.crash)
    promises.check()


def test_crash_at_every_step_of_a_rebuild_costs_nothing(rig, promises, interposer):
    done = rig.interpose(interposer).start().final(promises.script("done"))
    rig.ask("pause", reason="")
    before = [done, rig.when(promises.script("waiting"), reason_code="paused")]
    rig.crash()
    with open(rig.layout.ledger_log, "r+b") as log:
        log.seek(4096)
        log.write(bytes(100))
    damaged = {path.name: path.read_bytes() for path in (rig.layout.ledger, rig.layout.ledger_log)}
    for step in itertools.count(1):  # each crash comes on top of those before it
        rig.board.arm(Role.daemon, Fault.crash, step)
        rig.start().board.disarm()
        if rig.pid() and not rig.board.struck:
            break
        until(lambda: not is_alive(rig.forked))
        assert rig.board.struck, "the daemon does not start"
    assert "the ledger was rebuilt" in rig.log()
    assert [rig.status("done"), rig.when("waiting", reason_code="paused")] == before
    assert {path.name: path.read_bytes() for path in rig.layout.damaged.glob("*/*")} == damaged
    rig.ask("resume")
    assert [job["state"] for job in promises.check()] == ["completed"] * 2


@on_both_kinds
@pytest.mark.parametrize("victim", Role, ids=lambda victim: victim.name)
def test_promises_hold_at_steps_chosen_by_the_seed(strike, promises, chance, victim):
    for story in STORIES[victim]:
        steps = strike(story, victim, Fault.glitch, 0).steps
        assert steps, "the interposer saw no step"
        for fault in (Fault.crash, chance.choice([Fault.full, Fault.glitch, Fault.broken])):
            strike(story, victim, fault, chance.randint(1, steps), [chance.randint(1, RECOVERY_STEPS)])
    promises.check()
