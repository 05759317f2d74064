"""Every spool that a release has left here must open, whole, and do the work that it holds."""

import contextlib
import json
import os
import socket
import sys
from pathlib import Path

import pytest
from releases import archive

from harness import Spool
from spooler.daemon.store.attempt_record import AttemptRecord
from spooler.daemon.store.commit_marker import CommitMarker
from spooler.daemon.store.id_owners import IdOwners
from spooler.model.layout import own_name
from spooler.model.status import seconds_of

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
    "particular": ("completed", 0, 1, "particular\n"),
    "slurm.sh": ("completed", 0, 1, "2\n"),
    "left": ("completed", 0, 1, "inherited too\n"),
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
    ended = kept.start().final("ended.sh")
    assert (ended["request"]["cpus"], len(ended["allocation"]["cpus"])) == (1, 1)
    assert ("ledger" in kept.doctor()) == (ledger == "lost")
    assert kept.doctor()["new starts"] == "the spool is paused: kept for later releases"
    for was in written:
        passing = was if was["name"] == "ended.sh" else () if was["ended"] else ("reason", "reason_code")
        assert {key: was[key] for key in was if key not in passing}.items() <= kept.status(was["drop"]).items()

    assert ("cwd" in kept.status("finished.sh")) == (ledger == "lost")  # only a rebuild reads the job anew

    kept.ask("resume")
    kept.final("queued")
    assert [kept.status(name)["state"] for name in ("held", "dependent")] == ["held", "queued"]
    kept.ask("release", jobs=["held"])
    for name, expected in ENDED.items():
        job = kept.final(name)
        assert (job["state"], job["exit_code"], job["attempt"], kept.stdout(job)) == expected, name
    assert [kept.result(kept.final(name)) for name in ("returned", "function", "pooled")] == [32, 1024, 4]
    assert [kept.stdout(task) for task in kept.tasks(kept.final("grid")["id"])] == ["1x\n", "2x\n"]
    assert [kept.stdout(task) for task in kept.tasks(kept.final("sweep")["id"])] == ["a\n", "b\n", "c\n", "d\n"]
    assert kept.final("calls")["tasks"] == {"completed": 2}
    assert kept.status("dropped.sh")["id"] > (100 if ledger == "lost" else max(was["id"] for was in written))


def test_files_beside_the_ledger_are_understood(kept):
    """A daemon would pass over them in silence, and miss them only in a rebuild."""
    layout = kept.layout
    with contextlib.closing(CommitMarker(layout.tally)) as marker:
        assert marker.state.format and marker.last_change[0]
    assert IdOwners(layout.owners, 0).look_up({1})[:2] == ({1: own_name()}, 100)
    (record,) = layout.records.iterdir()
    assert AttemptRecord(record, has_trusted_copy=False).granted().user == own_name()


@pytest.mark.skipif(os.path.isdir("/run/systemd/system"), reason="needs a machine without systemd")
def test_migration_asks_systemd_for_more_time(kept):
    """A large ledger would take longer than a start may, and never be upgraded."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address := f"\0spooler-test-upgrade-{os.getpid()}")
        kept.env["NOTIFY_SOCKET"] = f"@{address[1:]}"
        kept.start()
        heard = systemd.recv(1000).decode().split("\n")
    assert {"EXTEND_TIMEOUT_USEC=600000000", "STATUS=upgrading the ledger"} <= set(heard)


def test_migration_carries_each_last_attempt_into_the_history(kept):
    ended = [json.loads(path.read_text()) for path in kept.outbox.glob("*@*/**/status.json")]
    kept.start()
    ran = [job for job in ended if job["started"] and job["ended"] and "tasks" not in job]
    last = {(job["id"], job.get("task")): job for job in sorted(ran, key=lambda job: job["attempt"])}
    assert len(last) == 6
    for (job_id, task), job in last.items():
        entry = kept.ask("history", job=f"{job_id}.{task}".removesuffix(".None"))["entries"][-1]
        same = {key: job[key] for key in ("attempt", "state", "reason", "reason_code", "started", "exit_code")}
        assert (same | job["usage"] | {"time": job["ended"], "cpus": 1, "cards": []}).items() <= entry.items()
    (retried,) = json.loads(kept.ctl("status", "--json", "retried.sh").stdout)
    assert [attempt["state"] for attempt in retried["attempts"]] == ["failed", "completed"]


def test_migration_reports_each_last_attempt_and_is_complete_after_the_one_that_is_gone(kept):
    saved = [json.loads(path.read_text()) for path in kept.outbox.glob("*@*/**/status.json")]
    (retried,) = (job for job in saved if job["attempt"] == 2)
    found = json.loads(kept.start().ctl("report", "--json", "--by", "name", "--since", "2020-01").stdout)
    by_name = {row["name"]: row for row in found}
    assert by_name["retried.sh"]["complete_from"] >= retried["started"] and by_name["retried.sh"]["mean_wait"] is None
    for job in (job for job in saved if job["name"] in ("finished.sh", "failed.toml")):
        submitted, started, ended = (seconds_of(job[key]) for key in ("submitted", "started", "ended"))
        expected = {"jobs": 1, job["state"]: 1, "mean_wait": started - submitted, "cpu_hours": (ended - started) / 3600}
        expected["cpu_hours_used"] = job["usage"]["cpu_seconds"] / 3600
        assert {key: by_name[job["name"]][key] for key in expected} == pytest.approx(expected, abs=1e-6)
    assert by_name["sweep"]["completed"] == 2
