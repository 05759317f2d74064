"""Lists the attempts that overlap a period, for a timeline. If there are too many, the shortest are merged."""

import heapq
import os
from dataclasses import dataclass

from spooler.daemon.control.caller_view import CallerView
from spooler.daemon.control.report import checked_edges
from spooler.daemon.control.services import Services
from spooler.daemon.control.usage_snapshot import UsageSnapshot, usage_snapshot
from spooler.daemon.store.attempt_rows import AttemptRow
from spooler.daemon.turns import in_turns
from spooler.model import api
from spooler.model.status import timestamp
from spooler.model.target import Key
from spooler.model.units import parse_count

_CELLS = 256
"""Into how many cells the period is cut at most. Short attempts are merged if they start in the same one."""
_ROWS = "attempts WHERE number BETWEEN ?1 AND ?2 AND started < ?4 AND ended >= ?3"
_LENGTHS = f"SELECT ended - started FROM {_ROWS} AND ended - started > ?5"
_LONG = f"SELECT {', '.join(AttemptRow._fields)} FROM {_ROWS} AND ended - started > ?5"
_SHORT = f"""
    SELECT user, cards, max(0, started - ?3) / ?6, count(*), min(started), max(ended),
    total(cpus * (ended - started)), total(gpus * (ended - started)),
    total(gpu_use * (ended - started)), total((gpu_use IS NOT NULL) * (ended - started))
    FROM {_ROWS} AND ended - started <= ?5 GROUP BY 1, 2, 3
"""


@dataclass(slots=True)
class _Merged:
    """Short attempts of one user on the same cards. The times are sums, in milliseconds."""

    count: int
    started: int
    ended: int
    cpu_booked: float
    gpu_booked: float
    gpu_used: float
    gpu_measured: float

    def add(self, other: "_Merged") -> None:
        self.count += other.count
        self.started, self.ended = min(self.started, other.started), max(self.ended, other.ended)
        self.cpu_booked += other.cpu_booked
        self.gpu_booked += other.gpu_booked
        self.gpu_used += other.gpu_used
        self.gpu_measured += other.gpu_measured


_Cells = dict[tuple[str, str, int], _Merged]
"""By user, cards and the cell's number."""


async def timeline(request: api.Timeline, caller: CallerView, daemon: Services) -> api.Spans:
    since, until = checked_edges([request.since, request.until])
    most = max(1, parse_count(request.most, most=api.MAX_SPANS))
    async with usage_snapshot(daemon, since, until) as snapshot:
        history, until = snapshot.history, snapshot.until
        longest_merged, width = await _longest_merged(snapshot, most), (until - since) // _CELLS + 1
        rows, cells = list(snapshot.unrecorded), _Cells()
        async for first, last, *_ in in_turns(snapshot.filed + snapshot.unfiled):
            values = first, last, since, until, longest_merged
            rows += map(AttemptRow._make, history.rows(_LONG, *values))
            for user, cards, cell, *sums in history.rows(_SHORT, *values, width) if longest_merged >= 0 else ():
                _add(cells, (user, cards, cell), _Merged(*sums))
        complete_from = timestamp(history.complete_from() / 1000)
    for _ in range(_CELLS.bit_length()):
        if len(cells) > most:
            cells = await _halved(cells)
    spans = [_single(row, caller) async for row in in_turns(rows)]
    spans += [_several(user, cards, merged) async for (user, cards, _), merged in in_turns(cells.items())]
    return api.Spans(spans=sorted(spans, key=lambda span: span.start), complete_from=complete_from)


async def _longest_merged(snapshot: UsageSnapshot, most: int) -> int:
    """The length that at most ``most`` of the attempts exceed, or -1 if there are no more than that."""
    longest = [-1] * (most + 1)  # a heap
    async for first, last, *_ in in_turns(snapshot.filed + snapshot.unfiled):
        for (length,) in snapshot.history.rows(_LENGTHS, first, last, snapshot.since, snapshot.until, longest[0]):
            heapq.heappushpop(longest, length)
    return longest[0]


def _add(cells: _Cells, key: tuple[str, str, int], merged: _Merged) -> None:
    if cells.setdefault(key, merged) is not merged:
        cells[key].add(merged)


async def _halved(cells: _Cells) -> _Cells:
    fewer = _Cells()
    async for (user, cards, cell), merged in in_turns(cells.items()):
        _add(fewer, (user, cards, cell // 2), merged)
    return fewer


def _indices(cards: str) -> list[int]:
    return [int(index) for index in cards.split(",") if index]


def _single(row: AttemptRow, caller: CallerView) -> api.Span:
    cards = _indices(row.cards)
    return api.Span(
        user=row.user,
        job=str(Key(row.job) if row.task is None else Key(row.job, row.task)),
        attempt=row.attempt,
        name=os.fsdecode(row.name) if caller.may_see(row.user) else None,
        outcome=row.outcome,
        count=1,
        start=row.started / 1000,
        end=row.ended / 1000,
        cpus=row.cpus,
        gpus=row.gpus,
        cards=cards,
        gpu_busy=None if row.gpu_use is None else round(row.gpu_use / len(cards), 3),
    )


def _several(user: str, cards: str, merged: _Merged) -> api.Span:
    length, indices = max(1, merged.ended - merged.started), _indices(cards)
    return api.Span(
        user=user,
        job=None,
        attempt=None,
        name=None,
        outcome=None,
        count=merged.count,
        start=merged.started / 1000,
        end=merged.ended / 1000,
        cpus=round(merged.cpu_booked / length, 4),
        gpus=round(merged.gpu_booked / length, 4),
        cards=indices,
        gpu_busy=round(merged.gpu_used / merged.gpu_measured / len(indices), 3) if merged.gpu_measured else None,
    )
