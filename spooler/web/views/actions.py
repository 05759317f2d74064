"""Kill, hold, release, retry and extend: which a job offers, the question before each, and carrying it out."""

from functools import partial

from starlette.responses import Response

from spooler.cli.views import plain, top_actions
from spooler.client.spool_client import SpoolClient
from spooler.model import api
from spooler.model.errors import SpoolError, quote
from spooler.model.options import parse_options
from spooler.model.states import FAILURES, State
from spooler.model.status import Status
from spooler.model.units import parse_duration
from spooler.model.update import parse_update
from spooler.web.visit import Visit

_PAST = {"hold": "held", "release": "released", "extend": "extended", "retry": "retried", "kill": "killed"}


def offered(job: Status) -> list[str]:
    """Returns the actions that make sense for a job now. It is the daemon that decides whether the caller may."""
    if not job.id or job.is_redacted:
        return []
    states, is_live = set(job.tasks or [job.state]), not job.state.is_final
    can_run_again = job.state is not State.REJECTED and not job.interactive and not job.was_withdrawn
    applies = {
        "hold": State.QUEUED in states,
        "release": State.HELD in states,
        "extend": is_live and job.request.time,
        "retry": states & FAILURES if is_live else can_run_again,
        "kill": is_live,
    }
    return [action for action, does in applies.items() if does]


def _action(visit: Visit) -> str:
    """Returns the action that the path names. It raises if the job has changed so that it no longer offers that."""
    visit.need_daemon()
    action, job = str(visit.request.path_params["action"]), visit.job
    if action not in _PAST:
        raise SpoolError(f"there is no action {quote(action)}")
    if job.is_redacted:
        raise SpoolError(f"job {job.key} belongs to {job.user}")
    if action not in offered(job):
        why = "has no time limit" if action == "extend" and not job.state.is_final else job.state.predicate
        raise SpoolError(f"{plain.label(job)} {why}, so it cannot be {_PAST[action]}")
    return action


def question(visit: Visit) -> Response:
    action = _action(visit)
    failed = sum(count for state, count in (visit.job.tasks or {}).items() if state in FAILURES)
    return visit.render("question.html", action=action, job=visit.job, failed=failed)


def carry_out(visit: Visit) -> Response:
    """The question's fields come in the query."""
    name, job, given = _action(visit), visit.job, visit.query
    if name == "retry" and given.get("ended") != job.ended:
        raise SpoolError(f"{plain.label(job)} has changed since you were asked; it {job.state.predicate}")
    limits = parse_options({key: given[key] for key in ("time", "mem", "gpu_mem") if key in given})
    actions: dict[str, top_actions.Action] = {
        "hold": top_actions.hold,
        "release": top_actions.release,
        "extend": partial(_extend, by=given.get("by", "")),
        "retry": partial(top_actions.retry, limits=limits.spelled()),
        "kill": top_actions.kill,
    }
    try:
        return visit.render("done.html", message=top_actions.carry_out(actions[name], visit.client, job))
    except SpoolError:
        if not visit.finds_outage():
            raise
        # It was up a moment ago, so it may have had the request.
        raise SpoolError(f"{visit.outage}, and it is not known whether {plain.label(job)} was {_PAST[name]}") from None
    finally:
        visit.site.answers.clear()


def _extend(client: SpoolClient, name: str, seen: Status, by: str) -> str:
    try:
        seconds = parse_duration(by.strip().removeprefix("+"), needs_unit=True)
    except ValueError as error:
        raise SpoolError(f"{quote(by)} {error}") from None
    change = parse_update({"time": f"+{seconds:.3f}s"})
    answer = client.send(api.Update(jobs=[name], options=change.spelled()), patience=None)
    if not answer.changes:
        raise SpoolError("; ".join(answer.left_out) or f"{plain.label(seen)} was not changed")
    return "; ".join([f"{plain.label(seen)}: {answer.changes[0]}", *answer.notes, *answer.left_out])
