"""Servers on loopback that stand in for a webhook and a mail server, and keep what they are sent."""

import contextlib
import email
import email.policy
import json
import select
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import until

SECRET = "s3cr3t-t0ken"


class Webhook(ThreadingHTTPServer):
    """Answers each request with the next of ``codes``, and then with 200. While ``is_open`` is clear, it hangs."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"json://127.0.0.1:{self.server_port}/{SECRET}"
        self.codes, self.tries, self.messages = [], [], []
        self.is_open = threading.Event()
        self.is_open.set()

    @property
    def titles(self):
        return [message["title"].rpartition(" on ")[0] for message in self.messages]

    def message(self, number=1):
        until(lambda: len(self.messages) >= number)
        return self.messages[number - 1]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.tries.append(self.path)
        self.server.is_open.wait()
        if select.select([self.connection], [], [], 0)[0]:  # the sender has given up meanwhile
            return
        if (code := self.server.codes.pop(0) if self.server.codes else 200) == 200:
            self.server.messages.append(message)
        with contextlib.suppress(OSError):
            self.send_response(code, f"about {self.path}")
            self.send_header("Content-Length", "0")
            self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def webhook():
    with Webhook() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.is_open.set()
            server.shutdown()


@contextlib.contextmanager
def mail_server():
    """Yields its URL, and the list that gets each mail with its recipients."""
    from aiosmtpd.controller import Controller  # conftest.py imports this module also where that is not installed

    mails = []

    class Keeper:
        async def handle_DATA(self, server, session, envelope):
            mails.append((envelope.rcpt_tos, email.message_from_bytes(envelope.content, policy=email.policy.default)))
            return "250 OK"

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (server := Controller(Keeper(), hostname="127.0.0.1", port=port)).start()
    try:
        yield f"mailto://127.0.0.1:{port}?smtp=127.0.0.1&from=spool@lab.test&to=ada@lab.test", mails
    finally:
        server.stop()


def settle(spool, *jobs):
    """Waits until these jobs have ended and all that they are owed has been carried out. Returns the last's status."""
    statuses = [spool.final(job) for job in jobs]
    until(lambda: not spool.ask("load")["notifications"])
    return statuses and spool.status(statuses[-1]["id"])


def daemon_with(change):
    """The command for a daemon that first runs this statement, to shorten a limit that no setting does."""
    return (
        sys.executable,
        "-c",
        f"import sys; {change}; from spooler.daemon.__main__ import main; main(sys.argv[1], False)",
    )
