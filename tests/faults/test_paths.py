"""Spools in awkward places."""

import pytest

import spooler
from harness import Spool, bundle, until

PLACES = {
    "spaces": 'my jobs/it\'s a "spool" $HOME *é %s?#',
    "long": "/".join(["longer-than-a-socket-address" * 5] * 2),
}


@pytest.fixture(params=PLACES)
def root(request, tmp_path):
    return tmp_path / PLACES[request.param]


def test_every_way_in_works_through_a_crash(rig, promises, gate):
    witness = promises.witness
    rig.submit("--name", "command", "--", "sh", "-c", witness.command("command", f'{gate.wait}; echo "$SPOOL_DIR"'))
    promises.drop("function", bundle(witness.function("function", failures=1)) | {"job.toml": "retries = 1"})
    promises.script("sweep", then='test -d "$SPOOL_JOB_DIR"', options="--array 0-1")
    future = spooler.Spool(rig.root, snapshot=False).options(name="future").submit(witness.function("future"))
    assert future.result(40)[0] == "future"
    until(lambda: witness.has_run("command"))
    rig.crash()
    assert "command" in rig.ctl("status").stdout
    rig.start()
    gate.open()
    rig.ctl("wait", "command", "function", "sweep")
    assert rig.ctl("logs", "command").stdout == f"{rig.root}\n"
    assert [job["state"] for job in promises.check()] == ["completed"] * 4


def test_path_too_long_for_the_ledger_is_refused_with_the_cause(tmp_path):
    spool = Spool(tmp_path.joinpath(*["deep" * 50] * 3), tmp_path)
    assert "move the spool to a shorter path" in spool.ctl("start", code=1).stderr
