"""The ledger's schema, as the steps that build it. Step N takes a ledger from format N to N + 1.

The statements of a released step never change.
"""

_JOBS = """
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY,
        shelf INTEGER,  -- its sync state, or NULL once it is cleaned; the row stays, so that its id and ticket answer
        state TEXT NOT NULL,
        changes INTEGER NOT NULL,  -- see commit_marker.py
        status TEXT NOT NULL,
        rest TEXT,  -- a sweep's untouched tasks; see sweep_tasks.py
        user TEXT NOT NULL,
        name BLOB NOT NULL,
        drop_name BLOB NOT NULL
    );
    CREATE TABLE tasks (  -- only those to which something has happened
        id INTEGER PRIMARY KEY,  -- the sweep's, then 24 bits for the task
        shelf INTEGER,  -- its sync state, or NULL once it has ended and its status.json is synced
        state TEXT NOT NULL,
        status TEXT NOT NULL
    );
    CREATE TABLE plans (job INTEGER PRIMARY KEY, environment TEXT, plan TEXT NOT NULL);
    CREATE TABLE shapes (job INTEGER PRIMARY KEY, shape TEXT NOT NULL);
    CREATE TABLE lines (job INTEGER, block INTEGER, text BLOB NOT NULL, PRIMARY KEY (job, block));
    CREATE TABLE followers (job INTEGER, follower INTEGER, PRIMARY KEY (job, follower)) WITHOUT ROWID;
    CREATE TABLE origin (last_id INTEGER NOT NULL);  -- one row, once it holds what the job folders held
    CREATE INDEX jobs_by_name ON jobs (user, name);
    CREATE INDEX jobs_by_drop ON jobs (user, drop_name);
    CREATE INDEX jobs_by_shelf ON jobs (shelf) WHERE shelf IS NOT NULL;
    CREATE INDEX tasks_by_shelf ON tasks (shelf) WHERE shelf IS NOT NULL;
"""

# The columns of ``events`` from ``time`` on are the fields of ``HistoryEntry``. Format 1 kept only each job's last
# status, so the history starts with the last attempt of each job and task that has ended. The numbers in the JSON
# paths are positions in ``Status.pack``: 25 is ``tasks``, 27 is ``task``, and 30 is ``dask``, which books only a relay.
_HISTORY = """
    CREATE TABLE events (
        job INTEGER NOT NULL,
        task INTEGER NOT NULL,  -- -1 for a job or a whole sweep, and -2 for a sweep's untouched tasks
        number INTEGER NOT NULL,  -- counts the events of that job or task
        time TEXT NOT NULL,
        event TEXT NOT NULL,
        by TEXT,
        attempt INTEGER NOT NULL,
        state TEXT NOT NULL,
        reason_code BLOB NOT NULL,  -- this and the reason are UTF-8 that may encode lone surrogates
        reason BLOB NOT NULL,
        started TEXT,  -- from here on, only where the event ends an attempt
        exit_code INTEGER,
        signal INTEGER,
        cpus INTEGER,
        mem INTEGER,
        gpus INTEGER,
        time_limit REAL,
        gpu_mem INTEGER,
        cards TEXT,  -- a JSON list
        cpu_seconds REAL,
        peak_mem INTEGER,
        gpu_busy REAL,
        peak_gpu_mem INTEGER,
        PRIMARY KEY (job, task, number)
    ) WITHOUT ROWID;
    CREATE INDEX plans_by_environment ON plans (environment);
    WITH ended (s) AS (
        SELECT status FROM jobs WHERE state NOT IN ('queued', 'held', 'running')
        UNION ALL
        SELECT status FROM tasks WHERE state NOT IN ('queued', 'held', 'running')
    )
    INSERT OR IGNORE INTO events SELECT
        json_extract(s, '$[0]'), coalesce(json_extract(s, '$[27]'), -1), 1,
        json_extract(s, '$[11]'), 'restore', NULL, json_extract(s, '$[8]'),
        json_extract(s, '$[3]'), CAST(json_extract(s, '$[5]') AS BLOB), CAST(json_extract(s, '$[4]') AS BLOB),
        json_extract(s, '$[10]'), json_extract(s, '$[6]'), json_extract(s, '$[7]'),
        CASE WHEN json_extract(s, '$[30]') IS NULL THEN json_extract(s, '$[12][0]') ELSE 0 END,
        CASE WHEN json_extract(s, '$[30]') IS NULL THEN json_extract(s, '$[12][1]') ELSE 256 << 20 END,
        CASE WHEN json_extract(s, '$[30]') IS NULL THEN json_extract(s, '$[12][2]') ELSE 0 END,
        CASE WHEN json_extract(s, '$[30]') IS NULL THEN json_extract(s, '$[12][3]') END,
        json_extract(s, '$[12][4]'), nullif(json_extract(s, '$[13][1]'), '[]'),
        json_extract(s, '$[14][0]'), json_extract(s, '$[14][1]'), NULL, NULL
    FROM ended WHERE CASE WHEN json_valid(s) THEN
        json_extract(s, '$[10]') IS NOT NULL AND json_extract(s, '$[25]') IS NULL
    END
"""

# See owed.py. A row of ``notifications`` is deleted once it has been carried out, and a mark when its job ends.
_NOTIFICATIONS = """
    CREATE TABLE notifications (
        number INTEGER PRIMARY KEY AUTOINCREMENT,  -- never used again, since a notifier's record is named after it
        job INTEGER NOT NULL,
        user TEXT NOT NULL,
        kind TEXT NOT NULL,
        state TEXT NOT NULL,
        is_failure INTEGER NOT NULL,
        status TEXT NOT NULL
    );
    CREATE INDEX notifications_by_job ON notifications (job);
    CREATE TABLE marks (job INTEGER, mark TEXT, PRIMARY KEY (job, mark)) WITHOUT ROWID
"""


def _milliseconds(stamp: str) -> str:
    return f"CAST(round((julianday({stamp}) - 2440587.5) * 86400000) AS INTEGER)"


# See usage_history.py. The columns of ``attempts`` are the fields of ``AttemptRow``, and those of ``totals`` from
# ``longest_wait`` on are the fields of ``Totals``. Format 1 gives the attempts that ``_HISTORY`` has just found, and a
# wait only for a first attempt with no dependencies (9 is ``submitted``, 21 and 22 are ``after`` and ``after_any``).
# It lacks earlier attempts, the tasks of cleaned sweeps, and whatever a rebuild did not find. So the history is
# complete from the first submit, or from the last moment at which one of those may have run.
_USAGE = f"""
    CREATE TABLE attempts (
        number INTEGER PRIMARY KEY,
        job INTEGER NOT NULL, task INTEGER, attempt INTEGER NOT NULL, user TEXT NOT NULL, name BLOB NOT NULL,
        outcome TEXT NOT NULL, started INTEGER NOT NULL, ended INTEGER NOT NULL, previous INTEGER, wait INTEGER,
        cpus INTEGER NOT NULL, gpus REAL NOT NULL, cards TEXT NOT NULL, cpu_seconds REAL, gpu_use REAL
    );
    CREATE TABLE batches (
        first INTEGER NOT NULL, last INTEGER PRIMARY KEY, earliest INTEGER NOT NULL, latest INTEGER NOT NULL
    );
    CREATE TABLE totals (
        level INTEGER, start INTEGER, user TEXT, name BLOB,
        longest_wait INTEGER, attempts INTEGER, jobs INTEGER, waits INTEGER, wait INTEGER,
        completed INTEGER, failed INTEGER, timeout INTEGER, out_of_memory INTEGER,
        lost INTEGER, cancelled INTEGER, preempted INTEGER, requeued INTEGER,
        cpu_booked INTEGER, cpu_unmeasured INTEGER, cpu_used INTEGER,
        gpu_booked INTEGER, gpu_unmeasured INTEGER, gpu_used INTEGER, gpu_idle INTEGER,
        PRIMARY KEY (level, start, user, name)
    ) WITHOUT ROWID;
    CREATE TABLE history_start (time INTEGER);  -- one row, which is NULL in a backup
    WITH found AS (
        SELECT events.*, user, name, CASE WHEN json_valid(status) THEN status END AS s,
        {_milliseconds("started")} AS first, {_milliseconds("time")} AS last
        FROM events JOIN jobs ON id = job
    )
    INSERT INTO attempts SELECT
        NULL, job, nullif(task, -1), attempt, user, name, state, first, max(first, last), NULL,
        CASE WHEN attempt = 1 AND json_array_length(s, '$[21]') + json_array_length(s, '$[22]') = 0
        THEN max(0, first - {_milliseconds("json_extract(s, '$[9]')")}) END,
        cpus, CASE WHEN gpu_mem AND gpus THEN card_share(cards, gpus, gpu_mem) ELSE gpus END,
        trim(coalesce(cards, ''), '[]'),
        CASE WHEN json_extract(s, '$[30]') IS NOT NULL THEN 0 WHEN cpu_seconds BETWEEN 0 AND 1e10 THEN cpu_seconds END,
        NULL
    FROM found WHERE first AND last AND cpus IS NOT NULL AND gpus IS NOT NULL ORDER BY last;
    WITH every (s, is_cleaned) AS (SELECT status, shelf IS NULL FROM jobs UNION ALL SELECT status, 0 FROM tasks),
    gaps (stamp) AS (
        SELECT CASE WHEN NOT json_valid(s) THEN 'now'
            WHEN json_extract(s, '$[25]') IS NOT NULL THEN CASE WHEN is_cleaned THEN json_extract(s, '$[11]') END
            WHEN json_extract(s, '$[8]') > 1 THEN coalesce(json_extract(s, '$[10]'), json_extract(s, '$[11]'), 'now')
        END FROM every
        UNION ALL SELECT 'now' FROM origin WHERE last_id > 0
        UNION ALL SELECT coalesce(
            (SELECT CASE WHEN json_valid(status) THEN json_extract(status, '$[9]') END FROM jobs ORDER BY id LIMIT 1),
            'now'
        )
    )
    INSERT INTO history_start SELECT max({_milliseconds("stamp")}) FROM gaps
"""

MIGRATIONS = (_JOBS, f"{_HISTORY}; {_NOTIFICATIONS}; {_USAGE}")
