"""Backups of a personal spool. That of a shared one is in tests/shared/test_admin.py."""

import os
import subprocess

import spooler
from harness import until


def test_backup_beside_a_running_sweep_restores_every_task_once(spool, executor, tmp_path):
    def square(x):
        return x * x

    spool.run("odd.sh", "mkfifo fifo; ln -s /etc link; echo kept > 'a file'")
    sweep = executor.sweep(square, x=range(150))
    until(lambda: "completed" in sweep.status()["tasks"])
    spool.ctl("backup", "spool.tar")
    sweep.result()
    spool.end()
    spool.root.rename(tmp_path / "lost")
    spool.root.mkdir()
    subprocess.run(["tar", "-xpf", "spool.tar", "-C", spool.root], cwd=tmp_path, check=True)
    spool.start()
    assert (spool.folder(1) / "a file").read_text() == "kept\n" and os.readlink(spool.folder(1) / "link") == "/etc"
    spool.ask("resume")
    if spool.final(2)["state"] != "completed":
        assert spool.status(2)["tasks"].keys() == {"completed", "lost"}
        spool.ctl("retry", 2)
    assert spooler.Spool(spool.root).job(2).result() == [({"x": x}, x * x) for x in range(150)]


def test_backup_that_cannot_be_made_leaves_no_file(idle):
    spool = idle
    assert "not running" in spool.ctl("backup", "spool.tar", code=1).stderr
    assert "is inside the spool" in spool.ctl("backup", spool.root / "spool.tar", code=1).stderr
    assert "there is no folder missing" in spool.ctl("backup", "missing/spool.tar", code=1).stderr
    assert list(spool.scratch.rglob("*spool.tar*")) == []
