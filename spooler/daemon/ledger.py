"""The ledger: every job there has been, in SQLite. It is the truth that status.json copies."""

import heapq
import itertools
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from spooler.daemon.plan import Plan
from spooler.daemon.roster import Rest, Roster
from spooler.model import durable
from spooler.model.errors import SpoolError
from spooler.model.status import Status
from spooler.model.submission import Environment
from spooler.model.sweep import Shape
from spooler.model.target import Key

_LIVE = "state IN ('queued', 'held', 'running')"
_FINISHED = f"NOT {_LIVE} AND NOT cleaned"
_BLOCK = 64 << 10  # of an each list

# Entry N takes a ledger from format N to N + 1. A released entry never changes.
MIGRATIONS = (
    """
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY,
        user TEXT NOT NULL,
        name BLOB NOT NULL,
        drop_name BLOB NOT NULL,
        state TEXT NOT NULL,
        status TEXT NOT NULL,
        uncopied INTEGER NOT NULL,  -- 1 until status.json is known to be on the disk
        cleaned INTEGER NOT NULL  -- 1 once its folder has been removed; the row stays, so that the id is not used again
    );
    CREATE TABLE plans (job INTEGER PRIMARY KEY, plan TEXT NOT NULL, environment BLOB);
    CREATE TABLE environments (digest BLOB PRIMARY KEY, variables TEXT NOT NULL);
    CREATE TABLE followers (job INTEGER, follower INTEGER, PRIMARY KEY (job, follower)) WITHOUT ROWID;
    CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE INDEX jobs_by_name ON jobs (user, name);
    CREATE INDEX jobs_by_drop ON jobs (user, drop_name);
    CREATE INDEX live_jobs ON jobs (id) WHERE state IN ('queued', 'held', 'running');
    CREATE INDEX uncopied_jobs ON jobs (id) WHERE uncopied;
    """,
    """
    CREATE TABLE sweeps (job INTEGER PRIMARY KEY, rest TEXT NOT NULL);
    CREATE TABLE shapes (job INTEGER PRIMARY KEY, shape TEXT NOT NULL);  -- long, and never changed
    CREATE TABLE tasks (  -- only those to which something has happened; see roster.py
        job INTEGER,
        task INTEGER,
        state TEXT NOT NULL,
        status TEXT NOT NULL,
        uncopied INTEGER NOT NULL,
        PRIMARY KEY (job, task)
    );
    CREATE TABLE lines (job INTEGER, block INTEGER, text BLOB NOT NULL, PRIMARY KEY (job, block));
    CREATE INDEX finished_jobs ON jobs (id) WHERE NOT state IN ('queued', 'held', 'running') AND NOT cleaned;
    CREATE INDEX live_tasks ON tasks (job, task) WHERE state IN ('queued', 'held', 'running');
    CREATE INDEX uncopied_tasks ON tasks (job, task) WHERE uncopied;
    """,
)


class Ledger:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.plan = lru_cache(maxsize=16)(self._read_plan)
        self._shape = lru_cache(maxsize=32)(self._read_shape)
        self._block = lru_cache(maxsize=32)(self._read_block)
        # Closing any descriptor of the file would drop SQLite's locks, so this comes first.
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        try:
            self._db = sqlite3.connect(path, isolation_level=None)
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")  # needs no shared memory, so NFS will do
            self._migrate()
        except sqlite3.Error as error:
            raise SpoolError(f"cannot open the ledger {path}: {error}") from None
        durable.sync(path.parent)

    def _migrate(self) -> None:
        (found,) = self._db.execute("PRAGMA user_version").fetchone()
        if found > len(MIGRATIONS):
            raise SpoolError(f"{self._path} has format {found}, from a newer Spooler than this one; upgrade Spooler")
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = FULL")
        self._db.execute("PRAGMA temp_store = MEMORY")  # so that it opens no file while we have a user's rights
        for version, script in enumerate(MIGRATIONS[found:], found + 1):
            self._db.executescript(f"BEGIN; {script}; PRAGMA user_version = {version}; COMMIT;")

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _commit(self) -> Iterator[None]:
        """On the disk when this returns; an OSError if not."""
        try:
            self._db.execute("BEGIN")
            with self._db:
                yield
        except sqlite3.Error as error:
            raise OSError(f"cannot write the ledger: {error}") from None

    def add(self, jobs: Iterable[tuple[Status, Plan]]) -> None:
        with self._commit():
            for status, plan in jobs:
                names = os.fsencode(status.name), os.fsencode(status.drop)
                row = status.id, status.user, *names, status.state, status.encode()
                self._db.execute("INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, 1, 0)", row)
                followed = {(other.id, status.id) for other in status.followed}
                self._db.executemany("INSERT INTO followers VALUES (?, ?)", followed)
                digest = plan.environment.digest if plan.environment else None
                if plan.environment:
                    self._db.execute(
                        "INSERT OR IGNORE INTO environments VALUES (?, ?)", (digest, plan.environment.data)
                    )
                self._db.execute("INSERT INTO plans VALUES (?, ?, ?)", (status.id, json.dumps(plan.to_json()), digest))
                if status.tasks:
                    self._add_sweep(status.id, plan)

    def _add_sweep(self, job_id: int, plan: Plan) -> None:
        per_block = max(1, _BLOCK // max(map(len, plan.lines), default=1))
        shape = json.dumps([per_block, plan.options.array, plan.options.param, len(plan.lines)])
        self._db.execute("INSERT INTO sweeps VALUES (?, ?)", (job_id, json.dumps(Rest())))
        self._db.execute("INSERT INTO shapes VALUES (?, ?)", (job_id, shape))
        for block, start in enumerate(range(0, len(plan.lines), per_block)):
            text = os.fsencode("\n".join(plan.lines[start : start + per_block]))
            self._db.execute("INSERT INTO lines VALUES (?, ?, ?)", (job_id, block, text))

    def update(self, statuses: Iterable[Status], rosters: Mapping[int, Roster]) -> None:
        with self._commit():
            for status in statuses:
                row = status.id, status.task, status.state, status.encode()
                if status.task is not None:
                    self._db.execute("INSERT OR REPLACE INTO tasks VALUES (?, ?, ?, ?, 1)", row)
                    continue
                self._db.execute("UPDATE jobs SET state = ?3, status = ?4, uncopied = 1 WHERE id = ?1", row)
                if roster := rosters.get(status.id):
                    self._db.execute("UPDATE sweeps SET rest = ? WHERE job = ?", (json.dumps(roster.rest), status.id))

    def mark_copied(self, jobs: Sequence[Key]) -> None:
        with self._commit():
            self._db.executemany("UPDATE jobs SET uncopied = 0 WHERE id = ?", (k[:1] for k in jobs if not k.is_task))
            tasks = (key for key in jobs if key.is_task)
            self._db.executemany("UPDATE tasks SET uncopied = 0 WHERE job = ? AND task = ?", tasks)

    def mark_cleaned(self, job_ids: Iterable[int]) -> None:
        """Their plans and tasks go, and with them the environments that no other job has."""
        rows = [(job_id,) for job_id in job_ids]
        with self._commit():
            self._db.executemany("UPDATE jobs SET cleaned = 1, uncopied = 0 WHERE id = ?", rows)
            for table in ("plans", "sweeps", "shapes", "tasks", "lines"):
                self._db.executemany(f"DELETE FROM {table} WHERE job = ?", rows)
            in_use = "SELECT environment FROM plans WHERE environment IS NOT NULL"
            self._db.execute(f"DELETE FROM environments WHERE digest NOT IN ({in_use})")

    def is_cleaned(self, job_id: int) -> bool:
        return bool(self._db.execute("SELECT 1 FROM jobs WHERE id = ? AND cleaned", (job_id,)).fetchone())

    def set_fact(self, name: str, value: object) -> None:
        with self._commit():
            self._db.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    def fact(self, name: str) -> Any:
        row = self._db.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return row and json.loads(row[0])

    def followers(self, job_id: int) -> list[int]:
        return [follower for (follower,) in self._db.execute("SELECT follower FROM followers WHERE job = ?", (job_id,))]

    def last_id(self) -> int:
        return int(self._db.execute("SELECT coalesce(max(id), 0) FROM jobs").fetchone()[0])

    def _read_plan(self, job_id: int) -> Plan:
        query = "SELECT plan, variables FROM plans LEFT JOIN environments ON environment = digest WHERE job = ?"
        plan, variables = self._db.execute(query, (job_id,)).fetchone()
        return Plan.from_json(json.loads(plan), variables and Environment.decode(variables))

    def roster(self, job_id: int, to_change: bool = True) -> Roster | None:
        """Only one that is to be changed needs to know which tasks have rows."""
        if not (row := self._db.execute("SELECT rest FROM sweeps WHERE job = ?", (job_id,)).fetchone()):
            return None
        (shape, per_block), rest = self._shape(job_id), Rest(*json.loads(row[0]))
        query = "SELECT task FROM tasks WHERE job = ? AND task >= ?"
        touched = {task for (task,) in self._db.execute(query, (job_id, rest.first))} if to_change else set()
        return Roster(shape, rest, touched, lambda line: self._block(job_id, line // per_block)[line % per_block])

    def _read_shape(self, job_id: int) -> tuple[Shape, int]:
        (text,) = self._db.execute("SELECT shape FROM shapes WHERE job = ?", (job_id,)).fetchone()
        per_block, *shape = json.loads(text)
        return Shape.of(*shape), per_block

    def _read_block(self, job_id: int, block: int) -> list[str]:
        (text,) = self._db.execute("SELECT text FROM lines WHERE job = ? AND block = ?", (job_id, block)).fetchone()
        return os.fsdecode(text).split("\n")

    def get(self, key: Key) -> Status | None:
        if not key.is_task:
            return next(self._select("id = ?", key.id), None)
        found = next(self._select("job = ? AND task = ?", *key, table="tasks"), None) or next(
            iter(self.tasks(key.id, key.task, 1)), None
        )
        return found if found and found.key == key else None

    def tasks(self, job_id: int, start: int, most: int) -> list[Status]:
        """A sweep's tasks from this number on, with or without a row."""
        sweep, roster = self.get(Key(job_id)), self.roster(job_id, to_change=False)
        if not sweep or not roster or not (numbers := roster.numbers_from(start)[:most]):
            return []
        rows = self._select("job = ? AND task BETWEEN ? AND ?", job_id, start, numbers[-1], table="tasks")
        known = {status.task: status for status in rows}
        return [known.get(number) or roster.untouched(sweep, number) for number in numbers]

    def tasks_in(self, job_id: int, states: Iterable[str], start: int, most: int) -> list[Status]:
        """Only those that have a row."""
        condition = "job = ? AND task >= ? AND state IN (SELECT value FROM json_each(?)) ORDER BY task LIMIT ?"
        return list(self._select(condition, job_id, start, json.dumps(list(states)), most, table="tasks"))

    def live_tasks(self) -> Iterator[Status]:
        return self._select(f"{_LIVE} ORDER BY job, task", table="tasks")

    def find(self, user: str, target: Key | str) -> Status | None:
        return self.get(target) if isinstance(target, Key) else next(self.named(user, target), None)

    def named(self, user: str, name: str, *, live: bool = False) -> Iterator[Status]:
        """The jobs that have this name or came from a drop that had it, newest first."""
        condition = f"user = ? AND {{}} = ? AND {_LIVE if live else 1} ORDER BY id DESC"
        both = (
            self._select(condition.format(key), user, os.fsencode(name), table=f"jobs INDEXED BY jobs_by_{index}")
            for key, index in (("name", "name"), ("drop_name", "drop"))
        )
        merged = heapq.merge(*both, key=lambda status: -status.id)
        return (next(same) for _, same in itertools.groupby(merged, key=lambda status: status.id))

    def live(self) -> Iterator[Status]:
        """Parsed many at a time, which takes a third off a restart under a long queue."""
        rows = self._db.execute(f"SELECT status FROM jobs WHERE {_LIVE} ORDER BY id")
        while batch := rows.fetchmany(100):
            yield from map(Status.from_json, json.loads(f"[{','.join(text for (text,) in batch)}]"))

    def newest_finished(self, most: int) -> Iterator[Status]:
        return self._select(f"{_FINISHED} ORDER BY id DESC LIMIT ?", most)

    def page(self, after: int, most: int, *, live: bool, finished: bool) -> list[Status]:
        """A long history is read in pages, between which the daemon sees to other things."""
        condition = "NOT cleaned" if live and finished else _LIVE if live else _FINISHED
        return list(self._select(f"{condition} AND id > ? ORDER BY id LIMIT ?", after, most))

    def uncopied(self) -> Iterator[Status]:
        yield from self._select("uncopied ORDER BY id")
        yield from self._select("uncopied ORDER BY job, task", table="tasks")

    def _select(self, condition: str, *values: object, table: str = "jobs") -> Iterator[Status]:
        for (text,) in self._db.execute(f"SELECT status FROM {table} WHERE {condition}", values):
            yield Status.from_json(json.loads(text))
