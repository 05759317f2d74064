"""``spooler.current``: in real jobs, in real processes, and in this one, dressed as a job."""

import csv
import errno
import logging
import math
import os
import pickle
import re
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import REPOSITORY, python_or_skip, text_of, write
from spooler import current
from spooler.executor.injob import metrics, metrics_table
from spooler.executor.injob.csv_cells import cell

PRELUDE = "import multiprocessing, os, resource, signal, sys, threading, time\nfrom spooler import current\n"
TERM = "os.kill(os.getpid(), signal.SIGTERM)"
SNIPPET = re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/guides/current.md").read_text(), re.DOTALL)[1]


class Tensor:
    def __init__(self, *values):
        self.values = values

    def item(self):
        (value,) = self.values
        return value

    __index__ = item


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("SPOOL_JOB_DIR", str(tmp_path))
    monkeypatch.setenv("SPOOL_ATTEMPT", "1")
    monkeypatch.delenv("SPOOL_CALL", raising=False)
    return tmp_path


@pytest.fixture
def run(tmp_path):
    """Runs a script in a process of its own, outside a job unless the test has asked for one."""

    def run(source, code=0, python=sys.executable, prelude=PRELUDE):
        script = write(tmp_path / "script.py", prelude + textwrap.dedent(source))
        env = os.environ | {"PYTHONPATH": str(REPOSITORY)}
        if env.get("SPOOL_JOB_DIR") != str(tmp_path):
            env.pop("SPOOL_JOB_DIR", None)
        done = subprocess.run([python, script], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=40)
        assert (done.returncode, done.stderr) == (code, "")
        return done.stdout.split()

    return run


@pytest.fixture
def loggers():
    root = logging.getLogger()
    level, handlers = root.level, root.handlers[:]
    yield
    root.setLevel(level)
    root.handlers[:] = handlers


def rows(folder):
    return (folder / "metrics.csv").read_text().splitlines()


def saved(folder):
    return sorted(set(os.listdir(folder / "checkpoints")) - {".lock"})


def messages(path):
    return re.sub(r"(?m)^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z ", "", text_of(path)).splitlines()


def test_run_that_times_out_resumes_from_its_checkpoint(idle):
    spool = idle.configure(top="retry_backoff = 0").start()
    source = """
        log = current.logger()
        start = current.load_checkpoint() or 0
        log.warning("from %d", start)
        for step in range(start, 6):
            attempt = int(os.environ["SPOOL_ATTEMPT"])
            current.log_metrics(step=step, attempt=attempt)
            while (attempt, step) == (1, 3) and not current.stopping:
                time.sleep(0.01)
            if current.stopping:
                current.save_checkpoint(step - 1)
                sys.exit(1)
    """
    status = spool.run("train.py", "#SPOOL --time 2s --retries 1\n" + PRELUDE + textwrap.dedent(source))
    folder = spool.folder(status)
    assert (status["state"], status["attempt"]) == ("completed", 2)
    assert rows(folder) == ["step,attempt", "0,1", "1,1", "2,2", "3,2", "4,2", "5,2"]
    assert rows(folder / "attempts/1") == ["step,attempt", "0,1", "1,1", "2,1", "3,1"]
    assert messages(folder / "err.log") == ["WARNING from 0", "WARNING from 2"]


def test_kill_in_mid_save_costs_no_checkpoint_and_its_draft_is_removed(idle):
    spool = idle.configure(top="retry_backoff = 0").start()
    source = """
        class Stalls:
            def __reduce__(self):
                print(os.getpid())
                signal.pause()

        if current.load_checkpoint() is None:
            current.save_checkpoint("whole", step=1)
            current.save_checkpoint([bytes(1 << 20), Stalls()], step=1)
        print(current.load_checkpoint(), len(list(current.dir.glob("checkpoints/.*.new"))))
        current.save_checkpoint("next", step=2)
    """
    name = spool.drop("train.py", "#SPOOL --retries 1\n" + PRELUDE + textwrap.dedent(source))
    os.kill(*spool.pids(name), signal.SIGKILL)
    status = spool.final(name)
    assert spool.stdout(status) == "whole 1\n"
    assert saved(spool.folder(status)) == ["000001-step-1.pkl", "000002-step-2.pkl"]


def test_function_can_checkpoint_what_its_script_defined_and_dies_of_term(spool):
    def train():
        class Model:
            weight = 3

        current.save_checkpoint(Model())
        print(current.load_checkpoint().weight)
        os.kill(os.getpid(), signal.SIGTERM)

    status = spool.call(train)
    assert (spool.stdout(status), status["signal"]) == ("3\n", signal.SIGTERM)


def test_manuals_script_runs_as_a_job_under_python_3_9(spool):
    options = f"#SPOOL --python {python_or_skip(9)} --env PYTHONPATH={REPOSITORY}\n"
    status = spool.run("train.py", options + SNIPPET + "import sys; print(sys.version_info[1])")
    assert (status["state"], spool.stdout(status)) == ("completed", "9\n")
    assert [step for step, _ in metrics.read(spool.folder(status) / "metrics.csv")["loss"]] == list(range(100))


def test_import_changes_nothing_and_needs_only_the_executor(run, tmp_path):
    source = """
        import signal, sys
        from spooler import current
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        assert not {"cloudpickle", "logging", "spooler.model"} & set(sys.modules)
        print(*dir(current))
    """
    assert run(source, prelude="") == ["dir", "load_checkpoint", "log_metrics", "logger", "save_checkpoint", "stopping"]
    assert os.listdir(tmp_path) == ["script.py"]


def test_outside_a_job_the_folder_stays_where_it_was_first_used(run, tmp_path):
    run(SNIPPET + "os.mkdir('other'); os.chdir('other'); log.info('moved')")
    assert messages(tmp_path / "spool-local/all.log") == ["INFO    starting at step 0", "INFO    moved"]
    assert run("print(current.load_checkpoint()['step'])") == ["100"]


def test_each_call_of_a_chunk_has_its_own_files(job, monkeypatch):
    assert current.dir == job
    log = current.logger("chunk")
    for call in "01":
        monkeypatch.setenv("SPOOL_CALL", call)
        assert (current.dir, current.load_checkpoint()) == (job / "calls" / call, None)
        current.save_checkpoint(call)
        current.log_metrics(call=call)
        log.info(call)
        assert rows(current.dir) == ["step,call", f"0,{call}"]
        assert messages(current.dir / "all.log") == [f"INFO    {call}"]


def test_latest_is_the_last_saved_and_three_are_kept(job):
    for value, step in enumerate((40, 30, 20, Tensor(10), 20)):
        current.save_checkpoint(value, step)
    assert [current.load_checkpoint(step) for step in (None, 10, 20, Tensor(30))] == [4, 3, 4, 1]
    with pytest.raises(FileNotFoundError, match="no checkpoint of step 40; steps kept: 10, 20, 30;"):
        current.load_checkpoint(40)
    for value in "abcd":
        path = current.save_checkpoint(value)
    assert (len(saved(job)), pickle.loads(path.read_bytes())) == (3, "d")


def test_step_0_is_a_step_like_any_other(job):
    with pytest.raises(FileNotFoundError, match="steps kept: none"):
        current.load_checkpoint(0)
    current.save_checkpoint("zero", 0)
    current.save_checkpoint("last")
    assert current.load_checkpoint(0) == "zero"
    with pytest.raises(TypeError, match=r"step = 0\.5 is not an integer"):
        current.save_checkpoint("half", 0.5)


def test_unpicklable_object_costs_no_checkpoint(job):
    current.save_checkpoint([bytes(1 << 17), lambda: 7], 1)
    with pytest.raises(pickle.PicklingError, match=r"cannot be pickled: TypeError: .*lock"):
        current.save_checkpoint(threading.Lock(), 1)
    assert (current.load_checkpoint()[1](), len(saved(job))) == (7, 1)


def test_without_cloudpickle_the_error_asks_for_it(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    current.save_checkpoint("plain")
    with pytest.raises(pickle.PicklingError, match="install cloudpickle"):
        current.save_checkpoint(lambda: 7)


def test_full_disk_costs_no_checkpoint(job, small_disk, monkeypatch):
    monkeypatch.setenv("SPOOL_JOB_DIR", str(small_disk))
    current.save_checkpoint("small", 1)
    with pytest.raises(OSError) as raised:
        current.save_checkpoint(bytes(9 << 20), 1)
    assert (raised.value.errno, current.load_checkpoint(), len(saved(small_disk))) == (errno.ENOSPC, "small", 1)


def test_write_that_fails_half_way_costs_no_checkpoint_and_no_metric(job, run):
    source = """
        current.save_checkpoint("small")
        current.log_metrics(step=0, a=1, b=None)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        for call in (lambda: current.save_checkpoint("x" * 200), lambda: current.log_metrics(step=0, b="x" * 200)):
            try:
                call()
            except OSError:
                print("raised")
    """
    assert run(source) == ["raised"] * 2
    assert (current.load_checkpoint(), len(saved(job)), rows(job)) == ("small", 1, ["step,a,b", "0,1,"])


def test_threads_save_and_load_at_once(job):
    def work(step):
        current.save_checkpoint([step] * 1000, step % 5)
        return len(set(current.load_checkpoint()))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(40))) == {1}
    assert saved(job)[-1].startswith("000040")
    assert len(saved(job)) == 3


def test_signal_handler_may_save_during_a_save(run):
    source = f"""
        class Interrupted:
            def __reduce__(self):
                {TERM}
                return str, ("outer",)

        signal.signal(signal.SIGTERM, lambda *_: current.save_checkpoint("inner", 1))
        current.save_checkpoint(Interrupted(), 2)
        print(current.load_checkpoint(1), current.load_checkpoint(2))
    """
    assert run(source) == ["inner", "outer"]


def test_code_that_never_mentions_stopping_dies_of_term(run):
    run(f"current.load_checkpoint(); current.save_checkpoint(1); current.log_metrics(a=1); {TERM}", -signal.SIGTERM)


@pytest.mark.parametrize("first", ["assert current.stopping is False", "(lambda: current.load_checkpoint())()"])
def test_term_is_caught_from_the_first_reading_or_load(run, first):
    assert run(f"{first}; {TERM}; print(current.stopping is True)") == ["True"]


@pytest.mark.parametrize("minor", [9, 11, 13])
@pytest.mark.parametrize("names", ["stopping", "*"])
def test_imported_stopping_is_not_frozen(run, names, minor):
    source = f"from spooler.current import {names}\nprint(bool(stopping)); {TERM}; print(bool(stopping))"
    assert run(source, python=python_or_skip(minor)) == ["False", "True"]


def test_handlers_installed_before_and_after_are_each_called_once(run):
    source = f"""
        signal.signal(signal.SIGTERM, lambda *_: print("before"))
        current.stopping
        ours = signal.signal(signal.SIGTERM, lambda *args: print("after") or ours(*args))
        current.stopping
        {TERM}
        print(current.stopping)
    """
    assert run(source) == ["after", "before", "True"]


def test_any_thread_may_read_stopping(run):
    source = f"""
        def read():
            thread = threading.Thread(target=lambda: print(current.stopping))
            thread.start()
            thread.join()

        read(); current.stopping; {TERM}; read()
    """
    assert run(source) == ["False", "True"]


def test_forked_child_dies_of_term_until_it_reads_stopping(run):
    source = f"""
        current.stopping
        for _ in range(30):
            if not (pid := os.fork()):
                time.sleep(30)
                os._exit(0)
            os.kill(pid, signal.SIGTERM)
            assert os.waitpid(pid, 0)[1] == signal.SIGTERM
        if not os.fork():
            current.stopping; {TERM}; os._exit(7 * current.stopping)
        print(os.WEXITSTATUS(os.wait()[1]), current.stopping)
        {TERM}; print(current.stopping)
    """
    assert run(source) == ["7", "False", "True"]


def test_columns_come_in_order_and_a_repeated_step_merges(job):
    current.log_metrics(loss=Tensor(0.123456))
    current.log_metrics(step=0, loss=1, **{"val/loss": math.nan})
    current.log_metrics(step=Tensor(7), loss=0.123456, note='a, "b"')
    current.log_metrics(step=7, loss=2, note=None)
    current.log_metrics(loss=-math.inf, **{"=a,b": None})
    assert rows(job) == ['step,loss,val/loss,note,"\'=a,b"', "0,1,nan,,", '7,2,,"a, ""b""",', "8,-inf,,,"]


def test_ordinary_call_neither_reads_nor_replaces_the_whole_file(job, monkeypatch):
    current.log_metrics(a=1, b=1)
    monkeypatch.delattr(metrics_table, "rows")
    monkeypatch.delattr(metrics_table, "rewrite")
    current.log_metrics(a="x" * 200_000)
    current.log_metrics(step=1, b=2)
    current.log_metrics(b=3)
    assert rows(job)[2:] == [f"1,{'x' * 200_000},2", "2,,3"]
    assert metrics.read(job / "metrics.csv")["b"][-1] == (2, 3)


def test_retry_cuts_each_column_once_from_where_it_first_logs_it(job, monkeypatch):
    for step in range(4):
        current.log_metrics(step=step, loss=1, val=1 if step % 2 else None)
    before = rows(job)
    monkeypatch.setenv("SPOOL_ATTEMPT", "2")
    current.log_metrics(step=2, loss=2)
    assert rows(job) == ["step,loss,val", "0,1,", "1,1,1", "3,,1", "2,2,"]
    current.log_metrics(step=3, loss=2)
    current.log_metrics(step=3, val=2)
    current.log_metrics(step=0, loss=3)
    assert rows(job) == ["step,loss,val", "0,1,", "1,1,1", "2,2,", "3,2,2", "0,3,"]
    assert rows(job / "attempts/1") == before


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_outside_a_job_a_run_with_its_workers_is_one_attempt(run, tmp_path, method):
    source = f"""
        def work(worker):
            for step in reversed(range(worker, 200, 2)):
                current.log_metrics(step=step, loss=step)

        if __name__ == "__main__":
            workers = [multiprocessing.get_context("{method}").Process(target=work, args=[n]) for n in (0, 1)]
            [worker.start() for worker in workers], [worker.join() for worker in workers]
    """
    run(source)
    local = tmp_path / "spool-local"
    assert sorted(metrics.read(local / "metrics.csv")["loss"]) == [(step, step) for step in range(200)]
    run("current.log_metrics(step=0, loss=9)")
    assert (rows(local), len(rows(local / "attempts/1"))) == (["step,loss", "0,9"], 201)


def test_torn_line_is_dropped(job):
    current.log_metrics(loss=1)
    with open(job / "metrics.csv", "a") as file:
        file.write("1,0.12345")
    assert metrics.read(job / "metrics.csv") == {"loss": [(0, 1)]}
    current.log_metrics(loss=2)
    assert rows(job) == ["step,loss", "0,1", "1,2"]


def test_removed_file_is_begun_again(job):
    current.log_metrics(loss=1)
    (job / "metrics.csv").unlink()
    current.log_metrics(loss=2)
    assert rows(job) == ["step,loss", "0,2"]


def test_array_and_foreign_file_are_refused_by_name(job):
    with pytest.raises(ValueError, match="'loss' is not one number"):
        current.log_metrics(loss=Tensor(1, 2))
    write(job / "metrics.csv", "epoch,loss\n1,2\n")
    with pytest.raises(ValueError, match="first column is not step"):
        current.log_metrics(loss=1)
    assert rows(job) == ["epoch,loss", "1,2"]


def test_text_stays_text():
    assert [cell(text) for text in ("=1+1", " @a", "-1+1", "+a")] == ["'=1+1", "' @a", "'-1+1", "'+a"]
    assert [cell(value) for value in ("-0.5", "-1e-3", -math.inf, None)] == ["-0.5", "-1e-3", "-inf", ""]
    assert cell("\t=a\r\n1,\x1b[0m\udc80é") == r"\t=a\r\n1,\x1b[0m\udc80é"


@given(st.lists(st.text(st.sampled_from("a,\"' \n\r=\ufeff")), min_size=1))
def test_any_text_is_one_cell_of_one_row(tmp_path_factory, texts):
    path, row = (
        tmp_path_factory.getbasetemp() / "table.csv",
        ["0", *(metrics_table.quoted(cell(text)) for text in texts)],
    )
    metrics_table.end_with(write(path, "step\n"), 5, row)
    assert metrics_table.ends(path).last == row
    assert list(csv.reader(path.read_text().splitlines()))[1:] == [["0", *map(cell, texts)]]


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("", {}),
        ("\ufeffa, step, note\r\n1.5, 2, x\r\n\r\n3\r\n4,x\r\n5,6,,7", {"a": [(2, 1.5), (6, 5)]}),
        ("'=a,\x1b\n1,\n,inf\n", {"=a": [(0, 1)], r"\x1b": [(1, math.inf)]}),
    ],
)
def test_file_made_by_hand_is_read(tmp_path, content, columns):
    assert metrics.read(write(tmp_path / "metrics.csv", content)) == columns


def test_no_line_is_logged_twice_and_warnings_go_to_both_files(job, loggers):
    logging.getLogger("apart").propagate = False
    for name in ("nested.inner", "nested.inner", "nested", None, "apart"):
        assert current.logger(name) is logging.getLogger(name)
    logging.getLogger("nested.inner").debug("hidden")
    logging.getLogger("nested.inner").info("inner")
    logging.getLogger("other").info("other")
    logging.getLogger("apart").error("apart")
    assert messages(job / "all.log") == ["INFO    inner", "INFO    other", "ERROR   apart"]
    assert messages(job / "err.log") == ["ERROR   apart"]


def test_level_that_was_chosen_stays(job):
    logging.getLogger("loud").setLevel(logging.DEBUG)
    logging.getLogger("quiet").setLevel(logging.WARNING)
    current.logger("loud.child").debug("shown")
    current.logger("quiet").info("hidden")
    assert messages(job / "all.log") == ["DEBUG   shown"]


def test_message_cannot_forge_a_line_or_carry_escape_codes(job):
    current.logger("forger").error("a\n2026-12-25T10:00:00.123Z INFO    b\r\x1b[2J", exc_info=ValueError("c\nd"))
    forged = r"    2026-12-25T10:00:00.123Z INFO    b\r\x1b[2J"
    assert messages(job / "err.log") == ["ERROR   a", forged, "    ValueError: c", "    d"]
