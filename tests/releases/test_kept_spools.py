"""Every spool that a release has left here must open, whole, and do the work that it holds."""

import json
import sys
from pathlib import Path

import pytest
from releases import archive

from harness import Spool
from spooler.model.layout import own_name

KEPT = sorted(Path(__file__).parent.glob("*.spool"))
ENDED = {
    "finished.sh": ("completed", 0, 1, "finished\n"),
    "failed.toml": ("failed", 7, 1, "failed\n"),
    "retried.sh": ("completed", 0, 2, "retried\n"),
    "rejected.sh": ("rejected", None, 1, ""),
    "ended.sh": ("failed", 3, 1, "ended\n"),
    "queued": ("completed", 0, 1, "inherited given\n"),
    "held": ("completed", 0, 1, "held\n"),
    "dependent": ("completed", 0, 1, "dependent\n"),
    "dropped.sh": ("completed", 0, 1, "dropped\n"),
}


@pytest.fixture(params=KEPT, ids=lambda path: path.stem)
def kept(request, tmp_path):
    text = request.param.read_text().replace(archive.USER, own_name()).replace(archive.PYTHON, sys.executable)
    archive.unpack(text, tmp_path / "kept spool")
    spool = Spool(tmp_path / "kept spool", tmp_path)
    yield spool
    spool.close()


def test_first_release_has_left_a_spool():
    assert "0.1.0.spool" in [path.name for path in KEPT]


@pytest.mark.parametrize("ledger", ["whole", "lost"])
def test_spool_of_an_earlier_release_opens_and_its_work_runs(kept, ledger):
    written = [json.loads(path.read_text()) for path in kept.outbox.glob("*@*/status.json")]
    if ledger == "lost":
        kept.layout.ledger.unlink()
    kept.start().final("ended.sh")
    assert ("ledger" in kept.doctor()) == (ledger == "lost")
    assert kept.doctor()["new starts"] == "the spool is paused: kept for later releases"
    for was in written:
        passing = was if was["name"] == "ended.sh" else () if was["ended"] else ("reason", "reason_code")
        assert {key: was[key] for key in was if key not in passing}.items() <= kept.status(was["drop"]).items()

    kept.ask("resume")
    kept.final("queued")
    assert [kept.status(name)["state"] for name in ("held", "dependent")] == ["held", "queued"]
    kept.ask("release", jobs=["held"])
    for name, expected in ENDED.items():
        job = kept.final(name)
        assert (job["state"], job["exit_code"], job["attempt"], kept.stdout(job)) == expected, name
    assert [kept.result(kept.final(name)) for name in ("returned", "function")] == [32, 1024]
    assert [kept.stdout(task) for task in kept.tasks(kept.final("sweep")["id"])] == ["a\n", "b\n", "c\n", "d\n"]
    assert kept.final("calls")["tasks"] == {"completed": 2}
    assert kept.status("dropped.sh")["id"] > max(was["id"] for was in written)
