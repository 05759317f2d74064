"""Scripts such as researchers write print the same under ``Spool`` as under a ``ProcessPoolExecutor`` that forks."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness import Spool, write

pytestmark = pytest.mark.xdist_group("differential")

_, *PARTS = re.split(
    r"(?m)^=== (\w+)\n(?:(refused|warned): (.*)\n)?", Path(__file__).with_name("scripts.txt").read_text()
)
SCRIPTS = {PARTS[start]: PARTS[start + 1 : start + 4] for start in range(0, len(PARTS), 4)}

# A pool forks at its first submit, so each call gets a new one, and sees the script as it is then.
FORKING = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

class Pools:
    def __getattr__(self, name):
        def call(*args, **kwargs):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                return getattr(pool, name)(*args, **kwargs)
        return call

pool = Pools()
"""
SPOOLING = "import spooler\npool = spooler.Spool()\n"
RUN = "def run(*call):\n    return pool.submit(*call).result(100)\n"

PROJECT = {
    "config.py": """
import argparse, pathlib
LR = 0.1
VERBOSE = False
OPTIONS = {"batch": 8}
DATA = pathlib.Path("/data")
ARGS = argparse.Namespace(depth=18)
class Defaults:
    epochs = 1
def set_verbose():
    global VERBOSE
    VERBOSE = True
""",
    "helper.py": """
import pickle
import config
from config import OPTIONS
FUNCTIONS = {}
def settings():
    return config.LR, config.VERBOSE, OPTIONS, config.DATA, config.ARGS, config.Defaults.epochs
def register(function):
    FUNCTIONS[function.__name__] = function
    return function
def apply(name, value):
    return FUNCTIONS[name](value)
def restore(path):
    with open(path, "rb") as file:
        return pickle.load(file)
""",
    "lazy.py": """
_table = dict()
_initialized = False
_name = None
_model = None
def table():
    global _initialized
    if not _initialized:
        _table["a"], _initialized = 1, True
    return _table
def model(name):
    global _name, _model
    if _name != name:
        _name, _model = name, bytes(100_000)
    return _model
def size(name):
    return len(model(name))
""",
    "backend.py": """
import sys, types
class Backend(types.ModuleType):
    fast = False
sys.modules[__name__] = Backend(__name__)
""",
    "flags.py": "import sys\nEPOCHS = sys.argv[-1]",
    "pkg": {"__init__.py": "", "a.py": "VALUE = 1", "b.py": "VALUE = 2"},
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("differential")
    spool = Spool(scratch / "spool", scratch).configure().start()
    yield spool
    spool.close()


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    """Replaces the check after each test, since the daemon lives on for the next script."""


def run_script(daemon, folder, pool, source):
    future, rest = re.fullmatch(r"(?s)(from __future__[^\n]*\n)?(.*)", source).groups("")
    script = f"{future}from pools import pool, run\n{rest}"
    write(folder, PROJECT | {"pools.py": pool + RUN, "script.py": script})
    command = [sys.executable, "script.py", "--epochs", "3"]
    return subprocess.run(command, cwd=folder, env=daemon.env, capture_output=True, text=True)


@pytest.mark.parametrize("name", SCRIPTS)
def test_script_prints_the_same_or_is_told_why_not(daemon, tmp_path, name):
    kind, message, source = SCRIPTS[name]
    forked = run_script(daemon, tmp_path / "forked", FORKING, source)
    assert forked.returncode == 0, forked.stderr
    jobs = len(daemon.jobs())
    spooled = run_script(daemon, tmp_path / "spooled", SPOOLING, source)
    if kind == "refused":
        assert re.search(f"PicklingError: .*{re.escape(message)}", spooled.stderr.splitlines()[-1]), spooled.stderr
        assert len(daemon.jobs()) == jobs
    elif kind == "warned":
        assert (spooled.returncode, spooled.stderr.count(message)) == (0, 1), spooled.stderr
    else:
        assert (spooled.returncode, spooled.stderr) == (0, ""), spooled.stderr
        assert spooled.stdout == forked.stdout != ""
