"""A long ``each`` list is read by another process, and goes into the ledger ahead of its job."""

import contextlib
import sqlite3

from harness import until

LINES = [f"input-{number}-é" for number in range(200_000)]


def drop_with(text, options=""):
    return {"job.toml": f'command = "echo"\neach = "list"\nhold = true\n{options}', "list": text}


def stored_lists(spool):
    spool.start().end()  # which deletes the unused ones
    with contextlib.closing(sqlite3.connect(spool.layout.ledger)) as ledger:
        return ledger.execute("SELECT count(DISTINCT job) FROM lines").fetchone()[0]


def test_long_list_gives_each_task_its_line_after_a_restart_and_goes_when_it_is_cleaned(spool):
    job = spool.when(spool.drop("long", drop_with("\r\n\r\n".join(LINES).encode("utf-16"))), state="held")
    assert job["tasks"] == {"held": len(LINES)}
    assert spool.run("refused", drop_with("\n".join(LINES), "cpus = 999"))["state"] == "rejected"
    spool.crash()
    spool.start()
    for task in (0, 77_777, len(LINES) - 1):
        (found,) = spool.ask("tasks", id=job["id"], start=task, most=1, states=[])["jobs"]
        assert found["inputs"] == {"each": LINES[task]}
    spool.kill(job["id"])
    spool.final(job["id"])
    spool.ctl("clean", "--yes", job["id"])
    spool.end()
    until(lambda: not stored_lists(spool))


def test_long_list_that_is_not_text_is_rejected(spool):
    status = spool.run("long", drop_with("\n".join(LINES) + "\0"))
    assert status["state"] == "rejected"
    assert "each: list holds a NUL" in status["reason"]
