"""Gives a spool a past: attempts that go straight into its usage history."""

import asyncio
import contextlib
import json

from spooler.daemon.store.ledger import Ledger
from spooler.model.states import State
from spooler.model.status import Allocation, Request, Status, Usage, timestamp

HOUR, DAY = 3600, 86400


def attempt(job, started, seconds, user="ada", name="fit", cpus=1, cards=(), wait=0, used=None, busy=None, **fields):
    """The status of an attempt that has ended. ``used`` is how many CPUs it kept busy."""
    times = {"submitted": started - wait, "started": started, "ended": started + seconds}
    return Status(job, name, user, State.COMPLETED, "", "exit_code")._replace(
        request=Request(cpus, gpus=len(cards)),
        allocation=Allocation((), tuple(cards)),
        usage=Usage(None if used is None else used * seconds, gpu_busy=busy),
        **{key: timestamp(at + 0.0001) for key, at in times.items()},
        **fields,
    )


def give_past(layout, attempts, complete_from=0, is_filed=True):
    """The spool's daemon must have run before, and be down now."""
    with contextlib.closing(Ledger(layout)) as ledger:
        with ledger.filling():
            ledger.usage.add([each] for each in attempts)
            ledger.file.connection.execute("UPDATE history_start SET time = ?", (complete_from * 1000,))
        if is_filed:
            asyncio.run(ledger.usage.file())


def with_past(spool, attempts, **how):
    spool.start().end()
    give_past(spool.layout, attempts, **how)
    return spool.start()


def rows(spool, *words, **run):
    return json.loads(spool.ctl("report", "--json", *words, **run).stdout)


def has(row, **expected):
    assert {key: row[key] for key in expected} == expected
    return True
