"""Defines ``Visit``, which is what a view has to answer one request with."""

import contextlib
import os
import socket
import time
import zlib
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import Response

from spooler.client.connection import DaemonDown, NoAnswerYet, send
from spooler.client.spool_client import SpoolClient
from spooler.model import api
from spooler.model.errors import SpoolError, quote, suggest
from spooler.model.layout import Layout, own_name
from spooler.model.status import Status
from spooler.model.target import Key, NoSuchJob, parse_target
from spooler.model.units import parse_count
from spooler.web.cache import Cache
from spooler.web.templating import html

_COLOURS = 10
"""How many colours ``page.css`` has for users and curves."""
_PATIENCE = 5.0


@dataclass(frozen=True)
class Site:
    """What lasts from one request to the next."""

    layout: Layout
    answers: Cache = field(default_factory=lambda: Cache(32))
    """The daemon's answers. They are forgotten whenever the user changes a job."""
    curves: Cache = field(default_factory=lambda: Cache(64))
    sweeps: Cache = field(default_factory=lambda: Cache(4))


class Visit:
    """One request, with a client of its own. What that client warns of is shown in the answer."""

    def __init__(self, site: Site, request: Request) -> None:
        self.site = site
        self.request = request
        self.query = {key: value for key, value in request.query_params.items() if key != "token" and value.strip()}
        self.warnings: list[str] = []
        self.client = SpoolClient(site.layout, self.warnings.append)
        self.outage: DaemonDown | None = None
        """Why the daemon cannot be asked, once that has been found."""
        self.user = own_name()
        self.host = socket.gethostname()

    def ping(self) -> None:
        """Finds out whether the daemon is up. It raises if that hangs, since so would each further request."""
        if self.finds_outage() and self.is_hung:
            self.need_daemon()

    def finds_outage(self) -> bool:
        """Asks the daemon, unless it is known to be down. After an error, this tells whether that was the cause."""
        try:
            if not self.outage:
                send(self.site.layout, api.Ping(), _PATIENCE)
        except DaemonDown as down:
            self.outage = down
        except SpoolError:  # it is up, and refuses the caller, as the view's own requests will find
            pass
        return bool(self.outage)

    @property
    def is_hung(self) -> bool:
        return isinstance(self.outage, NoAnswerYet)

    def need_daemon(self) -> None:
        if self.outage:
            raise self.outage

    @cached_property
    def job(self) -> Status:
        """The job, task or sweep whose id is in the path."""
        if not isinstance(key := parse_target(text := self.request.path_params["job"]), Key):
            raise NoSuchJob(f"{quote(text)} is not a job's id")
        quiet = SpoolClient(self.site.layout, lambda _: None)  # the page says itself that the daemon is down
        if self.outage:
            return quiet.find([str(key)])[0]
        if found := quiet.send(api.Find(jobs=[str(key)], skips_unknown=True)).jobs:
            return found[0]
        raise NoSuchJob(f"there is no {'task' if key.is_task else 'job'} {key}")

    def count(self, key: str) -> int | None:
        """Returns a whole number from the query, or None if it is not there."""
        try:
            return parse_count(self.query[key], most=1 << 59) if key in self.query else None
        except ValueError as error:
            raise SpoolError(f"{key} {quote(self.query[key])} {error}") from None

    def choice(self, key: str, among: Collection[str]) -> str | None:
        if (value := self.query.get(key)) is not None and value not in among:
            raise SpoolError(f"{key} cannot be {quote(value)}; {suggest(value, among)}")
        return value

    def link(self, part: str = "", /, **changes: object) -> str:
        """Returns the URL of this view, or of a part of it, with these keys of the query set, or with None removed."""
        job = self.request.path_params.get("job")
        path = (f"/jobs/{self.job.key}" if job else self.request.url.path) + part
        query = urlencode({key: v for key, v in (self.query | changes).items() if v is not None}, errors="replace")
        return f"{path}?{query}" if query else path

    @cached_property
    def users(self) -> list[str]:
        """The users who have an inbox on a shared spool."""
        with contextlib.suppress(OSError):
            return sorted(os.listdir(self.site.layout.users))
        return []

    def colour_of(self, user: str) -> int:
        """Returns the number of a user's colour, which is the same in every view."""
        if user in self.users:
            return self.users.index(user) % _COLOURS
        return zlib.crc32(user.encode(errors="replace")) % _COLOURS if user != self.user else 0

    def notices(self) -> list[str]:
        return [] if self.outage else self.site.answers.get("notices", self.client.notices)

    def render(self, template: str, status: int = 200, /, **values: object) -> Response:
        response = html(template, status, visit=self, zone=time.strftime("%Z"), **values)
        if status == 200 and self.request.headers.get("if-none-match") == response.headers["etag"]:
            return Response(status_code=304)
        return response
