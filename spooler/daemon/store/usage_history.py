"""The usage history: a row for every attempt that has ended, and sums of those rows by the hour and by the day.

An attempt's row is appended in the commit of its ending, and has no index. Later a background task **files** the rows
in batches: it notes the time that each batch spans, and adds the batch to the sums. So a report reads sums for most of
its period, and rows only for the edges and for what is not filed yet. Times are milliseconds since the epoch.
"""

import asyncio
import contextlib
import logging
import math
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, NamedTuple

from spooler.daemon.store.attempt_rows import (
    AttemptRow,
    CardShares,
    following,
    milliseconds_or_none,
    row_of,
)
from spooler.daemon.store.sweep_history import untouched_key
from spooler.daemon.store.totals import NOTHING, Group, Totals
from spooler.daemon.turns import give_way, in_turns
from spooler.model.api import OUTCOMES
from spooler.model.errors import SpoolError
from spooler.model.events import Event
from spooler.model.status import Status
from spooler.model.target import Key

log = logging.getLogger(__name__)

HOUR = 3_600_000
DAY = 24 * HOUR
_BATCH = 250
_SUMS_TO_A_COMMIT, _BATCHES_TO_A_COMMIT = 400, 40
_PAGE = 500
_FILED_EVERY = 10.0
_READERS_FIRST_FOR = 10.0


class Level(NamedTuple):
    """One kind of sum: for each user and stretch of ``width`` since the epoch, and perhaps for each name."""

    number: int
    """The column ``level``, so it never changes."""
    width: int
    has_names: bool


BY_USER = Level(1, DAY, False), Level(0, HOUR, False)
BY_NAME = Level(3, 16 * DAY, True), Level(2, DAY, True)
"""The levels that a report can use, widest first."""


class Batch(NamedTuple):
    """A run of rows by their numbers, and a time within which they all lie, with their previous attempts' ends."""

    first: int
    last: int
    earliest: int
    latest: int


_COLUMNS = ", ".join(AttemptRow._fields)
_MARKS = ", ".join("?" * len(AttemptRow._fields))
_ADD_ROW = f"INSERT INTO attempts ({_COLUMNS}) VALUES ({_MARKS})"
_ADD_FOLLOWER = """
    INSERT INTO attempts (job, task, attempt, user, name, outcome, started, ended, wait, cpus, gpus, cards, cpu_seconds)
    VALUES (?, ?, 1, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
"""
_SUMMED = Totals._fields[1:]
_ADD_SUM = f"""
    INSERT INTO totals VALUES (?, ?, ?, ?, {", ".join("?" * len(Totals._fields))})
    ON CONFLICT (level, start, user, name) DO UPDATE SET longest_wait = max(longest_wait, excluded.longest_wait),
    {", ".join(f"{column} = {column} + excluded.{column}" for column in _SUMMED)}
"""
_SUMS = "totals WHERE level = ?1 AND (start, user, name) >= (?2, ?3, ?4) AND start < ?5 ORDER BY start, user, name"
_PAGE_OF_SUMS = f"""
    SELECT count(*), user, name, max(longest_wait),
    {", ".join(f"CAST(total({column}) AS INTEGER)" for column in _SUMMED)}
    FROM (SELECT * FROM {_SUMS} LIMIT {_PAGE}) GROUP BY user, name
"""
_PAGE_OF_NAMED_SUMS = f"SELECT 1, user, name, {', '.join(Totals._fields)} FROM {_SUMS} LIMIT {_PAGE}"
"""Few sums on one page have the same name, so grouping them would only cost time."""
_AMOUNTS = (
    "cpus * (ended - started)",
    "(cpu_seconds IS NULL) * cpus * (ended - started)",
    "cpu_seconds * 1000",
    "gpus * (ended - started)",
    "(gpu_use IS NULL) * gpus * (ended - started)",
    "gpu_use * (ended - started)",
    "max(0, gpus - gpu_use) * (ended - started)",
)
"""The fields of ``Totals`` from ``cpu_booked`` on, for one row."""
_GROUP = f"""
    SELECT user, name, outcome, min(started), max(ended),
    coalesce(max(wait), 0), count(*), count(*) - count(previous), count(wait), coalesce(sum(wait), 0),
    {", ".join(f"CAST(total(round({amount})) AS INTEGER)" for amount in _AMOUNTS)}
"""
_ROWS = "attempts WHERE number BETWEEN ?1 AND ?2"
_GROUPS_IN_PERIOD = f"""
    {_GROUP} FROM {_ROWS} AND started < ?4 AND ended >= ?3
    GROUP BY CASE WHEN started >= ?3 AND ended < ?4 THEN 0 ELSE number END, user, name, outcome
"""
_GROUPS_BY_HOUR = f"""
    {_GROUP} FROM {_ROWS}
    GROUP BY CASE WHEN started / {HOUR} = ended / {HOUR} THEN -started / {HOUR} ELSE number END, user, name, outcome
"""
_GROUP_OF_ONE = f"WITH one ({_COLUMNS}) AS (VALUES ({_MARKS})) {_GROUP} FROM one"
_CARRIED_IN = f"""
    SELECT user, name, started < ?3, count(*) FROM {_ROWS}
    AND coalesce(previous, started) < ?3 AND ended >= ?3 AND started < ?4 GROUP BY 1, 2, 3
"""
_QUEUEINGS = ", ".join(f"'{event}'" for event in (Event.RELEASE, Event.RETRY, Event.REQUEUE, Event.BACK_OFF))
_LAST_QUEUED = f"""
    SELECT time FROM events WHERE job = ? AND task = ? AND event IN ({_QUEUEINGS}) AND time <= ?
    ORDER BY number DESC LIMIT 1
"""
_MOST_DEPENDENCIES = 100
_FOUND_DEAD_WITHIN = 60.0
"""A daemon that adopts an attempt with no process left has ended it within so many seconds."""


class UsageHistory:
    """Writes and reads the tables ``attempts``, ``batches``, ``totals`` and ``history_start``, for the ledger."""

    def __init__(
        self,
        connection: sqlite3.Connection,
        rows: Callable[..., list[Any]],
        commit: Callable[[], AbstractContextManager[None]],
        get: Callable[[Key], Status | None],
        shares: CardShares,
    ) -> None:
        """``rows``, ``commit`` and ``get`` are the ledger's own ways to read, to write and to look up a job."""
        self.last_seen = 0.0
        """When the last daemon last noted that its attempts ran, in seconds."""
        self.adopted_at = math.inf
        """When this daemon took those attempts over, in seconds."""
        self.shares = shares
        self._db = connection
        self.rows = rows
        self._commit = commit
        self._get = get
        self._ends_of = lru_cache(maxsize=256)(self._read_ends)
        self._opened = round(time.time() * 1000)
        self._readers = 0
        self._has_no_readers, self._admits_readers = asyncio.Event(), asyncio.Event()
        self._has_no_readers.set()
        self._admits_readers.set()

    # Recording.

    def add(self, runs: Iterable[Sequence[Status]]) -> None:
        """Appends ended attempts. Must be called within a commit, after their events were added.

        The attempts of one run are a lease's: first attempts that differ only in their task, times and CPU time.
        """
        for first, *others in runs:
            self._db.execute(_ADD_ROW, row := self.row_of(first))
            if others:
                self._db.executemany(_ADD_FOLLOWER, following(row, others))

    def row_of(self, job: Status) -> AttemptRow:
        return self._without_outage(job, row_of(job, self.ready_at(job, str(job.started)), self.shares.of(job)))

    def _without_outage(self, job: Status, row: AttemptRow) -> AttemptRow:
        """Ends an attempt when it was last seen running, if this daemon found it dead and nothing tells when it died.

        Its status has the time of the finding, which may be days after a power cut or the making of a restored backup.
        """
        has_unseen_end = job.state.is_final and job.exit_code is None and job.signal is None
        if has_unseen_end and row.started < self._opened <= row.ended < (self.adopted_at + _FOUND_DEAD_WITHIN) * 1000:
            return row._replace(ended=max(row.started, min(row.ended, round(self.last_seen * 1000))))
        return row

    def ready_at(self, job: Status, by: str) -> int | None:
        """The latest, up to ``by``, of when a job was queued, its ``begin`` came and its dependencies ended."""
        keys = (job.key, untouched_key(job.id)) if job.key.is_task else (job.key,)
        times = [job.submitted, job.begin]
        times += [time for key in keys for (time,) in self.rows(_LAST_QUEUED, *key, by)]
        if job.after or job.after_any or job.task is not None:
            times += (self._ends_of if job.started else self._read_ends)(job.id, job.attempt)
        latest = max((time for time in times if time and time <= by), default=None)
        return milliseconds_or_none(latest)

    def _read_ends(self, job_id: int, attempt: int) -> list[str | None]:
        """When the dependencies of a job or a sweep ended. Of a long list it reads the newest, likeliest to end last.

        ``attempt`` is only a key of the cache, which spares each task of a sweep these reads.
        """
        others = sorted(job.dependencies)[-_MOST_DEPENDENCIES:] if (job := self._get(Key(job_id))) else []
        return [other.ended for other in map(self._get, others) if other]

    def add_rebuilt(self, attempts: Iterable[Status]) -> None:
        """Appends attempts that a rebuild has found, with no waits. Must be called within a commit."""
        for job in attempts:
            with contextlib.suppress(ValueError, TypeError, OverflowError):  # its owner may have edited its status
                row = row_of(job, None, self.shares.of(job))
                if row.ended - 366 * DAY < row.started and 0 < row.ended <= time.time() * 1000:
                    self._db.execute(_ADD_ROW, self._without_outage(job, row))

    def begin_now(self) -> None:
        """Notes that attempts from before now may be missing. Must be called within a commit."""
        self._db.execute("UPDATE history_start SET time = ?", (round(time.time() * 1000),))

    def complete_from(self) -> int:
        """The time from which no attempt is missing. In a backup's ledger, that is when it is first opened."""
        return int(self.rows("SELECT coalesce(max(time), ?) FROM history_start", self._opened)[0][0])

    # Filing.

    async def keep_filing(self) -> None:
        while True:
            try:
                await self.file()
            except (OSError, SpoolError, TypeError) as error:  # a TypeError is a damaged value, which costs no job
                log.debug("cannot file the usage history now: %s", error)
            await asyncio.sleep(_FILED_EVERY)

    async def file(self) -> None:
        """Files every whole batch."""
        if self.rows("SELECT 1 FROM history_start WHERE time IS NULL"):
            with self._commit():
                self._db.execute("UPDATE history_start SET time = ?", (self._opened,))
        try:
            while (filed := self._last_filed()) + _BATCH <= (last := self._last_number()):
                batches, sums = list[Batch](), dict[tuple[int, int, str, bytes], Totals]()
                for first in range(filed + 1, last - _BATCH + 2, _BATCH)[:_BATCHES_TO_A_COMMIT]:
                    batches.append(batch := self._batch(first, first + _BATCH - 1))
                    async for key, part in in_turns(_parts(self._groups(_GROUPS_BY_HOUR, batch.first, batch.last))):
                        sums[key] = sums[key].plus(part) if key in sums else part
                    await give_way()
                    if len(sums) >= _SUMS_TO_A_COMMIT:
                        break
                await self._until_no_readers()
                with self._commit():
                    self._db.executemany("INSERT INTO batches VALUES (?, ?, ?, ?)", batches)
                    self._db.executemany(_ADD_SUM, (key + totals for key, totals in sums.items()))
                await give_way()
        finally:
            self._admits_readers.set()

    async def _until_no_readers(self) -> None:
        """Waits for a moment with no report under way. If none comes, new ones wait until the filing has caught up."""
        patience = asyncio.get_running_loop().call_later(_READERS_FIRST_FOR, self._admits_readers.clear)
        try:
            while self._readers:
                await self._has_no_readers.wait()
        finally:
            patience.cancel()

    def _last_filed(self) -> int:
        return int(self.rows("SELECT coalesce(max(last), 0) FROM batches")[0][0])

    def _last_number(self) -> int:
        return int(self.rows("SELECT coalesce(max(number), 0) FROM attempts")[0][0])

    def _batch(self, first: int, last: int) -> Batch:
        ((earliest, latest),) = self.rows(
            f"SELECT min(coalesce(previous, started)), max(ended) FROM {_ROWS}", first, last
        )
        return Batch(first, last, earliest, latest)

    # Reading.

    @contextlib.asynccontextmanager
    async def reading(self) -> AsyncIterator[tuple[int, int]]:
        """Keeps the sums as they are, and gives the numbers of the last filed row and of the last row."""
        await self._admits_readers.wait()
        self._readers += 1
        self._has_no_readers.clear()
        try:
            yield self._last_filed(), self._last_number()
        finally:
            self._readers -= 1
            if not self._readers:
                self._has_no_readers.set()

    async def filed_batches(self, since: int) -> list[Batch]:
        """The filed batches that reach to this time or beyond."""
        query = "SELECT * FROM batches WHERE last BETWEEN ? AND ? AND latest >= ?"
        found, step = list[Batch](), 4 * _PAGE * _BATCH
        async for first in in_turns(range(0, self._last_filed() + 1, step)):
            found += map(Batch._make, self.rows(query, first, first + step - 1, since))
        return found

    async def unfiled_batches(self, filed: int, last: int) -> list[Batch]:
        firsts = range(filed + 1, last + 1, _BATCH)
        return [self._batch(first, min(first + _BATCH - 1, last)) async for first in in_turns(firsts)]

    def groups(self, batch: Batch, since: int, until: int) -> list[Group]:
        """A batch's attempts that overlap a period."""
        return self._groups(_GROUPS_IN_PERIOD, batch.first, batch.last, since, until)

    def group_of(self, row: AttemptRow) -> Group:
        """The same for an attempt that is not in the ledger."""
        return self._groups(_GROUP_OF_ONE, *row)[0]

    def _groups(self, query: str, *values: object) -> list[Group]:
        return [
            Group(user, name, started, ended, Totals(*sums[:5], *_outcomes(outcome, sums[1]), *sums[5:]))
            for user, name, outcome, started, ended, *sums in self.rows(query, *values)
        ]

    def carried_in(self, batch: Batch, since: int, until: int) -> Iterator[tuple[str, bytes, Totals]]:
        """Counts the attempts that ran into a period, and the jobs that ran in it but first started before it."""
        for user, name, was_running, count in self.rows(_CARRIED_IN, batch.first, batch.last, since, until):
            yield user, name, Totals(attempts=count * was_running, jobs=count)

    def sums(self, level: Level, since: int, until: int) -> Iterator[tuple[str, bytes, Totals]]:
        """The sums between two multiples of the level's width. They are read in pages, so it may be used in turns."""
        start: Sequence[object] = since, "", b""
        while True:
            page = self.rows(_PAGE_OF_NAMED_SUMS if level.has_names else _PAGE_OF_SUMS, level.number, *start, until)
            yield from ((row[1], row[2], Totals._make(row[3:])) for row in page)
            if sum(row[0] for row in page) < _PAGE:
                return
            query = f"SELECT start, user, name FROM {_SUMS} LIMIT 1 OFFSET {_PAGE}"
            if not (start := next(iter(self.rows(query, level.number, *start, until)), ())):
                return


def _outcomes(outcome: str, count: int) -> list[int]:
    return [count if each == outcome else 0 for each in OUTCOMES]


def _parts(groups: Iterable[Group]) -> Iterator[tuple[tuple[int, int, str, bytes], Totals]]:
    """What these attempts add to each sum, by that sum's primary key."""
    for group in groups:
        for number, width, has_names in (*BY_USER, *BY_NAME):
            name = group.name if has_names else b""
            for start in range(group.started // width * width, group.ended + 1, width):
                if (part := group.part(start, start + width)) != NOTHING:
                    yield (number, start, group.user, name), part
