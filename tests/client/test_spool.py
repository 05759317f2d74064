import asyncio
import copy
import os
import pickle
import pickletools
import signal
import sys
import threading
import time
import types
from concurrent import futures
from unittest.mock import ANY

import cloudpickle
import numpy
import pytest

import spooler
from harness import until
from spooler.client.drops.function import Call, drop_call
from spooler.daemon.inbox.completeness import check_drop
from spooler.model.options import Options
from spooler.model.states import ReasonCode


def test_futures_work_with_wait_as_completed_callbacks_and_asyncio(executor, gate):
    slow, quick, broken = executor.submit(gate.function, 1), executor.submit(pow, 2, exp=3), executor.submit(int, "x")
    called = []
    slow.add_done_callback(lambda job: called.append((job.result(), executor.submit(abs, -5).result())))
    assert broken in futures.wait([slow, broken], return_when=futures.FIRST_EXCEPTION).done
    assert next(futures.as_completed([slow, quick])).result() == 8
    with pytest.raises(TimeoutError, match="job 1 is still"):
        slow.result(0)
    until(slow.running)
    gate.open()
    assert until(lambda: called) == [(1, 5)]

    async def main():
        return await asyncio.get_running_loop().run_in_executor(executor, divmod, 7, 2)

    assert asyncio.run(main()) == (3, 1)
    assert (quick._get_snapshot(), type(broken._get_snapshot()[3])) == ((True, False, 8, None), ValueError)


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps])
def test_jobs_sweeps_and_tasks_pickle_as_a_call_that_the_first_release_has(executor, dumps):
    sweep = executor.sweep(pow, 2, exp=[3])
    for job in (executor.submit(abs, -1), sweep, sweep.tasks[0]):
        named = [argument for code, argument, _ in pickletools.genops(dumps(job, 2)) if code.name == "GLOBAL"]
        assert named == ["spooler.client.spool reattach"]
        for twin in (pickle.loads(dumps(job)), copy.deepcopy(job)):
            assert (type(twin), twin.id, twin.result()) == (type(job), job.id, job.result())


def test_cancel_takes_only_a_waiting_job_and_kill_a_running_one(executor, gate):
    running, waiting = (executor.options(cpus=2).submit(gate.function) for _ in range(2))
    until(running.running)
    assert (running.cancel(), waiting.cancel(), waiting.status()["state"]) == (False, True, "cancelled")
    running.kill()
    assert not futures.wait([running, waiting]).not_done
    with pytest.raises(futures.CancelledError):
        running.result()
    assert running.cancelled()


def test_shutdown_covers_what_options_made_but_not_the_other_way(executor, gate):
    with executor.options(name="inner") as inner:
        done = inner.submit(abs, -1)
    assert done.done()
    wide = executor.options(cpus=2)
    running, waiting = wide.submit(gate.function, 1), wide.submit(abs, 1)
    until(running.running)
    executor.shutdown(wait=False, cancel_futures=True)
    assert waiting.cancelled()
    with pytest.raises(RuntimeError, match="after shutdown"):
        wide.submit(abs, 1)
    gate.open()
    executor.shutdown()
    assert running.result(0) == 1


def test_max_workers_holds_across_jobs_and_tasks_but_not_for_others(spool, executor, gate):
    narrow = spooler.Spool(spool.root, max_workers=1, snapshot=False)
    first, sweep = narrow.submit(gate.function), narrow.options(name="more").sweep(gate.function, value=[1, 2])
    assert executor.submit(abs, -1).result() == 1
    assert (first.status()["state"], sweep.status()["reason_code"]) == ("running", "at_once")


def test_pool_is_named_in_the_status(spool):
    job = spooler.Spool(spool.root, max_workers=3, snapshot=False).submit(abs, 1)
    job.result()
    assert job.status()["pool"] == spool.on_disk(job.status())["pool"] == {"name": ANY, "at_once": 3}


def test_futures_ride_out_a_restart_and_results_need_no_daemon(spool, executor, gate):
    job, values = executor.options(name="long").submit(gate.function, 1), executor.map(gate.function, "abc")
    until(job.running)
    spool.crash()
    gate.open()
    spool.start()
    assert (job.result(), list(values)) == (1, list("abc"))
    spool.end()
    code = (
        "import spooler; s = spooler.Spool(); print(s.job('long').result(), s.job(2).result()[2], s.job('2.1').inputs)"
    )
    assert spool.python("-c", code).stdout == "1 ({'value': 'c'}, 'c') {'value': 'b'}\n"


def test_jobs_submitted_while_the_daemon_cannot_start_run_once_it_does(idle, monkeypatch):
    monkeypatch.setenv("SPOOL_JOB_DIR", "/a/job/starts/no/daemon")
    executor = spooler.Spool(idle.root, snapshot=False)
    first = executor.submit(abs, -2)
    second = executor.submit(pow, first, 3)
    assert first.id.startswith("ticket-")
    idle.start()
    assert (second.result(), first.id) == (8, 1)


def test_exception_has_its_own_type_and_the_remote_traceback(executor):
    class Odd(Exception):
        def __init__(self, one, two):
            super().__init__(f"{one} and {two}")

    def deep_inside():
        raise Odd(1, 2)

    with pytest.raises(Odd, match="1 and 2") as raised:
        executor.submit(deep_inside).result()
    assert f'File "{__file__}"' in str(raised.value.__cause__)
    assert "in deep_inside\n    raise Odd(1, 2)" in str(raised.value.__cause__)
    assert isinstance(executor.submit(ValueError, "returned").result(), ValueError)


def test_memory_time_loss_and_crash_raise_errors_of_their_own_with_stderr(executor):
    def fail(how):
        print("last words", file=sys.stderr)
        kept = b"x" * (300 << 20) if how == "mem" else None
        if how == "lost":
            os.kill(os.getppid(), signal.SIGKILL)
        if how in ("lost", "crash"):
            os._exit(9)
        time.sleep(60)
        return kept

    jobs = {
        spooler.JobOutOfMemory: executor.options(mem="50M").submit(fail, "mem"),
        spooler.JobTimeout: executor.options(time="1s").submit(fail, "time"),
        spooler.JobLost: executor.submit(fail, "lost"),
        spooler.JobFailed: executor.submit(fail, "crash"),
    }
    for kind, job in jobs.items():
        error = pickle.loads(pickle.dumps(job.exception()))
        assert (type(error), error.stderr, error.status["id"]) == (kind, "last words", job.id)
        assert str(error).endswith("last words")


def test_job_as_an_argument_is_a_dependency_and_arrives_as_its_result(executor, gate):
    held, grid = executor.submit(gate.function, 2), executor.options(chunksize=2).sweep(dict, x=[1, 2, 3])
    command = executor.options(command=["echo", "hi"]).submit()
    job = executor.submit(lambda *args, **kwargs: (args, kwargs), [held], grid.tasks[1], grid, said=command)
    assert job.status()["after"] == [held.id, f"{grid.id}.1", grid.id, command.id]
    each = executor.sweep(lambda x: x + 1, x=[held, 5])
    gate.open()
    assert job.result() == (([2], [{"x": 3}], [({"x": x}, {"x": x}) for x in (1, 2, 3)]), {"said": "hi\n"})
    assert each.result() == [({"x": f"job {held.id}"}, 3), ({"x": 5}, 6)]
    with pytest.raises(futures.CancelledError, match="which had to complete first, failed"):
        executor.submit(abs, executor.submit(int, "x")).result()


def test_result_is_of_its_own_run_though_the_job_was_retried_since(spool, executor):
    job = executor.submit(os.getenv, "SPOOL_ATTEMPT")
    futures.wait([job])
    spool.ctl("retry", job.id)
    assert (executor.job(job.id).result(), job.result()) == ("2", "1")


def test_job_can_be_handed_the_spool_and_return_a_job(executor):
    assert executor.submit(lambda spool: spool.submit(abs, -3), executor).result().result() == 3


def test_mistakes_raise_at_once_and_leave_nothing_in_the_inbox(spool, executor):
    for kind, message, mistake in (
        (pickle.PicklingError, "an argument cannot be pickled", lambda: executor.submit(id, threading.Lock())),
        (spooler.SpoolError, "did you mean cpus", lambda: executor.options(cpu=2)),
        (spooler.SpoolError, "rejected: asks for 99 CPUs", lambda: executor.options(cpus=99).submit(id, 1)),
        (spooler.SpoolError, "no job is named", lambda: executor.job("nothing")),
        (spooler.SpoolError, "larger than 8M", lambda: executor.options(env={"A": "a" * 9_000_000}).submit(id, 1)),
        (spooler.SpoolError, "larger than 4M", lambda: executor.job("a" * 5_000_000)),
        (TypeError, "must be a function", lambda: executor.submit(fn=id)),
        (TypeError, "unexpected keyword", lambda: executor.sweep(lambda x: x, x=[1], chunksize=5)),
        (ValueError, "x has no values", lambda: executor.sweep(dict, x=[])),
    ):
        with pytest.raises(kind, match=message):
            mistake()
    assert [path.name for path in spool.inbox.iterdir() if path.name != ".store"] == []


def test_sweep_pairs_results_with_inputs_and_one_crash_spares_the_rest(executor):
    def run(base, a, b, text):
        return os._exit(1) if (a, b) == (1, 1) else (base + a * b, text)

    sweep = executor.sweep(run, 100, a=[1, 2], b=iter(range(2)), text="same")
    with pytest.raises(spooler.JobFailed, match=r"job 1\.1 "):
        sweep.result()
    pairs = sweep.result(return_exceptions=True)
    assert [inputs for inputs, _ in pairs] == [{"a": a, "b": b} for a in (1, 2) for b in (0, 1)]
    assert (pairs[3][1], type(pairs[1][1])) == ((102, "same"), spooler.JobFailed)
    assert [task.inputs for task in futures.as_completed(sweep.tasks) if task.exception()] == [{"a": 1, "b": 1}]


def test_chunk_shares_a_process_but_not_a_folder_or_a_failure(executor):
    def call(x, y):
        return threading.Lock() if x == 7 else (y // (x - 5), os.getpid(), spooler.current.dir.name)

    values = executor.map(call, range(9), iter(lambda: 60, None), chunksize=3)
    first = [next(values) for _ in range(5)]
    assert [(value, folder) for value, _, folder in first] == [(60 // (x - 5), str(x)) for x in range(5)]
    assert len({pid for _, pid, _ in first}) == 2
    with pytest.raises(ZeroDivisionError):
        next(values)
    kinds = [type(value) for _, value in executor.job("call").result(return_exceptions=True)]
    assert kinds == [*[tuple] * 5, ZeroDivisionError, tuple, pickle.PicklingError, tuple]
    assert list(executor.map(abs, range(0, -2500, -1), chunksize=700)) == list(range(2500))
    assert list(executor.map(abs, [])) == []


def test_calls_of_a_chunk_do_not_change_each_others_inputs_or_results(executor):
    def call(plain, shared, n):
        shared.n = n
        return plain["options"].pop("key"), shared

    sweep = executor.options(chunksize=3).sweep(call, {"options": {"key": 1}}, types.SimpleNamespace(), n=range(3))
    assert [(key, shared.n) for _, (key, shared) in sweep.result()] == [(1, 0), (1, 1), (1, 2)]


def test_chunk_begins_no_call_once_it_is_stopping(executor):
    def call(n):
        if not spooler.current.stopping and n == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return n

    pairs = executor.options(chunksize=3).sweep(call, n=range(3)).result(return_exceptions=True)
    assert [value if type(value) is int else type(value) for _, value in pairs] == [0, 1, InterruptedError]


def test_shutdown_cancels_a_sweeps_waiting_tasks_which_cancel_does_not(executor, gate):
    sweep = executor.options(array="%1").sweep(gate.function, value=range(3))
    until(sweep.running)
    first, *waiting = sweep.tasks
    assert not sweep.cancel()
    executor.shutdown(wait=False, cancel_futures=True)
    assert all(task.cancelled() for task in futures.wait(waiting).done)
    gate.open()
    assert first.result() == 0


def test_burst_of_submits_keeps_its_order_and_each_job_has_an_id_when_asked(spool, executor):
    spool.ask("pause", reason="")
    jobs = [executor.options(name=f"n{number % 2}").submit(abs, -number) for number in range(90)]
    assert executor.job("n1").id == 90
    assert [job.id for job in jobs] == list(range(1, 91))
    assert all(job.cancel() for job in jobs[2:])
    spool.ask("resume")
    assert [job.result() for job in jobs[:2]] == [0, 1]


def test_job_whose_acceptance_was_deferred_shows_the_daemons_own_status(spool, executor):
    spool.ask("pause", reason="")
    jobs = (executor.submit(abs, -1) for _ in range(200))
    deferred = next(job for job in jobs if job._must_ask_for_id)
    status = deferred.status()
    assert (status["id"], status["state"]) == (deferred.id, "queued")
    assert status["reason_code"] in list(ReasonCode)
    executor.shutdown(cancel_futures=True)


def test_refusal_in_a_burst_reaches_the_submitter(idle):
    idle.configure(rest="[users]\nsubmits_per_hour = 20").start().ask("pause", reason="")
    executor, jobs = spooler.Spool(idle.root, snapshot=False), []
    with pytest.raises(spooler.SpoolError, match="may submit 20 jobs an hour"):
        while len(jobs) < 65:
            jobs.append(executor.submit(abs, 1))
    assert [job.status()["state"] for job in jobs[:20]] == ["queued"] * 20
    assert all("may submit 20 jobs" in str(job.exception()) for job in jobs[20:])


def test_folder_keeps_no_secret_and_its_copy_runs_again(spool, executor, monkeypatch):
    monkeypatch.setenv("INHERITED", "hidden-1")
    job = executor.options(env={"GIVEN": "hidden-2"}).submit(lambda: {"INHERITED", "GIVEN"} <= os.environ.keys())
    assert job.result()
    files = {path.name: path.read_bytes() for path in job.dir.iterdir()}
    assert not [name for name, data in files.items() if b"hidden-" in data]
    assert spool.result(spool.run("again", files)) is False


def test_callback_can_submit_a_burst_and_look_at_each_job(executor, gate):
    first, folders = executor.submit(gate.function), []
    first.add_done_callback(lambda _: folders.extend(executor.submit(abs, n).dir.name for n in range(20)))
    gate.open()
    until(lambda: len(folders) == 20)
    assert folders[-1] == "abs@21"


def test_edited_submission_does_not_reach_the_next_job(executor):
    first = executor.submit(os.umask, 0)
    assert first.result() == 0o22
    (path := first.dir / ".submission.json").chmod(0o644)
    path.write_text(path.read_text().replace('"umask": 18', '"umask": 10'))
    assert executor.submit(os.umask, 0).result() == 0o22


def test_drops_left_while_the_daemon_was_down_do_not_unsettle_each_other(idle):
    tickets = [drop_call(idle.layout, Options(), Call(abs, [n], {}), None, None) for n in range(2)]

    def signature():
        return check_drop(
            idle.inbox / tickets[1], os.getuid(), renamed_in=False, settled=None, small_only=False
        ).contents.signature

    before, shared = signature(), idle.inbox / tickets[1] / ".spool-environment"
    changed = shared.stat().st_ctime_ns
    until(lambda: shared.chmod(0o400) or shared.stat().st_ctime_ns != changed)
    (idle.inbox / tickets[0] / shared.name).unlink()
    assert signature() == before


def test_sweep_over_what_looks_like_labels_is_kept_and_warned_of(executor, recwarn):
    def size(C, X, y):
        return numpy.size(y)

    X, y = numpy.zeros((3, 5)), numpy.array([0, 1, 1])
    for labels in (y, list(y)):
        with pytest.warns(UserWarning, match=r"each of the 3 values of y, and X has as many; write y=\[y\]") as caught:
            sweep = executor.sweep(size, C=[0.1], X=X, y=labels)
        assert (caught[0].filename, [value for _, value in sweep.result()]) == (__file__, [1, 1, 1])
    assert [value for _, value in executor.sweep(size, C=[0.1], X=X, y=[y]).result()] == [3]
    assert len(executor.sweep(size, C=numpy.array([0.1, 1]), X=X, y=iter(y)).result()) == 6
    assert len(executor.sweep(size, C=[1, 2], X=[1, 2], y=0).result()) == 4
    assert not recwarn.list


@pytest.mark.parametrize("address", ["ssh://lab/spool", "tcp://127.0.0.1:8786", "ann@lab:spool", "lab:/var/spool"])
def test_address_is_refused_and_not_taken_for_a_folder(idle, address, monkeypatch):
    monkeypatch.chdir(idle.home)
    with pytest.raises(spooler.SpoolError, match="a spool is a folder on this machine"):
        spooler.Spool(address)
    assert "looks like an address" in idle.ctl("--spool", address, "submit", "true", code=1, cwd=idle.home).stderr
    assert not list(idle.home.iterdir())


def test_command_gets_the_warnings_of_spoolctl_submit_once(executor, spool, caplog):
    executor.options(command=["true"]).submit().result()
    for _ in range(2):
        assert executor.options(command=["no-such-program"]).submit().exception()
    assert caplog.messages == ["the job will fail: no-such-program is not on the job's PATH"]
    assert caplog.messages[0] in spool.ctl("submit", "--", "no-such-program").stderr
