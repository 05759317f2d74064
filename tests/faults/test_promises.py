"""The checker notices each kind of broken promise."""

import json
import subprocess

import pytest

from harness import bundle, until, write


def test_each_broken_promise_is_noticed(rig, promises, monkeypatch):
    def is_noticed(words):
        with monkeypatch.context() as patch, pytest.raises(AssertionError, match=words):
            patch.setattr(promises, "patience", 0.3)
            promises.check_new()

    def forged(path, content, words):
        true = path.read_bytes() if path.exists() else None
        write(path, content)
        is_noticed(words)
        path.unlink() if true is None else path.write_bytes(true)

    status = rig.start().final(promises.drop("job", bundle(promises.witness.function("job"))))
    folder = rig.folder(status)
    promises.saw(status)
    until(lambda: rig.on_disk(status) == status)

    forged(promises.witness.path, "job - 1\njob - 1\n", "ran twice")
    forged(promises.witness.path, "job - 1\njob - 2\n", "without a recorded start")
    forged(promises.witness.path, "", "never ran")
    forged(folder / "result", (folder / "result").read_bytes()[:-1], "torn")
    forged(folder / "status.json", json.dumps(status | {"state": "running"}), "stale")
    forged(rig.outbox / "other@9", "", "a folder of no job")
    forged(rig.layout.records / "9-1", "", "records")
    with subprocess.Popen(["sleep", "600"]) as stray:
        try:
            is_noticed("processes.*sleep")
        finally:
            stray.kill()
    promises.acknowledged.add("never-seen")
    is_noticed("acknowledged, and lost")
    promises.acknowledged.remove("never-seen")
    with pytest.raises(AssertionError, match="a second final state"):
        promises.saw(status | {"state": "lost"})
    promises.check()
