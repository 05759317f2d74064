"""The page's routes, and the answers to errors."""

from collections.abc import Callable

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from spooler.model.errors import SpoolError, explain
from spooler.model.layout import Layout
from spooler.model.target import NoSuchJob
from spooler.web import plotly
from spooler.web.guard import LOOPBACK_NAMES, Guard
from spooler.web.views import actions, curves, job, jobs, log, server, sweep, usage
from spooler.web.visit import Site, Visit

View = Callable[[Visit], Response]


def make_app(layout: Layout, token: str) -> Starlette:
    site = Site(layout)

    def route(path: str, view: View, on_error: str = "error.html", method: str = "GET") -> Route:
        def answer(request: Request) -> Response:
            visit = Visit(site, request)
            try:
                visit.ping()
                return view(visit)
            except (SpoolError, OSError) as error:
                status = 503 if visit.finds_outage() else 404 if isinstance(error, NoSuchJob) else 400
                return visit.render(on_error, status, error=explain(error))

        return Route(path, answer, methods=[method])

    routes = [
        Mount(plotly.PREFIX, StaticFiles(directory=plotly.FOLDER)),
        Mount("/static", StaticFiles(packages=[("spooler.web", "static")])),
        route("/", server.page),
        route("/jobs", jobs.page),
        route("/jobs/{job}", lambda visit: (sweep if visit.job.tasks else job).page(visit)),
        route("/jobs/{job}/log", log.part, "error_part.html"),
        route("/jobs/{job}/curves", curves.part, "error_part.html"),
        route("/jobs/{job}/runs", sweep.runs_part, "error_part.html"),
        route("/jobs/{job}/actions/{action}", actions.question, "error_part.html"),
        route("/jobs/{job}/actions/{action}", actions.carry_out, "error_part.html", "POST"),
        route("/usage", usage.page),
        route("/usage.csv", usage.as_csv, "error_part.html"),
        route("/{path:path}", lambda visit: visit.render("error.html", 404, error="there is no such page")),
    ]
    middleware = [
        Middleware(TrustedHostMiddleware, allowed_hosts=LOOPBACK_NAMES, www_redirect=False),
        Middleware(Guard, token=token),
        Middleware(GZipMiddleware, compresslevel=1),
    ]
    return Starlette(routes=routes, middleware=middleware)
