"""Adds up the usage history for ``spoolctl report``. Other users' names are dropped before rows are made."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from spooler.daemon.control.caller_view import CallerView
from spooler.daemon.control.services import Services
from spooler.daemon.control.usage_snapshot import UsageSnapshot, usage_snapshot
from spooler.daemon.store.totals import NOTHING, Totals
from spooler.daemon.store.usage_history import BY_NAME, BY_USER, HOUR, Batch, Level
from spooler.daemon.turns import in_turns
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.status import timestamp

_Part = tuple[str, bytes, Totals]
_RowKey = tuple[str, str | None]
_LATEST = 2**43  # in the year 2248
_PAUSE: _Part = "", b"", NOTHING
"""Yielded after a read that may have found nothing, so that the turn can end there."""


async def report(request: api.Report, caller: CallerView, daemon: Services) -> api.UsageReport:
    edges = checked_edges(request.edges)
    levels = BY_NAME if request.by_name or request.name else BY_USER
    key_of, rows = _row_keys(request, caller), list[api.UsageRow]()
    running, total = dict[_RowKey, int](), NOTHING
    async with usage_snapshot(daemon, edges[0], edges[-1], with_cpu_time=True) as snapshot:
        for since, until in itertools.pairwise(edges):
            if since >= (until := min(until, snapshot.until)):
                break
            sums: dict[_RowKey, Totals] = {}
            parts = _parts(snapshot, levels, since, until)
            async for user, name, part in in_turns(itertools.chain(_carried_in(snapshot, since), parts)):
                if part != NOTHING and (key := key_of(user, name)):
                    sums[key] = sums[key].plus(part) if key in sums else part
                    if len(rows) + len(sums) > api.MAX_REPORT_ROWS:
                        raise SpoolError(
                            f"the report would have over {api.MAX_REPORT_ROWS} rows; "
                            "choose a shorter period, or fewer jobs with --user or --name"
                        )
            async for key in in_turns(sorted(sums, key=lambda key: (key[0], key[1] or ""))):
                running[key] = running.get(key, 0) + sums[key].attempts - sums[key].ended
                rows.append(usage_row(key, since, until, sums[key], running[key]))
                total = total.plus(sums[key])
        return api.UsageReport(
            since=timestamp(snapshot.since / 1000),
            until=timestamp(snapshot.until / 1000),
            complete_from=timestamp(snapshot.history.complete_from() / 1000),
            rows=rows,
            total=usage_row(("", None), snapshot.since, snapshot.until, total, total.attempts - total.ended),
        )


async def ended_totals(daemon: Services) -> dict[str, Totals]:
    """Each user's sum of all the attempts in the ledger. Unlike a report's, it can never go down."""
    sums: dict[str, Totals] = {}
    async with usage_snapshot(daemon, 0, 0) as snapshot:
        history = snapshot.history
        unfiled = (part for batch in snapshot.unfiled for part in _of_batch(snapshot, batch, 0, _LATEST))
        async for user, _, part in in_turns(itertools.chain(history.sums(BY_USER[0], 0, _LATEST), unfiled)):
            if part != NOTHING:
                sums[user] = sums.get(user, NOTHING).plus(part)
    return sums


def checked_edges(edges: Sequence[float]) -> list[int]:
    """Turns seconds into milliseconds."""
    if len(edges) > api.MAX_REPORT_PERIODS + 1:
        raise SpoolError(f"a report can be split into at most {api.MAX_REPORT_PERIODS} days; choose a shorter period")
    found = [min(max(0, round(edge * 1000)), _LATEST) for edge in edges]
    if len(found) < 2 or found != sorted(found):
        raise SpoolError("a period cannot end before it begins")
    return [found[0], *sorted(set(found[1:-1]) - {found[0], found[-1]}), found[-1]]


def _row_keys(request: api.Report, caller: CallerView) -> Callable[[str, bytes], _RowKey | None]:
    """Makes the function that says which row a user's jobs of one name count in, if any."""

    @lru_cache(maxsize=4096)
    def key_of(user: str, stored_name: bytes) -> _RowKey | None:
        name = os.fsdecode(stored_name) if caller.may_see(user) else None
        if (request.user and user != request.user) or (request.mine and not caller.is_named(user)):
            return None
        if request.name and (name is None or not fnmatchcase(name, request.name)):
            return None
        return user, name if request.by_name else None

    return key_of


def _carried_in(snapshot: UsageSnapshot, since: int) -> Iterator[_Part]:
    """Counts the jobs and attempts from before the report's start, which belong to its first period."""
    if since != snapshot.since:
        return
    for batch in _reaching(snapshot.filed + snapshot.unfiled, since, since):
        yield from snapshot.history.carried_in(batch, since, snapshot.until)
        yield _PAUSE
    for row in snapshot.unrecorded:
        if (row.previous or row.started) < since:
            yield row.user, row.name, Totals(attempts=int(row.started < since), jobs=1)


def _parts(snapshot: UsageSnapshot, levels: Sequence[Level], since: int, until: int) -> Iterator[_Part]:
    yield from _filed(snapshot, levels, since, until)
    for batch in _reaching(snapshot.unfiled, since, until):
        yield from _of_batch(snapshot, batch, since, until)
    for row in snapshot.unrecorded:
        if row.started < until and row.ended >= since:
            yield row.user, row.name, snapshot.history.group_of(row).part(since, until)


def _filed(snapshot: UsageSnapshot, levels: Sequence[Level], since: int, until: int) -> Iterator[_Part]:
    """Covers a period with the widest sums that fit into it, and what is left at its edges with the rows."""
    if since >= until:
        return
    if not levels:
        for batch in _reaching(snapshot.filed, since, until):
            yield from _of_batch(snapshot, batch, since, until)
        return
    level, *narrower = levels
    first, last = -(-since // level.width) * level.width, until // level.width * level.width
    if until == snapshot.until and until > snapshot.latest_filed:  # nothing filed lies beyond, so the last sum will do
        last = -(-until // level.width) * level.width
    if first >= last:
        yield from _filed(snapshot, narrower, since, until)
        return
    yield from _filed(snapshot, narrower, since, first)
    yield from snapshot.history.sums(level, first, last)
    yield _PAUSE
    yield from _filed(snapshot, narrower, last, until)


def _reaching(batches: Iterable[Batch], since: int, until: int) -> Iterator[Batch]:
    return (batch for batch in batches if batch.earliest < until and batch.latest >= since)


def _of_batch(snapshot: UsageSnapshot, batch: Batch, since: int, until: int) -> Iterator[_Part]:
    for group in snapshot.history.groups(batch, since, until):
        yield group.user, group.name, group.part(since, until)
    yield _PAUSE


def usage_row(key: _RowKey, since: int, until: int, totals: Totals, running: int) -> api.UsageRow:
    is_cpu_unknown = 0 < totals.cpu_booked <= totals.cpu_unmeasured and not totals.cpu_used
    is_gpu_unknown = 0 < totals.gpu_booked <= totals.gpu_unmeasured
    return api.UsageRow(
        user=key[0],
        name=key[1],
        since=timestamp(since / 1000),
        until=timestamp(until / 1000),
        jobs=totals.jobs,
        attempts=totals.attempts,
        **{outcome: getattr(totals, outcome) for outcome in api.OUTCOMES},
        running=running,
        mean_wait=round(totals.wait / totals.waits) / 1000 if totals.waits else None,
        max_wait=totals.longest_wait / 1000 if totals.waits else None,
        cpu_hours=_hours(totals.cpu_booked),
        cpu_hours_used=None if is_cpu_unknown else _hours(totals.cpu_used),
        cpu_hours_unmeasured=_hours(totals.cpu_unmeasured),
        gpu_hours=_hours(totals.gpu_booked),
        gpu_hours_used=None if is_gpu_unknown else _hours(totals.gpu_used),
        gpu_hours_idle=None if is_gpu_unknown else _hours(totals.gpu_idle),
        gpu_hours_unmeasured=_hours(totals.gpu_unmeasured),
    )


def _hours(milliseconds: int) -> float:
    return round(milliseconds / HOUR, 8)
