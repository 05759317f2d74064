"""How long one user's large requests hold up another's: python benchmarks/delays.py delays prints a JSON list.

It runs the tests' shared spool, which has real uids, so it needs root.
"""

import contextlib
import multiprocessing
import os
import sqlite3
import sys
import time
from pathlib import Path

from measures import main
from sizes import QUEUED, copy_job

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import lab
from harness import until

CHOSEN, LINES = 10_000, 2_000_000


def delays():
    """Returns each command with the seconds that it took, and the longest that a request of the other user took."""
    with lab.public_python() as python, lab.shared_spool(python) as shared, contextlib.ExitStack() as cleanup:
        alice, bob = map(shared.start().user, ("alice", "bob"))
        small = alice.final(alice.submit("--name", "small", "--", "true"))["id"]
        bob.when(bob.submit("--cpus", "2", "--", "sleep", "3600"), state="running")  # so that all else waits
        model, probe = alice.submit("--", "true"), bob.submit("--", "true")
        shared.end()
        with contextlib.closing(sqlite3.connect(shared.layout.ledger)) as ledger, ledger:
            jobs = [*copy_job(ledger, model, QUEUED), *copy_job(ledger, model, CHOSEN, "chosen")]
        with alice.acting():
            for job in jobs:
                alice.boxes.folder(job.name, job.id, None).path.mkdir()
            (alice.home / "lines").write_text("".join(f"data/{number}.csv\n" for number in range(LINES)))
        os.sync()
        shared.start()
        cleanup.callback(shared.ctl, "kill", "--yes", "--user", "alice")

        def timed(work):
            with probing(bob, probe) as worst:
                began = time.perf_counter()
                work()
                took = time.perf_counter() - began
            print(f"{took:.1f} s, worst {worst.value:.3f} s", file=sys.stderr)
            return took, worst.value

        def command(*words):
            return timed(lambda: alice.ctl(*words))

        def drop_list():
            alice.drop("list.sh", f"#SPOOL --each {alice.home}/lines\necho {{}}")
            until(lambda: alice.status("list.sh").get("tasks") == {"queued": LINES})

        chosen = ("--name", "chosen-*")
        found = [
            ("nothing, for 10 s", *timed(lambda: time.sleep(10))),
            ("`clean` one small folder", *command("clean", "--yes", small)),
            ("`status --all`", *command("status", "--all")),
            ("`hold` all 110,000", *command("hold", "--mine")),
            ("`release` them", *command("release", "--mine")),
            ("`kill` 10,000", *command("kill", "--yes", *chosen)),
            ("`retry` them", *command("retry", "--state", "cancelled", *chosen)),
        ]
        alice.ctl("kill", "--yes", *chosen)
        return [
            *found,
            ("`clean` 10,000", *command("clean", "--yes", *chosen)),
            ("`submit --each` of 2,000,000 lines", *command("submit", "--each", "lines", "--", "echo", "{}")),
            ("a drop with that list", *timed(drop_list)),
            ("`kill` all 100,000", *command("kill", "--yes", "--mine")),
        ]


@contextlib.contextmanager
def probing(user, job):
    """Holds and releases a job by turns in a process of its own, so that each request waits for a synced commit."""
    worst, stop = multiprocessing.Value("d", 0.0), multiprocessing.Event()

    def probe():
        while not stop.is_set():
            for request in ("hold", "release"):
                began = time.perf_counter()
                user.ask(request, jobs=[str(job)])
                worst.value = max(worst.value, time.perf_counter() - began)
                time.sleep(0.01)

    process = multiprocessing.get_context("fork").Process(target=probe)
    process.start()
    try:
        yield worst
        time.sleep(2)  # the daemon may still be writing statuses
    finally:
        stop.set()
        process.join()
    assert process.exitcode == 0


if __name__ == "__main__":
    main(globals())
