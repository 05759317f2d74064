"""The view Jobs: those that run, those that wait, and the history, each a page at a time."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from starlette.responses import Response

from spooler.client import offline
from spooler.client.boxes import own_boxes
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.selector import Selector, parse_selector
from spooler.model.states import FAILURES, WAITING, State
from spooler.model.status import Status
from spooler.web.views.actions import offered
from spooler.web.visit import Visit

FILTERS = ("name", "user", "state", "since", "until", "mine")
_ROWS = 50
_READ_WHILE_DOWN = 2000
_SECTIONS = {
    "waiting": {*WAITING, State.INCOMPLETE},
    "running": {State.RUNNING},
    "history": {state for state in State if state.is_final},
}
"""In the order in which jobs move, and in which they are fetched, so that a job that moves on is not missed."""
_STATE_CHOICES: dict[str, str] = {
    "running": "Running",
    "queued,held": "Waiting",
    "held": "Held",
    ",".join(sorted(FAILURES)): "Any failure",
    **{state: state.replace("_", " ").capitalize() for state in State if state.is_final},
}


@dataclass(frozen=True)
class Section:
    """One page of one of the three tables."""

    jobs: list[Status]
    after: int | None
    """The id from which the next page goes on, or None if this is the last."""


def page(visit: Visit) -> Response:
    given, error, sections, forecasts = visit.query, None, dict[str, Section](), dict[str, api.JobForecast]()
    with ThreadPoolExecutor(1) as pool:
        use = pool.submit(use_of_running, visit)  # it mostly waits
        try:
            key = "jobs", bool(visit.outage), *sorted(given.items())
            sections, forecasts = visit.site.answers.get(key, lambda: _fetch(visit))
        except SpoolError as refusal:  # the filters stay on the page, so that the user can mend them
            if not visit.outage and visit.finds_outage():
                raise
            error = str(refusal)
    return visit.render(
        "jobs.html",
        400 if error else 200,
        error=error,
        sections=sections,
        forecasts=forecasts,
        live=use.result(),
        is_filtered=any(key in given for key in FILTERS),
        state_choices=_STATE_CHOICES,
        notices=visit.notices(),
        offered=(lambda _: []) if visit.outage else offered,
        read_while_down=_READ_WHILE_DOWN,
    )


def use_of_running(visit: Visit) -> Mapping[str, api.JobUse]:
    return {} if visit.outage else {use.job: use for use in visit.client.send(api.Use()).jobs}


def _selector(given: Mapping[str, str]) -> Selector:
    """A name with no wildcard matches wherever it stands in a job's name, as in any search box."""
    name = given.get("name", "").strip() or None
    if name and not set(name) & set("*?["):
        name = f"*{name}*"
    states = [given["state"]] if "state" in given else []
    return parse_selector(given.get("user"), "mine" in given, name, states, given.get("since"), given.get("until"))


def _fetch(visit: Visit) -> tuple[dict[str, Section], dict[str, api.JobForecast]]:
    where, client, sections = _selector(visit.query), visit.client, dict[str, Section]()
    on_disk = offline.listing(own_boxes(client.layout), True, _READ_WHILE_DOWN) if visit.outage else None
    for name, all_states in _SECTIONS.items():
        if not (states := sorted(state.value for state in all_states if not where.states or state in where.states)):
            continue
        search = api.Search(
            where=where.but(states=states), most=_ROWS, newest_first=name == "history", after=visit.count(name)
        )
        found = client.send(search) if on_disk is None else _search(client.matching(on_disk, search.where), search)
        ids = {job.id for job in found.jobs if job.id}
        for earlier, section in sections.items():
            sections[earlier] = replace(section, jobs=[job for job in section.jobs if job.id not in ids])
        sections[name] = Section(found.jobs, found.after)
    shown = [job for section in sections.values() for job in section.jobs]
    return sections, {} if visit.outage else client.forecasts(shown)


def _search(jobs: list[Status], search: api.Search) -> api.Page:
    """Returns the page that the daemon would, of jobs that match and are in order of id."""
    if search.newest_first:
        jobs = [job for job in reversed(jobs) if not search.after or job.id < search.after]
    else:
        jobs = [job for job in jobs if not job.id or job.id > (search.after or 0)]
    return api.Page(jobs=jobs[: search.most], after=(jobs[search.most :] and jobs[search.most - 1].id) or None)
