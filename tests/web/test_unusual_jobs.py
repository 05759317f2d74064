"""Jobs in rare states, and sweeps that are too large for one table."""

import re

from harness import until, write
from page import Web
from receivers import daemon_with


def cells(text, column):
    """The texts in one column of a sweep's table."""
    headings = re.findall(r'<a id="sort-[^>]*>(.*?)<', text)
    rows = re.findall(r"(?s)<tr .*?</tr>", text.partition("<tbody>")[2])
    found = (re.findall(r"(?s)<td.*?>(.*?)</td>", row)[headings.index(column)] for row in rows)
    return [re.sub("<.*?>", "", cell).strip() for cell in found]


def test_every_view_takes_jobs_that_were_rejected_cleaned_never_started_or_oddly_named(spool):
    spool.run("bad.toml", "cpus = 'many'")
    spool.run("odd-\udcff\u202e.sh", "head -c 600000 /dev/zero | tr '\\0' x")
    spool.final(spool.submit("--array", "0-1", "--", "false"))
    spool.final(spool.submit("--after", 3, "--", "true"))
    spool.final(spool.submit("--output", "out.txt", "--", "echo", "hello"))
    spool.ctl("clean", 3, "--yes")
    (spool.scratch / "out.txt").unlink()
    write(spool.inbox / "half", {"function": b"x"})
    until(lambda: any(not job["id"] for job in spool.jobs()))
    expected = {
        "/": "Timeline",
        "/usage": r"odd-\udcff\u202e",
        "/usage.csv": "odd-",
        "/jobs": "half",
        "/jobs/1": "rejected",
        "/jobs/1/log": "It never started",
        "/jobs/2": r"odd-\udcff\u202e",
        "/jobs/2/log": "more characters",
        "/jobs/3": "2 failed",
        "/jobs/3/runs": "The folder of job 3 is gone",
        "/jobs/4": "cancelled",
        "/jobs/4/curves": "None were logged",
        "/jobs/5/log": "out.txt",
    }
    with Web(spool) as web:
        for path, text in expected.items():
            answer = web.ask(path)
            assert text in answer.text and answer.status == (400 if path == "/jobs/3/runs" else 200), path


def test_log_or_metrics_that_cannot_be_read_do_not_pass_for_none(spool):
    for script in (
        "rm stdout.log; mkfifo stdout.log metrics.csv",
        "rm stdout.log; ln -s /dev/zero stdout.log",
        "truncate -s 65M metrics.csv",
        "true",
    ):
        spool.final(spool.submit("--", "sh", "-c", f"cd $SPOOL_JOB_DIR; {script}"))
    spool.ctl("clean", 4, "--yes")
    expected = {
        "/jobs/1/log": "is not a regular file",
        "/jobs/2/log": "is not a regular file",
        "/jobs/3/curves": "over 64M, so only spoolctl plot draws it",
        "/jobs/4/curves": "The folder of job 4 is gone",
    }
    with Web(spool) as web:
        for path, cause in expected.items():
            text = web.ask(path).text
            assert cause in text and "Nothing has been written" not in text and "None were logged" not in text, text
        assert web.ask("/jobs/1/curves").status == 200


def test_growing_sweep_is_not_said_to_be_cut_and_has_its_calls_in_order(spool, executor, gate):
    sweep = executor.options(chunksize="auto").sweep(gate.function, value=range(40))
    with Web(spool) as web:
        until(lambda: len(cells(web.ask("/jobs/1/runs").text, "state")) > 1)
        growing = web.ask("/jobs/1/runs").text
        assert "More calls show here" in growing and "only the first" not in growing
        gate.open()
        sweep.result()
        spool.final(1)
        until(lambda: cells(web.ask("/jobs/1/runs").text, "value") == list(map(str, range(40))))


def test_action_during_which_the_daemon_dies_is_not_said_to_have_failed(idle):
    dies = "HANDLERS[api.Kill] = HANDLERS[api.Kill]._replace(serve=lambda *_: os._exit(1))"
    idle.start(daemon_with(f"import os; from spooler.daemon.control.handlers import HANDLERS, api; {dies}"))
    idle.submit("--name", "train", "--hold", "--", "true")
    with Web(idle) as web:
        assert "not known whether job 1 (train) was killed" in web.ask("/jobs/1/actions/kill", "POST").text


def test_large_sweep_is_sorted_across_its_pages_and_says_where_it_is_cut(spool, executor):
    def square(x):
        return {"loss": (x - 1500) ** 2}

    executor.options(chunksize=700).sweep(square, x=range(3000)).result()
    executor.options(chunksize="auto").sweep(square, x=range(1400, 1700)).result()
    with Web(spool) as web:
        cut = web.ask("/jobs/1/runs?sort=loss").text
        assert cells(cut, "x")[:3] == ["1500", "1499", "1501"] and "only the first 2,000 runs" in cut
        assert cells(web.ask("/jobs/1/runs?sort=x:desc&row=1900").text, "x") == list(map(str, range(99, -1, -1)))
        whole = web.ask("/jobs/2/runs?sort=x:desc").text
        assert cells(whole, "x")[0] == "1699" and "of 300" in whole and "only the first" not in whole


def test_table_of_a_live_sweep_follows_its_tasks(spool, gate):
    spool.submit("--param", "x=1,2,3", "--", "sh", "-c", f"{gate.wait}; printf '\\033[1m%s\\033[0m' {{x}}0")
    with Web(spool) as web:
        until(lambda: cells(web.ask("/jobs/1/runs").text, "state") == ["running", "running", "queued"])
        gate.open()
        until(lambda: cells(web.ask("/jobs/1/runs").text, "state") == ["completed"] * 3)
        assert cells(web.ask("/jobs/1/runs").text, "result") == ["10", "20", "30"]
