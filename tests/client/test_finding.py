"""Finding jobs from Python, reading their logs, and showing them in a notebook."""

import os
import pickle
import signal
import threading
from datetime import date, timedelta

import pytest

from harness import until
from spooler import SpoolError, Sweep


def test_jobs_takes_the_selectors_also_while_the_daemon_is_down(spool, executor):
    executor.options(name="lr-a").submit(abs, -1).result()
    executor.options(name="lr-b", command="false").submit().exception()
    executor.options(name="grid").sweep(lambda x: x, x=[1]).result()

    def ids(**where):
        return [job.id for job in executor.jobs(**where)]

    for _ in ("up", "down"):
        assert ids() == ids(since=timedelta(hours=1), until=date.today(), mine=True) == [1, 2, 3]
        assert (ids(name="lr-*"), ids(state="failed"), ids(state=["failed", "completed"])) == ([1, 2], [2], [1, 2, 3])
        assert ids(until="2d") == ids(user="nobody") == []
        assert executor.jobs()[0].result() == 1 and isinstance(executor.jobs()[2], Sweep)
        spool.end()
    assert type(pickle.loads(pickle.dumps(executor.jobs()))) is list
    with pytest.raises(SpoolError, match=r'^state cannot be "faild"; did you mean failed'):
        executor.jobs(state="faild")


def test_logs_gives_either_stream_its_end_and_earlier_attempts(spool, executor, gate):
    job = executor.options(command='seq 2; printf "out$SPOOL_ATTEMPT"; echo err >&2').submit()
    job.result()
    spool.ctl("retry", job.id)
    spool.when(job.id, attempt=2, state="completed")
    assert (job.logs(), job.logs("stderr")) == ("1\n2\nout2\nerr\n", "err\n")
    assert job.logs("stdout", tail=2, attempt=1) == "2\nout1"
    with pytest.raises(SpoolError, match="has no attempt 3"):
        job.logs(attempt=3)
    sweep = executor.options(array="0-2", command=f"echo t{{task}}; {gate.wait}").submit()
    until(lambda: sweep.logs() == "==> 2.0 <==\nt0\n==> 2.1 <==\nt1\n")
    assert executor.options(command="true").submit().logs() == ""


def test_a_notebook_gets_escaped_tables_without_waiting_for_jobs(spool, executor, gate):
    def run(text, wait):
        return {"<i>": wait() if text == "waits" else text}

    sweep = executor.options(name="<script>").sweep(run, text=["<b>&", "waits"], wait=gate.function)
    sweep.tasks[0].result()
    shown = until(lambda: "<th>&lt;i&gt;</th>" in (html := sweep._repr_html_()) and html)
    assert shown.count("<td>&lt;b&gt;&amp;</td>") == 2 and "<td>waits</td>" in shown
    for each in (sweep, sweep.tasks, sweep.tasks[0], executor.jobs(), executor.jobs()[:1]):
        assert "<td>&lt;script&gt;</td>" in each._repr_html_() and "<script>" not in each._repr_html_()
    daemon = spool.pid()
    os.kill(daemon, signal.SIGSTOP)
    try:
        assert "cannot be shown at once" in sweep._repr_html_()
    finally:
        os.kill(daemon, signal.SIGCONT)
    until(lambda: all(thread.name != "spooler-notebook" for thread in threading.enumerate()))
