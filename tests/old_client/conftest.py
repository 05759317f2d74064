"""A real installation on Python 3.10, the oldest that the client supports. The daemons run on this Python.

pip fetches its dependencies, so these tests run only when they are named: make test-old-client.
"""

import contextlib
import os
import subprocess

import pytest

import lab
from harness import REPOSITORY, python_or_skip


@pytest.fixture(scope="session")
def old_python():
    given = os.environ.get("OLD_CLIENT_PYTHON") or python_or_skip(10)
    for_everyone = contextlib.nullcontext(given) if os.geteuid() else lab.public_base(given, "python3.10")
    with for_everyone as base, lab.public_folder() as folder:
        subprocess.run([base, "-m", "venv", folder], check=True, umask=0o022)
        subprocess.run([folder / "bin/pip", "install", "--quiet", REPOSITORY], check=True, umask=0o022)
        yield folder / "bin/python"


class OldClient:
    """A user who runs the installation on 3.10. ``spool`` is how the tests see that user's jobs."""

    def __init__(self, spool, python, identity):
        self.spool, self.python, self.identity = spool, python, identity
        self.uid = identity.get("user", os.geteuid())
        spool.spoolctl = str(python.with_name("spoolctl"))

    def run(self, source, *arguments):
        """Runs a script, and returns the lines that it printed."""
        (script := self.spool.scratch / "script.py").write_text(source)
        command, where = [self.python, script, *arguments], {"cwd": self.spool.scratch, "env": self.spool.env}
        done = subprocess.run(command, capture_output=True, text=True, **where, **self.identity)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()


@pytest.fixture
def alone(idle, old_python):
    """The owner of a personal spool whose daemon has not been started."""
    return OldClient(idle, old_python, {})


@pytest.fixture
def member(shared, old_python):
    """A user of a shared spool whose daemon has not been started."""
    return OldClient(shared.user("alice"), old_python, lab.identity("alice"))


@pytest.fixture(params=["personal", "shared"])
def client(request):
    """A user of each kind of spool, with its daemon running."""
    is_shared = request.param == "shared"
    request.getfixturevalue("shared" if is_shared else "idle").start()
    return request.getfixturevalue("member" if is_shared else "alone")
