"""Drops that no file event tells of."""

import os
import signal
from pathlib import Path

import pytest

from faults.interposer import Events
from harness import bundle, until, write


def test_flood_past_the_event_queue_runs_each_drop_once(rig, promises, is_soak):
    queue = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    if queue > 100_000:
        pytest.skip(f"needs a shorter event queue than {queue}")
    drops, daemon = 20_000 if is_soak else 100, rig.configure(cpus=4, settle=0.2).start().pid()
    os.kill(daemon, signal.SIGSTOP)
    try:
        hidden = write(rig.inbox / ".0", "")
        for number in range(queue - drops // 2):  # a hidden name's events, so that few drops overflow it too
            hidden = hidden.rename(rig.inbox / f".{number + 1}")
        for number in range(drops):
            promises.script(f"job{number}")
    finally:
        os.kill(daemon, signal.SIGCONT)
    for runs in range(0, drops, 500):  # so that no single wait depends on the machine's speed
        until(lambda runs=runs: promises.witness.count() > runs)
    assert rig.pid() == daemon
    assert [job["state"] for job in promises.check()] == ["completed"] * drops


@pytest.mark.parametrize("events", Events, ids=lambda events: events.name)
def test_all_kinds_of_drop_run_where_there_are_no_events(rig, promises, interposer, events):
    rig.interpose(interposer).board.events = events
    rig.configure(settle=600).start()
    witness = promises.witness
    rig.final(rig.submit("--name", "submitted", "--", "sh", "-c", witness.command("submitted")))
    promises.drop("renamed", bundle(witness.function("renamed")))
    with open(rig.inbox / "open", "w") as file:
        print("#!/bin/sh", file=file, flush=True)
        rig.hurry(lambda: len(rig.jobs()) == 3)
        rig.when("renamed", reason="waiting until nothing in it has changed for 10m")  # so no event told of it
        rig.skip(600)
        assert rig.final("renamed")["state"] == "completed"
        rig.when("open", reason="open is open for writing")
        print(witness.command("open"), file=file)
    until(lambda: rig.skip(600) or not os.listdir(rig.inbox))

    write(rig.inbox / "unasked", f"#!/bin/sh\n{witness.command('unasked')}")  # only the scan can find this one
    until(lambda: rig.skip(600) or witness.has_run("unasked"))
    assert [job["state"] for job in promises.check()] == ["completed"] * 4
    assert ("no file events" in rig.log()) == (events is Events.refused)
