"""The daemon's own timer, with its waits made short."""

import asyncio
import time

import pytest

from spooler.daemon.running import kill_timer
from spooler.daemon.store.attempt_record import AttemptRecord
from spooler.model.layout import JobFolder


@pytest.mark.parametrize(("delivery_may_take", "looks_left"), [(3600, 0), (0, 3)])
def test_launcher_that_moves_files_is_waited_for_but_not_for_ever(tmp_path, monkeypatch, delivery_may_take, looks_left):
    for name, seconds in {"SLACK": 0, "_LAUNCHERS_LAST_CHANCE": 0, "_DELIVERY_TAKES": delivery_may_take}.items():
        monkeypatch.setattr(kill_timer, name, seconds)
    is_delivering = [False, True, True, True]

    async def until_given_up():
        record = AttemptRecord(tmp_path / "record", True)
        timer = kill_timer.KillTimer(record, 0, JobFolder(tmp_path), is_delivering.pop)
        timer.set_deadline(time.monotonic())
        await timer.unless_given_up(asyncio.Event().wait())

    asyncio.run(until_given_up())
    assert len(is_delivering) == looks_left
