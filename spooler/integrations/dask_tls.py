"""Keeps one TLS connection's end from breaking a Dask cluster's other connections.

Dask closes a connection without TLS's closing message. A recent OpenSSL, such as conda-forge's, then records an error
that Python does not clear, and the thread's next reads from healthy connections raise BrokenPipeError
(https://github.com/python/cpython/issues/148594). Dask's messages carry their length, so such an end can safely count
as a normal one.
"""

import ssl
from typing import Any

from spooler.model.extras import needs

with needs("dask"):
    from distributed import Security

_IGNORE_ABRUPT_END = getattr(ssl, "OP_IGNORE_UNEXPECTED_EOF", 0)  # OpenSSL before 3.0 lacks it, and does not need it


class TolerantSecurity(Security):
    """TLS settings under which a peer may close a connection abruptly."""

    def get_connection_args(self, role: str) -> Any:
        return _tolerant(super().get_connection_args(role))  # type: ignore[no-untyped-call]

    def get_listen_args(self, role: str) -> Any:
        return _tolerant(super().get_listen_args(role))  # type: ignore[no-untyped-call]


def _tolerant(arguments: dict[str, Any]) -> dict[str, Any]:
    if context := arguments["ssl_context"]:
        context.options |= _IGNORE_ABRUPT_END
    return arguments
