"""The ledger: the SQLite database of every job that there has been. Each status.json is only a copy of its row."""

import asyncio
import heapq
import itertools
import json
import os
import re
import sqlite3
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from spooler.daemon.store.attempt_rows import CardShares
from spooler.daemon.store.each_list import StoredList, lines_to_a_block
from spooler.daemon.store.environments import GONE, Environments
from spooler.daemon.store.id_owners import IdOwners
from spooler.daemon.store.job_spec import JobSpec
from spooler.daemon.store.ledger_file import Damaged, LedgerFile
from spooler.daemon.store.migrations import MIGRATIONS
from spooler.daemon.store.owed import NewNotification, Owed
from spooler.daemon.store.spool_state import CARDS, read_spool_state, write_spool_state
from spooler.daemon.store.sweep_history import untouched_key
from spooler.daemon.store.sweep_tasks import SweepTasks, UntouchedTasks
from spooler.daemon.store.usage_history import UsageHistory
from spooler.daemon.turns import give_way
from spooler.host.gpus import Card
from spooler.model import durable
from spooler.model.errors import SpoolError, explain
from spooler.model.events import ACCEPTS
from spooler.model.history import HistoryEntry
from spooler.model.layout import Layout
from spooler.model.notification import is_failure
from spooler.model.selector import Selector
from spooler.model.states import State
from spooler.model.status import Status
from spooler.model.sweep import Shape
from spooler.model.target import Key

_IS_LIVE = "state IN ('queued', 'held', 'running')"
_BYTES_TO_A_COMMIT = 512 << 10
_LAST_ID = "SELECT max(id) FROM jobs UNION SELECT last_id FROM origin"
_COPY_LEFT_AFTER = 600
_SKIPPED_AT_ONCE = 4000
_TASK_BITS = 24
_MAX_ID = 2 ** (63 - _TASK_BITS) - 1

# A row's sync state, in the column ``shelf``. A row is unsynced from its first change until its status.json is on the
# disk, half a minute later. The column does not change while a short job runs, so SQLite rewrites no index.
_ENDED, _LIVE, _UNSYNCED = 0, 1, 2
_ALL_LIVE = f"shelf = {_LIVE}", f"shelf = {_UNSYNCED} AND {_IS_LIVE}"
_ALL_ENDED = f"shelf = {_ENDED}", f"shelf = {_UNSYNCED} AND NOT {_IS_LIVE}"
_ALL_KEPT = tuple(f"shelf = {sync_state}" for sync_state in (_ENDED, _LIVE, _UNSYNCED))
_SET_JOB = "UPDATE jobs SET state = ?, status = ?, rest = coalesce(?, rest), changes = changes + 1"
_RENAME = "UPDATE jobs SET name = ?1 WHERE id = ?2 AND name != ?1"
_SET_TASK = "UPDATE tasks SET state = ?, status = ?"

_NEXT_NUMBER = "SELECT coalesce(max(number), 0) + 1 FROM events WHERE job = ?1 AND task = ?2"
_ADD_EVENT = f"INSERT INTO events VALUES (?1, ?2, ({_NEXT_NUMBER}), {', '.join('?' * len(HistoryEntry._fields))})"
_MOST_EVENTS = 5000
"""How many of a job's latest events are kept for sure, which is enough for the most retries that it may ask for."""
_FORGET_EVENT = f"""
    DELETE FROM events WHERE job = ?1 AND task = ?2 AND started IS NULL AND number > 1
    AND number = (SELECT max(number) - {_MOST_EVENTS} FROM events WHERE job = ?1 AND task = ?2)
"""
_CODE, _REASON, _CARDS = map(HistoryEntry._fields.index, ("reason_code", "reason", "cards"))


def _task_id(job_id: int, task: int) -> int:
    return min(job_id, _MAX_ID) << _TASK_BITS | min(task, 2**_TASK_BITS - 1)


def _span(job_id: int, start: int = 0) -> tuple[int, int]:
    return _task_id(job_id, start), _task_id(job_id, 2**_TASK_BITS)


def _decoded(data: bytes) -> str:
    """Decodes a text of the history, and joins its pairs of surrogates.

    Where an old SQLite has migrated the ledger, a character such as an emoji is stored as the two halves of its JSON.
    """
    text = data.decode(errors="surrogatepass")
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


class Ledger:
    """Reads and writes the ledger's tables.

    Any call may raise ``Damaged``, after which nothing is committed, or an OSError for a transient fault.
    """

    def __init__(
        self,
        layout: Layout,
        on_damage: Callable[[], None] = lambda: None,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        shares = CardShares(lambda: [Card(**card) for card in read_spool_state(layout.facts, CARDS) or ()])
        self.file = LedgerFile(layout, MIGRATIONS, {"card_share": shares.in_sql}, on_damage, on_progress)
        self.usage = UsageHistory(self.file.connection, self._rows, self._commit, self.get, shares)
        self.environments = Environments(layout.environments)
        self._spec = lru_cache(maxsize=16)(self._read_spec)
        self._spec_from = lru_cache(maxsize=16)(self._parse_spec)  # the jobs of one loop have the same
        self._shape = lru_cache(maxsize=32)(self._read_shape)
        self._block = lru_cache(maxsize=32)(self._read_block)
        self._environment = lru_cache(maxsize=16)(self.environments.read)
        self._layout = layout
        self._db = self.file.connection
        self._changed = 0
        self._new_lists = weakref.WeakValueDictionary[int, StoredList]()
        self._owners: IdOwners | None = None

    def close(self) -> None:
        self.file.close()

    async def copy(self) -> tuple[Path, int]:
        """Makes a copy of the ledger for a backup, and returns its path and the highest id in it.

        The live jobs are marked as unsynced there, since their status.json may change before the backup gets to it.
        """
        durable.make_folder(folder := self._layout.ledger_copies, 0o700)
        for left in folder.iterdir():  # by a backup that was cut short; one that is under way has its copy open
            if left.stat().st_mtime < time.time() - _COPY_LEFT_AFTER:
                left.unlink()
        path = folder / os.urandom(8).hex()

        def write() -> int:
            durable.create(path, b"", 0o600)
            with closing(sqlite3.connect(path, isolation_level=None)) as copy:
                copy.executescript("PRAGMA synchronous = OFF; PRAGMA locking_mode = EXCLUSIVE")
                self.file.copy_to(copy)
                copy.execute("PRAGMA journal_mode = OFF")
                for table in ("jobs", "tasks"):
                    copy.execute(f"UPDATE {table} SET shelf = {_UNSYNCED} WHERE shelf = {_LIVE}")
                copy.execute("DELETE FROM notifications")  # they will have been carried out before it is restored
                copy.execute("UPDATE history_start SET time = NULL")  # it will lack what ran until then
                return max(last or 0 for (last,) in copy.execute(_LAST_ID))

        try:
            return path, await asyncio.to_thread(write)
        except sqlite3.Error as error:
            path.unlink()
            raise SpoolError(f"cannot copy the ledger to {folder}: {error}") from None

    @contextmanager
    def _commit(self) -> Iterator[None]:
        """Runs the block as one transaction, which is on the disk afterwards. Raises an OSError if it is not."""
        self._changed = 0
        try:
            self._db.execute("BEGIN")
            with self._db:
                yield
                last = self._db.execute("SELECT id, changes FROM jobs WHERE id = ?", (self._changed,)).fetchone()
                if self.file.is_damaged:
                    raise Damaged
        except sqlite3.Error as error:
            raise OSError(explain(self.file.fault_for(error, "write"))) from None
        except Damaged as error:
            raise OSError(explain(error)) from None
        if last:
            self.file.marker.save_commit(*last)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Turns errors in the block into ``Damaged`` or an OSError.

        SQLite does not look inside a value, so damage there shows only when the value is parsed.
        """
        try:
            yield
        except sqlite3.Error as error:
            raise self.file.fault_for(error, "read") from None
        except (ValueError, TypeError, LookupError) as error:
            raise self.file.mark_damaged(f"a row is missing or unreadable ({type(error).__name__})") from None

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._reading():
            return self._db.execute(query, values).fetchall()

    @property
    def owners(self) -> IdOwners:
        self._owners = self._owners or IdOwners(self._layout.owners, self.last_id())
        return self._owners

    def add(self, jobs: Iterable[tuple[Status, HistoryEntry, JobSpec, Iterable[NewNotification]]]) -> None:
        kept = set()
        with self._commit():
            for status, entry, spec, owed in jobs:
                try:
                    self.owners.assign(status.id, status.user)
                    if (name := self.environments.name_for(status, spec)) and name not in kept:
                        self.environments.keep(name, spec)
                        kept.add(name)
                except OSError as error:
                    raise OSError(f"cannot write the ledger: {explain(error)}") from None
                rest = UntouchedTasks.of_new(status) if status.tasks else None
                self.insert(status, spec, rest)
                self.add_history([(status.key, entry), *[(untouched_key(status.id), entry)] * bool(rest)])
                self.add_notifications(owed)

    def insert(self, status: Status, spec: JobSpec, rest: UntouchedTasks | None, is_synced: bool = False) -> None:
        """Inserts the rows of a new job. Must be called within a commit."""
        sync_state = _UNSYNCED if not is_synced else _ENDED if status.state.is_final else _LIVE
        names = status.user, os.fsencode(status.name), os.fsencode(status.drop)
        row = status.id, sync_state, status.state, status.pack(), rest and json.dumps(rest), *names
        self._db.execute("INSERT INTO jobs VALUES (?, ?, ?, 1, ?, ?, ?, ?, ?)", row)
        self._changed = status.id
        if status.after or status.after_any:
            pairs = {(other.id, status.id) for other in status.dependencies}
            self._db.executemany("INSERT INTO followers VALUES (?, ?)", pairs)
        environment = self.environments.name_for(status, spec)
        self._db.execute("INSERT INTO plans VALUES (?, ?, ?)", (status.id, environment, json.dumps(spec.to_json())))
        if status.tasks:
            self._add_sweep(status.id, spec)

    def _add_sweep(self, job_id: int, spec: JobSpec) -> None:
        lines = spec.lines
        stored = lines if isinstance(lines, StoredList) else None
        per_block = stored.per_block if stored else lines_to_a_block(lines)
        shape = [per_block, spec.options.array, spec.options.param, len(lines), *([stored.key] if stored else ())]
        self._db.execute("INSERT INTO shapes VALUES (?, ?)", (job_id, json.dumps(shape)))
        for block, start in enumerate(() if stored else range(0, len(lines), per_block)):
            text = os.fsencode("\n".join(lines[start : start + per_block]))
            self._db.execute("INSERT INTO lines VALUES (?, ?, ?)", (job_id, block, text))

    async def store_list(self, length: int, per_block: int, blocks: Iterable[bytes]) -> StoredList:
        """Writes a long ``each`` list in many short commits, so that its job's own commit is short too."""
        stored, rows = StoredList(length, per_block, self._block), enumerate(blocks)
        self._new_lists[stored.key] = stored
        while True:
            room = _BYTES_TO_A_COMMIT
            with self._commit():
                while room > 0 and (row := next(rows, None)):
                    self._db.execute("INSERT INTO lines VALUES (?, ?, ?)", (stored.key, *row))
                    room -= len(row[1]) + 1000
            if room > 0:
                return stored
            await give_way()

    async def delete_unused_lists(self) -> None:
        """Deletes the stored lists whose job was cleaned, or never came to be."""
        if not (keys := {key for (key,) in self._rows("SELECT DISTINCT job FROM lines WHERE job < 0")}):
            return
        used = self._rows("SELECT json_extract(shape, '$[4]') AS list FROM shapes WHERE list < 0")
        query = "DELETE FROM lines WHERE rowid IN (SELECT rowid FROM lines WHERE job = ? LIMIT 16)"
        for key in keys - {key for (key,) in used} - set(self._new_lists):
            has_more = True
            while has_more:
                with self._commit():
                    has_more = self._db.execute(query, (key,)).rowcount > 0
                await give_way()

    def insert_task(self, task: Status, is_synced: bool = False) -> None:
        """Inserts or replaces a task's row. Must be called within a commit."""
        sync_state = _UNSYNCED if not is_synced else None if task.state.is_final else _LIVE
        row = _task_id(*task.key), sync_state, task.state, task.pack()
        self._db.execute("INSERT OR REPLACE INTO tasks VALUES (?, ?, ?, ?)", row)

    @contextmanager
    def filling(self) -> Iterator[None]:
        """The one commit in which a rebuild inserts all jobs and sets the origin. A crash leaves the ledger empty."""
        with self._commit():
            yield
        self._owners = None

    def set_origin(self, last_id: int) -> None:
        """Marks the ledger as filled. Must be called within ``filling``.

        No id up to ``last_id`` is given out afterwards, whether or not a job has it.
        """
        self._db.execute("INSERT INTO origin VALUES (?)", (last_id,))
        self.usage.begin_now()

    def is_filled(self) -> bool:
        return bool(self._rows("SELECT 1 FROM origin"))

    def add_history(self, entries: Iterable[tuple[Key, HistoryEntry]]) -> None:
        """Appends entries to the jobs' histories. Must be called within a commit.

        A user can hold and release a job without end, so each such entry pushes out an old one that is no attempt.
        """
        for key, entry in entries:
            row: list[Any] = list(entry)
            for column in (_CODE, _REASON):
                row[column] = row[column].encode(errors="surrogatepass")
            row[_CARDS] = json.dumps(entry.cards) if entry.cards else None
            self._db.execute(_ADD_EVENT, (*key, *row))
            if entry.by and entry.event not in ACCEPTS:
                self._db.execute(_FORGET_EVENT, key)

    def history(self, key: Key) -> list[HistoryEntry]:
        """The latest events of a job or a task, oldest first. A task's start with those of its time as untouched."""
        own = self._events(key)
        shared = self._events(untouched_key(key.id)) if key.is_task else []
        return [entry for entry in shared if not own or str(entry.time) <= str(own[0].time)] + own

    def _events(self, key: Key) -> list[HistoryEntry]:
        query = f"SELECT {', '.join(HistoryEntry._fields)} FROM events WHERE job = ? AND task = ? ORDER BY number DESC"
        entries = []
        with self._reading():
            for row in map(list, reversed(self._rows(f"{query} LIMIT ?", *key, _MOST_EVENTS))):
                for column in (_CODE, _REASON):
                    row[column] = _decoded(row[column])
                row[_CARDS] = tuple(json.loads(row[_CARDS] or "[]"))
                entries.append(HistoryEntry(*row))
        return entries

    def add_notifications(self, owed: Iterable[NewNotification]) -> None:
        """Inserts those that have no mark, or one that is new in their job's run. Must be called within a commit."""
        for kind, job, mark in owed:
            if not mark or self._db.execute("INSERT OR IGNORE INTO marks VALUES (?, ?)", (job.id, mark)).rowcount:
                row = job.id, job.user, kind, job.state, is_failure(job), job.pack()
                self._db.execute("INSERT INTO notifications VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)

    def notifications(self, after: int, most: int) -> list[Owed]:
        """The notifications that are still owed, from the first whose number is above ``after``."""
        query = f"SELECT {', '.join(Owed._fields)} FROM notifications WHERE number > ? ORDER BY number LIMIT ?"
        with self._reading():
            rows = self._rows(query, after, most)
            return [
                Owed(number, job, user, kind, State(state), bool(bad)) for number, job, user, kind, state, bad in rows
            ]

    def notification_status(self, number: int) -> Status:
        with self._reading():
            (status,) = self._select("notifications WHERE number = ?", number)
        return status

    def owes_notifications(self, job_id: int) -> bool:
        return bool(self._rows("SELECT 1 FROM notifications WHERE job = ? LIMIT 1", job_id))

    def count_notifications(self) -> int:
        return int(self._rows("SELECT count(*) FROM notifications")[0][0])

    def delete_notifications(self, numbers: Sequence[int]) -> None:
        with self._commit():
            self._db.executemany("DELETE FROM notifications WHERE number = ?", zip(numbers))

    def update(
        self,
        statuses: Iterable[Status],
        history: Iterable[tuple[Key, HistoryEntry]],
        sweeps: Mapping[int, SweepTasks],
        owed: Iterable[NewNotification] = (),
        attempts: Iterable[Sequence[Status]] = (),
    ) -> None:
        """Commits changed statuses together with their events, the notifications for those, and the ended attempts.

        Setting a column rewrites its index's page even if the value stays, so ``shelf`` is set only where it changes.
        """
        execute = self._db.execute
        with self._commit():
            self.add_history(history)
            self.usage.add(attempts)
            self.add_notifications(owed)
            for status in statuses:
                if status.task is not None:
                    row = status.state, status.pack(), _task_id(status.id, status.task)
                    if not execute(f"{_SET_TASK} WHERE id = ? AND shelf = {_UNSYNCED}", row).rowcount:
                        execute(f"INSERT OR REPLACE INTO tasks VALUES (?3, {_UNSYNCED}, ?1, ?2)", row)
                    continue
                if status.renamed_from:
                    execute(_RENAME, (os.fsencode(status.name), status.id))
                if status.notify_on and status.state.is_final:
                    execute("DELETE FROM marks WHERE job = ?", (status.id,))
                sweep_tasks, self._changed = sweeps.get(status.id), status.id
                job = status.state, status.pack(), sweep_tasks and json.dumps(sweep_tasks.rest), status.id
                if not execute(f"{_SET_JOB} WHERE id = ? AND shelf = {_UNSYNCED}", job).rowcount:
                    execute(f"{_SET_JOB}, shelf = {_UNSYNCED} WHERE id = ? AND shelf IS NOT NULL", job)

    def mark_synced(self, jobs: Sequence[Key]) -> None:
        update = f"SET shelf = CASE WHEN {_IS_LIVE} THEN {_LIVE} ELSE {{}} END WHERE id = ? AND shelf = {_UNSYNCED}"
        with self._commit():
            self._db.executemany(f"UPDATE jobs {update.format(_ENDED)}", (key[:1] for key in jobs if not key.is_task))
            tasks = ((_task_id(*key),) for key in jobs if key.is_task)
            self._db.executemany(f"UPDATE tasks {update.format('NULL')}", tasks)

    def mark_cleaned(self, job_ids: Iterable[int]) -> None:
        """Deletes these jobs' specs. Their history stays, and a sweep's tasks are left to ``delete_some_tasks``."""
        rows = [(job_id,) for job_id in job_ids]
        with self._commit():
            self._db.executemany("UPDATE jobs SET shelf = NULL, rest = NULL WHERE id = ?", rows)
            for table in ("plans", "shapes", "lines"):
                self._db.executemany(f"DELETE FROM {table} WHERE job = ?", rows)

    def delete_some_tasks(self, job_id: int) -> bool:
        """Deletes as many of a cleaned sweep's tasks as fit into one turn. Returns whether there were any."""
        query = "DELETE FROM tasks WHERE id IN (SELECT id FROM tasks WHERE id BETWEEN ? AND ? LIMIT 2000)"
        with self._commit():
            return self._db.execute(query, _span(job_id)).rowcount > 0

    def environments_in_use(self) -> set[str]:
        return {name for (name,) in self._rows("SELECT DISTINCT environment FROM plans")}

    def specs_with(
        self, jobs: Sequence[int], texts: Sequence[str], environments: Sequence[str]
    ) -> list[tuple[int, str | None, dict[str, Any]]]:
        """Those of these jobs that have a script, one of these texts in their spec, or one of these environments.

        Each comes with its environment's name, and its spec as ``JobSpec.to_json`` gave it.
        """
        query = f"""
            SELECT job, environment, plan FROM plans WHERE job IN (SELECT value FROM json_each(?)) AND (
                environment IN (SELECT value FROM json_each(?)) {" OR instr(plan, ?)" * len(texts)}
                OR NOT json_valid(plan) OR json_array_length(plan, '$.script')
            )
        """
        with self._reading():
            rows = self._rows(query, json.dumps(jobs), json.dumps(environments), *texts)
            return [(job, name, json.loads(text)) for job, name, text in rows]

    def environments_of(self, jobs: Sequence[int]) -> list[str]:
        query = "SELECT DISTINCT environment FROM plans WHERE job IN (SELECT value FROM json_each(?))"
        return [name for (name,) in self._rows(query, json.dumps(jobs)) if name]

    def is_cleaned(self, job_id: int) -> bool:
        return bool(self._rows("SELECT 1 FROM jobs WHERE id = ? AND shelf IS NULL", job_id))

    def set_spool_state(self, name: str, value: object) -> None:
        write_spool_state(self._layout.facts, name, value)

    def spool_state(self, name: str) -> Any:
        return read_spool_state(self._layout.facts, name)

    def dependents(self, job_id: int) -> list[int]:
        return [dependent for (dependent,) in self._rows("SELECT follower FROM followers WHERE job = ?", job_id)]

    def last_id(self) -> int:
        return max(last or 0 for (last,) in self._rows(_LAST_ID))

    def spec(self, job_id: int) -> JobSpec:
        spec = self._spec(job_id)
        if spec.obstacle:  # a later submit may bring the environment back
            for cache in (self._spec, self._spec_from, self._environment):
                cache.cache_clear()
        return spec

    def _read_spec(self, job_id: int) -> JobSpec:
        rows = self._rows("SELECT environment, plan FROM plans WHERE job = ?", job_id)
        if not rows and self.is_cleaned(job_id):
            raise SpoolError(f"job {job_id} has been cleaned away")
        with self._reading():
            ((name, text),) = rows
        return self._spec_from(name, text)

    def _parse_spec(self, name: str | None, text: str) -> JobSpec:
        with self._reading():
            fields = json.loads(text)
        if not name or not fields["environment"]:
            return JobSpec.from_json(fields, None, self.environments.urls_of_login(name) if name else ())
        if environment := self._environment(*name.split("/")):
            return JobSpec.from_json(fields, environment, environment.notify)
        return replace(JobSpec.from_json(fields, None), obstacle=GONE)

    def sweep_tasks(self, job_id: int, to_change: bool = True) -> SweepTasks | None:
        """Loads a sweep's tasks, or returns None if the job is not a sweep or has been cleaned.

        Without ``to_change`` it skips finding out which tasks have rows, which only a change needs to know.
        """
        with self._reading():
            if not (rows := self._rows("SELECT rest FROM jobs WHERE id = ? AND rest IS NOT NULL", job_id)):
                return None
            (shape, per_block, key), rest = self._shape(job_id), UntouchedTasks(*json.loads(rows[0][0]))
        query = f"SELECT id % {2**_TASK_BITS} FROM tasks WHERE id BETWEEN ? AND ?"
        touched = {task for (task,) in self._rows(query, *_span(job_id, rest.first))} if to_change else set()
        return SweepTasks(shape, rest, touched, lambda line: self._block(key, line // per_block)[line % per_block])

    def _read_shape(self, job_id: int) -> tuple[Shape, int, int]:
        """A sweep's shape, how many lines a block of its list has, and the key of those blocks."""
        (text,) = self._db.execute("SELECT shape FROM shapes WHERE job = ?", (job_id,)).fetchone()
        per_block, array, param, lines, *stored = json.loads(text)
        return Shape.of(array, param, lines), per_block, stored[0] if stored else job_id

    def _read_block(self, job_id: int, block: int) -> list[str]:
        with self._reading():
            ((text,),) = self._rows("SELECT text FROM lines WHERE job = ? AND block = ?", job_id, block)
            if b"\0" in text:  # a valid list has no NUL, so this is damage
                raise ValueError
            return os.fsdecode(text).split("\n")

    def get(self, key: Key) -> Status | None:
        if not key.is_task:
            return next(self._select("jobs WHERE id = ?", key.id), None)
        found = next(self._select("tasks WHERE id = ?", _task_id(*key)), None) or next(
            iter(self.tasks(key.id, key.task, 1)), None
        )
        return found if found and found.key == key else None

    def tasks(self, job_id: int, start: int, most: int) -> list[Status]:
        """A sweep's tasks from this number on, with or without a row."""
        sweep, sweep_tasks = self.get(Key(job_id)), self.sweep_tasks(job_id, to_change=False)
        if not sweep or not sweep_tasks or not (numbers := sweep_tasks.numbers_from(start, most)):
            return []
        rows = self._select("tasks WHERE id BETWEEN ? AND ?", _task_id(job_id, start), _task_id(job_id, numbers[-1]))
        known = {status.task: status for status in rows}
        return [known.get(number) or sweep_tasks.untouched(sweep, number) for number in numbers]

    def tasks_in(self, job_id: int, states: Iterable[str], start: int, most: int) -> list[Status]:
        """A sweep's tasks that are in these states, from this number on. Untouched tasks are left out."""
        source = "tasks WHERE id BETWEEN ? AND ? AND state IN (SELECT value FROM json_each(?)) ORDER BY id LIMIT ?"
        return list(self._select(source, *_span(job_id, start), json.dumps(list(states)), most))

    def live_tasks(self) -> Iterator[Status]:
        return self._by_sync_state("tasks", _ALL_LIVE)

    def find(self, user: str, target: Key | str) -> Status | None:
        return self.get(target) if isinstance(target, Key) else next(self.named(user, target), None)

    def named(self, user: str, name: str, *, live: bool = False) -> Iterator[Status]:
        """The jobs that have this name or came from a drop that had it, newest first."""
        source = f"jobs INDEXED BY {{}} WHERE user = ? AND {{}} = ? AND {_IS_LIVE if live else 1} ORDER BY id DESC"
        both = (
            self._select(source.format(*index), user, os.fsencode(name))
            for index in (("jobs_by_name", "name"), ("jobs_by_drop", "drop_name"))
        )
        merged = heapq.merge(*both, key=lambda status: -status.id)
        return (next(same) for _, same in itertools.groupby(merged, key=lambda status: status.id))

    def live(self) -> Iterator[Status]:
        return self._by_sync_state("jobs", _ALL_LIVE)

    def newest_finished(self, most: int) -> Iterator[Status]:
        return self._by_sync_state("jobs", _ALL_ENDED, most=most, order="DESC")

    def id_before_newest_finished(self, count: int) -> int:
        """The id above which about so many jobs have ended and not been cleaned."""
        query = f"SELECT id FROM jobs INDEXED BY jobs_by_shelf WHERE shelf = {_ENDED} ORDER BY id DESC LIMIT 1 OFFSET ?"
        return max((job_id for (job_id,) in self._rows(query, count)), default=0)

    def page(self, after: int, most: int, *, live: bool, finished: bool) -> list[Status]:
        """Up to ``most`` jobs with ids above ``after``. Reading in pages lets the daemon do other work in between."""
        conditions = _ALL_KEPT if live and finished else _ALL_LIVE if live else _ALL_ENDED
        return list(self._by_sync_state("jobs", conditions, after, most))

    def names(self, ids: range, where: Selector) -> list[tuple[int, str, str]]:
        """The id, user and name of those of these jobs whose state, user and time of submission match, in order of id.

        Of a pattern, only the longest plain part is checked. It makes no statuses, and if only live jobs are asked for,
        it does not go through the history.
        """
        states = [state for state in State if not where.states or state in where.states]
        is_live = not any(state.is_final for state in states)
        source = f"jobs INDEXED BY jobs_by_shelf WHERE shelf IN ({_LIVE}, {_UNSYNCED})"
        at = f"CASE WHEN json_valid(status) THEN json_extract(status, '$[{Status._fields.index('submitted')}]') END"
        query = f"""
            SELECT id, user, name FROM {source if is_live else "jobs NOT INDEXED WHERE shelf IS NOT NULL"}
            AND shelf IS NOT NULL AND id >= ?1 AND id < ?2 AND state IN (SELECT value FROM json_each(?3))
            AND (?4 IS NULL OR user = ?4) AND (?7 IS NULL OR instr(name, ?7))
            AND (?5 IS NULL OR {at} >= ?5) AND (?6 IS NULL OR {at} <= ?6)
        """
        literal = os.fsencode(max(re.split(r"[*?]", (where.name or "").partition("[")[0]), key=len)) or None
        rows = self._rows(query, ids.start, ids.stop, json.dumps(states), where.user, where.since, where.until, literal)
        return [(job_id, user, name.decode(errors="surrogateescape")) for job_id, user, name in sorted(rows)]

    def skip_ended(self, after: int, before: str) -> int:
        """An id up to which every job after ``after`` had ended before that timestamp. It makes no status of them."""
        ended = f"CASE WHEN json_valid(status) THEN json_extract(status, '$[{Status._fields.index('ended')}]') END"
        query = f"SELECT id FROM jobs WHERE id > ? AND id <= ? AND coalesce({ended} >= ?, 1) ORDER BY id LIMIT 1"
        last = min(after + _SKIPPED_AT_ONCE, self.last_id())
        return next((job_id - 1 for (job_id,) in self._rows(query, after, last, before)), last)

    def unsynced(self) -> Iterator[Status]:
        for table in ("jobs", "tasks"):
            yield from self._by_sync_state(table, [f"shelf = {_UNSYNCED}"])

    def _by_sync_state(
        self, table: str, conditions: Sequence[str], after: int = 0, most: int = -1, order: str = ""
    ) -> Iterator[Status]:
        """Yields the statuses of the rows that meet any of these conditions on the sync state, in order of id.

        They are parsed many at a time, which takes a third off a restart under a long queue.
        """
        parts = (
            f"SELECT id, status FROM {table} INDEXED BY {table}_by_shelf WHERE {s} AND id > ?1" for s in conditions
        )
        with self._reading():
            rows = self._db.execute(f"{' UNION ALL '.join(parts)} ORDER BY id {order} LIMIT ?2", (after, most))
            while batch := rows.fetchmany(100):
                yield from map(Status.unpack, json.loads(f"[{','.join([text for _, text in batch])}]"))

    def _select(self, source: str, *values: object) -> Iterator[Status]:
        with self._reading():
            for (text,) in self._db.execute(f"SELECT status FROM {source}", values):
                yield Status.unpack(json.loads(text))
