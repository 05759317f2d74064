"""The daemon under the SQLite of older distributions. ``tests/old_sqlite.sh`` runs other tests against a real one."""

import contextlib
import sqlite3
import sys

import pytest

from spooler.daemon.store.ledger import Ledger
from spooler.model.target import Key

DAEMON = "import runpy, sqlite3\n{}\nrunpy.run_module('spooler.daemon', run_name='__main__')"
WITHOUT_JSON = """
def connect(*arguments, connect=sqlite3.connect, **options):
    connection = connect(*arguments, **options)
    connection.set_authorizer(lambda _, __, name, *___: sqlite3.SQLITE_DENY * str(name).startswith("json"))
    return connection
sqlite3.connect = connect
"""
# The result codes that came after 3.26, and so are missing from a Python that was built with it.
NEWER_NAMES = """CORRUPT_INDEX CANTOPEN_SYMLINK CONSTRAINT_PINNED OK_SYMLINK BUSY_TIMEOUT IOERR_DATA IOERR_CORRUPTFS"""


def test_daemon_runs_jobs_without_the_names_of_newer_versions(idle):
    removal = f"for name in {NEWER_NAMES.split()}: vars(sqlite3).pop('SQLITE_' + name, None)"
    idle.start((sys.executable, "-c", DAEMON.format(removal)))
    assert idle.stdout(idle.run("job.sh", "echo ran")) == "ran\n"


@pytest.mark.parametrize(
    ("library", "found"),
    [
        ("sqlite3.sqlite_version, sqlite3.sqlite_version_info = '3.7.17', (3, 7, 17)", "has 3.7.17; install"),
        (WITHOUT_JSON, f"has {sqlite3.sqlite_version} without them; install"),
    ],
    ids=["too old", "no JSON"],
)
def test_sqlite_that_will_not_do_is_refused_and_the_ledger_is_left_alone(spool, library, found):
    spool.run("job.sh", "true")
    spool.end()
    before = spool.layout.ledger.read_bytes()
    said = spool.python("-c", DAEMON.format(library), spool.root, code=1).stderr
    assert "the daemon needs SQLite 3.26 or newer with the JSON functions" in said
    assert found in said
    assert (spool.layout.ledger.read_bytes(), spool.layout.damaged.exists()) == (before, False)


def test_reason_that_an_old_sqlite_migrated_keeps_its_characters(spool):
    job = spool.run("job.sh", "true")["id"]
    spool.end()
    with contextlib.closing(sqlite3.connect(spool.layout.ledger)) as ledger, ledger:
        # What 3.26 makes of json_extract('["\\ud83d\\ude00 \\udcff"]', '$[0]')
        ledger.execute("UPDATE events SET reason = x'eda0bdedb88020edb3bf'")
    with contextlib.closing(Ledger(spool.layout)) as ledger:
        assert ledger.history(Key(job))[-1].reason == "\U0001f600 \udcff"
