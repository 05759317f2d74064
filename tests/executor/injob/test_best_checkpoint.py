"""The checkpoint with the best score outlasts the rotation, retries and other ranks."""

import math
import os
import pickle

import pytest

import spooler
from harness import write
from spooler import current


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SPOOL_JOB_DIR", str(tmp_path))
    monkeypatch.delenv("SPOOL_CALL", raising=False)
    return tmp_path / "checkpoints"


@pytest.mark.parametrize(("goal", "best"), [("minimize", 2), ("maximize", 1)])
def test_best_outlasts_the_rotation_and_neither_nan_nor_a_tie_replaces_it(folder, goal, best):
    for step, score in enumerate([math.nan, 1e22, -1.5e-7, -1.5e-7, 1e22, math.nan, 3, None]):
        current.save_checkpoint(step, step, **{goal: score})
    assert (current.load_checkpoint(best=True), current.load_checkpoint(), current.load_checkpoint(6)) == (best, 7, 6)
    assert pickle.loads((folder / "best.pkl").read_bytes()) == best
    assert len([name for name in os.listdir(folder) if name != ".lock"]) == 4


def test_mistakes_are_named_and_leave_the_best_alone(folder):
    with pytest.raises(FileNotFoundError, match="give save_checkpoint a score"):
        current.load_checkpoint(best=True)
    current.save_checkpoint("good", minimize=1)
    for error, given in (
        (ValueError, {"maximize": 2}),
        (TypeError, {"minimize": "0"}),
        (TypeError, {"minimize": True}),
        (TypeError, {"minimize": 0, "maximize": 0}),
    ):
        with pytest.raises(error, match="imize"):
            current.save_checkpoint("bad", **given)
    with pytest.raises(pickle.PicklingError):
        current.save_checkpoint((step for step in ()), minimize=0)
    assert current.load_checkpoint(best=True) == current.load_checkpoint() == "good"


def test_it_is_copied_where_there_are_no_hard_links(folder, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    for score in (2, 1, 3):
        current.save_checkpoint(lambda score=score: score, minimize=score)
    assert current.load_checkpoint(best=True)() == 1


def test_ranks_and_a_retry_compare_with_the_same_best_and_the_future_loads_it(spool):
    script = """if True:
        import os
        from spooler import current
        rank = 2 * bool(os.fork()) + bool(os.fork())
        for step in range(20):
            loss = abs(step - 7) + abs(rank - 2) + int(os.environ["SPOOL_ATTEMPT"])
            current.save_checkpoint((rank, step, loss), step, minimize=loss)
        for _ in range({3: 2, 1: 1}.get(rank, 0)):
            os.wait()
    """
    write(spool.scratch / "fit.py", script)
    spool.ctl("submit", "--wait", "fit.py")
    spool.ctl("retry", 1)
    spool.ctl("wait", 1)
    job = spooler.Spool(spool.root).job(1)
    assert (job.load_checkpoint(best=True), job.load_checkpoint()[1]) == ((2, 7, 1), 19)
