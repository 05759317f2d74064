"""Decides which requests the page answers. Every user of the machine can reach its port, and so can any web site
that the caller has open.

The token is never in a cookie: a browser sends a host's cookies to all of its ports, and so to other users' servers.
The page's script keeps it in the browser's storage for this one origin, and sends it in a header.
"""

import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spooler.web import plotly
from spooler.web.templating import html

LOOPBACK_NAMES = ("127.0.0.1", "localhost", "[::1]")
"""What the header Host may name. Any port will do, since ``ssh -L`` may use another on the far side."""

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    """Middleware that checks a request's origin and token. Only the static files, which hold no data, need no token."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_static = scope["path"].startswith("/static/")

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                is_lasting = scope["path"] == plotly.URL and message["status"] in (200, 304)
                caching = "max-age=31536000, immutable" if is_lasting else "no-cache" if is_static else "no-store"
                MutableHeaders(scope=message).update(_HEADERS | {"Cache-Control": caching})
            await send(message)

        await (self._refusal(Request(scope), is_static) or self._app)(scope, receive, with_headers)

    def _refusal(self, request: Request, is_static: bool) -> Response | None:
        own_origin = f"http://{request.headers['host']}"
        if request.headers.get("origin", own_origin) != own_origin:
            return PlainTextResponse("Requests from other pages are refused.", 403)
        given = request.headers.get("authorization", "").removeprefix("Bearer ")
        if not given and request.method in ("GET", "HEAD"):  # a link or a form alone must not change a job
            given = request.query_params.get("token", "")
        if is_static or secrets.compare_digest(given.encode(errors="replace"), self._token):
            return None
        return html("locked.html", 403, was_given=bool(given))
