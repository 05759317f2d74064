"""Pickles that a release wrote name its private modules, and must load in every later release."""

import json
import pickle
from pathlib import Path

import cloudpickle
import pytest

import spooler

KEPT = sorted(Path(__file__).parent.glob("*.pickles.json"))


@pytest.fixture(params=KEPT, ids=lambda path: path.name)
def kept(request, idle):
    pickles = json.loads(request.param.read_text())
    return {name: text.replace("/SPOOL", str(idle.root)).encode() for name, text in pickles.items()}


def test_first_release_has_left_pickles():
    assert "0.1.0.pickles.json" in [path.name for path in KEPT]


def test_classes_and_functions_load_as_todays(kept):
    loaded = pickle.loads(kept["names"])
    assert [value.__name__ for value in loaded.values()] == list(loaded)
    for name in {*spooler.__all__} - {"current"}:
        assert loaded[name] is getattr(spooler, name)
    assert loaded["save_checkpoint"] is spooler.current.save_checkpoint


def test_exception_keeps_its_class_and_its_evidence(kept):
    error = pickle.loads(kept["exception"])
    assert (type(error), str(error)) == (spooler.JobTimeout, "job 7 ran too long")
    assert (error.status, error.stderr) == ({"id": 7}, "epoch 3")


def test_spool_keeps_its_options_and_job_finds_its_result(kept, spool):
    job = pickle.loads(kept["spool"]).submit(pow, 2, 5)
    assert job.result() == pickle.loads(kept["job"]).result() == 32
    status = job.status()
    assert (status["name"], status["request"]["mem"], status["pool"]["at_once"]) == ("pickled", 300 << 20, 3)


def test_job_as_an_argument_becomes_its_result(kept, spool):
    spool.call(pow, 2, 5)
    files = {"function": pickle.dumps(str), "argument": kept["job as an argument"], "job.toml": "after = [1]"}
    assert spool.result(spool.run("later", files)) == "32"


def test_imported_stopping_still_notices_term_in_a_job(kept, spool):
    def terminated(data):
        import os
        import pickle
        import signal

        stopping = pickle.loads(data)
        before = bool(stopping)
        os.kill(os.getpid(), signal.SIGTERM)
        return before, bool(stopping)

    files = {"function": cloudpickle.dumps(terminated), "argument": pickle.dumps({"args": [kept["stopping"]]})}
    assert spool.result(spool.run("stopping", files)) == (False, True)
