"""``spoolctl web`` as a user starts it, and the real Chromium that looks at it."""

import contextlib
import shutil
import signal
import subprocess
import urllib.error
import urllib.request
from typing import NamedTuple

import lab

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "needs Chromium on PATH; on Debian, run apt-get install chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        try:
            yield browser
        finally:
            browser.close()


class Answer(NamedTuple):
    status: int
    text: str
    headers: object


class Web:
    """A running ``spoolctl web`` of one user, or of a personal spool's owner."""

    def __init__(self, spool, *words):
        command = [spool.spoolctl, "web", *map(str, words)]
        if isinstance(spool, lab.Member):  # in the daemon's view of the accounts, so that it knows its user's name
            ids = lab.identity(spool.name)
            groups = f"--groups={','.join(map(str, [ids['group'], *ids['extra_groups']]))}"
            become = "setpriv", f"--reuid={ids['user']}", f"--regid={ids['group']}", groups
            command = spool.lab.in_namespace(*become, *command)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, env=spool.env, cwd=spool.scratch, **pipes)
        self.url = self.process.stdout.readline().strip()
        assert self.url, self.process.communicate()[1]
        self.origin, _, self.token = self.url.partition("/?token=")
        self.port = int(self.origin.rpartition(":")[2])

    def at(self, path):
        """The URL that opens a view in a browser which has not seen the token."""
        return f"{self.origin}{path}{'&' if '?' in path else '?'}token={self.token}"

    def ask(self, path, method="GET", **headers):
        """A header that is None is left out."""
        headers = {"Authorization": f"Bearer {self.token}"} | headers
        given = {name: value for name, value in headers.items() if value is not None}
        request = urllib.request.Request(self.origin + path, headers=given, method=method)
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return Answer(response.status, response.read().decode(), response.headers)

    def stop(self):
        """Returns what it has printed since the URL."""
        self.process.send_signal(signal.SIGINT)
        said = self.process.stdout.read() + self.process.stderr.read()
        self.process.communicate()
        assert "Traceback" not in said, said[-4000:]
        return said

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.returncode is None:
            self.stop()
