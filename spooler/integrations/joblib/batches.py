"""Takes the batches of one call of a ``Parallel`` to the spool, brings back their results, and leaves no job behind."""

import atexit
import contextlib
import contextvars
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from spooler.client.cleaning import clean_jobs
from spooler.client.drops.function import Call, name_of
from spooler.client.endings import JobFailed
from spooler.client.job import Job
from spooler.client.spool import Spool
from spooler.client.subscriber import log
from spooler.executor import joblib_batch
from spooler.executor.joblib_batch import BatchResult
from spooler.executor.serialization import pickles
from spooler.integrations.joblib.calling_job import CallingJob
from spooler.integrations.joblib.shared_values import SharedValues
from spooler.integrations.killing import kill_all
from spooler.model.errors import SpoolError

_PATIENCE = 1.0  # seconds without a running batch, after which a calling job runs one itself
_MOST_UNCLEANED = 32
_MOST_PRELOADED = 24


class _Batch(NamedTuple):
    """joblib's ``BatchedCalls``, and the future through which joblib hears of them."""

    calls: Any
    future: Future[BatchResult]


class Batches:
    """The batches of one call. One thread submits them and reports their ends.

    So Ctrl-C, which reaches only the main thread, cannot come between a submit and the record of its job. Nor does
    joblib's callback, which runs the user's iterator, hold up the thread that serves all other futures.
    """

    def __init__(self, spool: Spool, values: SharedValues, caller: CallingJob | None) -> None:
        self._spool, self._values, self._caller = spool, values, caller
        self._is_prepared = self._is_closed = False
        self._live: dict[Job[BatchResult], _Batch] = {}
        self._ended: list[Job[BatchResult]] = []
        self._lock = threading.RLock()
        self._steps: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._pid = os.getpid()
        atexit.register(self.close)  # an unfinished generator is closed later than that, when no thread runs any more
        context = contextvars.copy_context()  # a submit takes along numpy's and decimal's settings
        threading.Thread(target=context.run, args=(self._work,), name="spooler-joblib", daemon=True).start()

    def add(self, calls: Any, callback: Callable[[Future[BatchResult]], None]) -> Future[BatchResult]:
        batch = _Batch(calls, Future())
        batch.future.add_done_callback(callback)
        self._steps.put(functools.partial(self._submit, batch))
        return batch.future

    def close(self) -> None:
        """Kills the jobs that are live, waits until they are gone, and deletes their folders."""
        if self._is_closed or os.getpid() != self._pid:
            return
        self._is_closed = True
        atexit.unregister(self.close)
        self._steps.put(None)
        try:
            with self._lock:
                live = list(self._live)
            wait(kill_all(live, functools.partial(log.warning, "%s")))
            self._clean(*(job for job in live if job.done()))
        finally:
            self._values.close()

    def _work(self) -> None:
        patience = _PATIENCE
        while not self._is_closed:
            if self._steps.empty() or len(self._ended) >= _MOST_UNCLEANED:
                self._clean()
            try:
                step = self._steps.get(timeout=patience if self._caller else None)
            except queue.Empty:
                patience = _PATIENCE / 20 if self._run_one_here() else _PATIENCE
            else:
                if step:
                    step()

    def _submit(self, batch: _Batch) -> None:
        try:
            with self._lock:
                if self._is_closed:
                    return
                calls, reducer = self._values.prepare(batch.future, batch.calls)
                if not self._is_prepared:
                    self._spool, self._is_prepared = _suited_to(self._spool, calls, reducer), True
                call = Call(joblib_batch.run, (calls, self._values.folder), {}, reducer=reducer)
                job = self._spool._call(self._spool._options, call)
                self._live[job] = batch
        except BaseException as error:
            batch.future.set_exception(error)
        else:
            job.add_done_callback(lambda _: self._steps.put(functools.partial(self._collect, job)))

    def _collect(self, job: Job[BatchResult]) -> None:
        with self._lock:
            if self._is_closed or job not in self._live:
                return
            batch, result = self._live.pop(job), None
            try:
                error = job.exception()
                result = None if error else job.result()
            except BaseException as raised:  # someone killed the job
                error = raised
            _pass_on_output(job, error)
            if not isinstance(error, JobFailed):  # that one's folder is all the evidence there is
                self._ended.append(job)
            self._values.release(batch.future)
        if result:
            batch.future.set_result(result)
        else:
            batch.future.set_exception(error or SystemExit(0))  # a job that calls sys.exit(0) completes, with None

    def _run_one_here(self) -> bool:
        """Takes a batch back and runs it in the calling job if none is running, since that job may be in their way."""
        assert self._caller
        with self._lock:
            jobs = list(self._live)
            if self._is_closed or not jobs or any(job.running() or job.done() for job in jobs):
                return False
            if not self._caller.offers_to_run_batches() or not jobs[0].cancel():
                return False
            batch = self._live.pop(jobs[0])
            self._ended.append(jobs[0])
            self._values.release(batch.future)
        try:
            result = joblib_batch.timed(batch.calls)
        except BaseException as error:
            batch.future.set_exception(error)
        else:
            batch.future.set_result(result)
        return True

    def _clean(self, *more: Job[BatchResult]) -> None:
        with self._lock:
            ended, self._ended = [job._status for job in (*self._ended, *more) if job._status.id], []
            try:
                left = clean_jobs(self._spool._client, ended)[1] if ended else []
            except SpoolError as error:
                left = [f"the folders of some of joblib's batches stay in the outbox: {error}"]
        for line in left:
            log.warning("%s", line)


def _pass_on_output(job: Job[Any], error: BaseException | None) -> None:
    """Prints what a batch printed, as joblib's own workers share the caller's terminal. An error has its traceback."""
    with contextlib.suppress(SpoolError, OSError, ValueError):
        print(job.logs("stdout"), end="", flush=True)
        stderr = job.logs("stderr").removesuffix(getattr(error, "remote_traceback", ""))
        print(stderr, end="", file=sys.stderr, flush=True)


def _suited_to(spool: Spool, calls: Any, reducer: pickles.Reducer) -> Spool:
    """Names the jobs after the first batch's function, and preloads the installed modules that the batch refers to.

    Importing scikit-learn takes longer than most fits do.
    """
    modules = {"joblib"}

    def note_module(found: object, usual: Callable[[object], Any]) -> Any:
        if issubclass(type(found), type | FunctionType | ModuleType):
            name = found.__name__ if isinstance(found, ModuleType) else found.__module__
            if "-packages/" in (getattr(sys.modules.get(name), "__file__", None) or ""):
                modules.add(name)
        return reducer(found, usual)

    with open(os.devnull, "wb") as nowhere, contextlib.suppress(pickles.Unpicklable):  # the submit says why
        pickles.dump(calls, nowhere, parsl=False, reducer=note_module)
    preload = sorted(name for name in modules if not name.startswith(("spooler", "cloudpickle")))[:_MOST_PRELOADED]
    own = spool._options
    return spool.options(name=own.name or name_of(calls.items[0][0]), preload=[*own.preload, *preload])
