"""Defines ``Job``, the future of a job. Users' pickles name the class, so it must not be moved or renamed."""

import contextlib
import os
import sys
import threading
import time
from concurrent import futures
from concurrent.futures import CancelledError, Future
from pathlib import Path
from typing import Any, Literal, TypeVar

from spooler.client import endings, output
from spooler.client.connection import DaemonDown
from spooler.client.endings import Outcome, as_plain
from spooler.client.output import check_is_own, folder_of
from spooler.client.spool_client import SpoolClient
from spooler.client.subscriber import Listener, Subscriber
from spooler.model import api
from spooler.model.errors import SpoolError, quote
from spooler.model.layout import Layout
from spooler.model.states import WAITING, State
from spooler.model.status import Status
from spooler.model.update import parse_update

_T = TypeVar("_T")

if sys.version_info >= (3, 11):
    WaitTimeout = TimeoutError
else:

    class WaitTimeout(TimeoutError, futures.TimeoutError):
        """Raised when a wait is given up. Callers catch either base, and from Python 3.11 on they are one class."""


class Job(Future[_T]):
    """A ``concurrent.futures.Future`` for a job on the spool. ``Spool.submit`` and ``Spool.job`` return one.

    It works with ``wait``, ``as_completed``, callbacks and asyncio. Passed as an argument to another submit, it makes
    that job wait for this one and receive its result. It can be pickled, and the result is loaded only when it is asked
    for.

    It stands for one run of the job, so after ``spoolctl retry``, get a new one from ``Spool.job``. A job can be killed
    while it runs, which a Future cannot be, so the base class sees it as pending until it ends.
    """

    _wants_only_end = False

    def __init__(self, client: SpoolClient, status: Status, is_deferred: bool = False) -> None:
        super().__init__()
        self._client = client
        self._status = status
        self._outcome: Outcome | None = None
        self._is_over = False
        self._must_ask_for_id = is_deferred
        self._updated = threading.Condition()
        self._loading = threading.Lock()
        if status.state.is_final:
            self._update(status)
        else:
            Subscriber.of(client.layout).subscribe(
                Listener(lambda: str(self._known_id()), self._update, self._wants_only_end)
            )

    @property
    def id(self) -> int | str:
        """The job's id: a number, or "ID.TASK" for a task.

        Until the daemon has accepted the job, it is a ticket instead. Any of these works in ``Spool.job`` and as JOB in
        ``spoolctl``.
        """
        self._ask_for_id()
        return self._known_id()

    def _ask_for_id(self) -> None:
        """Has the daemon accept the drop now, if the submit deferred that."""
        if self._must_ask_for_id and not self._status.id:
            if (status := self._client.accepted(self._status.drop)).id and not self._status.id:
                self._update(status)
            self._must_ask_for_id = False

    def _known_id(self) -> int | str:
        return self._status.key.plain() if self._status.id else self._status.drop

    @property
    def dir(self) -> Path:
        """The job's folder in the outbox, with its logs and its result. This waits until the job is accepted."""
        return self._client.folder(self._with_present_name(self._accepted(None))).path

    def _with_present_name(self, status: Status) -> Status:
        """Returns a waiting job's status anew if its folder is not there, since it may have been renamed."""
        folder = self._client.folder(status._replace(task=None)).where
        return self._client.refresh(status) if status.state in WAITING and not os.path.isdir(folder) else status

    def status(self) -> dict[str, Any]:
        """Returns the job's current status as a dict, with the keys of its status.json."""
        return as_plain(self._client.find([str(self.id)])[0])

    def load_checkpoint(self, step: int | None = None, *, best: bool = False) -> Any:
        """Returns what ``spooler.current.load_checkpoint`` would inside the job, which may still be running."""
        from spooler.executor import results
        from spooler.executor.injob import checkpoints

        check_is_own(self._client, status := self._with_present_name(self._accepted(None)))
        if status.tasks:
            raise SpoolError(f"job {status.id} is a sweep, whose checkpoints are its tasks'; ask one, as in .tasks[0]")
        return checkpoints.load(folder_of(self._client, status).path, step, best, results.open_own)

    def logs(
        self, stream: Literal["stdout", "stderr"] | None = None, *, tail: int | None = None, attempt: int | None = None
    ) -> str:
        """Returns what the job has written so far: its stdout and then its stderr, or only one ``stream``.

        ``tail`` keeps that many last lines of each, and ``attempt`` chooses an earlier attempt. For a sweep, each
        task's output follows a line with its id. This does not wait for the job.
        """
        if stream not in (None, "stdout", "stderr"):
            raise ValueError(f'stream = {quote(stream)} is neither "stdout" nor "stderr"')
        if tail is not None and tail < 0:
            raise ValueError("tail cannot be negative")
        (job,) = self._client.find([str(self.id)])
        if not job.tasks:
            return output.text_of_logs(self._client, job, stream, tail, attempt)
        if attempt is not None:
            raise SpoolError(f"job {job.id} is a sweep, whose tasks have attempts of their own; ask one of its tasks")
        logs = ((task, output.text_of_logs(self._client, task, stream, tail, None)) for task in self._client.tasks(job))
        return "".join(f"==> {task.key} <==\n" + text.removesuffix("\n") + "\n" for task, text in logs if text)

    def kill(self) -> None:
        """Cancels the job, even if it is running.

        This returns at once. The future is done when all of the job's processes are gone.
        """
        self._client.send(api.Kill(jobs=[str(self.id)], grace=None))

    def update(self, **options: Any) -> None:
        """Changes options of the job while it waits, or its ``time`` while it runs, as ``spoolctl update`` does.

        ``time="+2h"`` adds to the limit, and None takes an option away. It raises a SpoolError if the job, or one of a
        sweep's tasks, cannot be changed.
        """
        answer = self._client.send(api.Update(jobs=[str(self.id)], options=parse_update(options).spelled()), None)
        for note in answer.notes:
            self._client.warn(note)
        if answer.left_out:
            raise SpoolError("; ".join(answer.left_out[:10]))

    def running(self) -> bool:
        """Returns whether the job has started and not yet ended."""
        return bool(self._status.started) and not self.done()

    def cancel(self) -> bool:
        """Cancels the job if it is still waiting, and returns whether it is cancelled.

        It leaves a running job alone, and so it does a sweep that has begun; use ``kill`` for those. It can cancel
        nothing while the daemon is down.
        """
        if not self.done():
            with contextlib.suppress(DaemonDown):
                if (status := self._client.cancel(str(self._known_id()))).state is State.CANCELLED:
                    self._update(status)
        return self.cancelled()

    def result(self, timeout: float | None = None) -> _T:
        """Waits for the job to end, and returns the function's value or the command's stdout.

        It raises the function's own exception if there was one, ``CancelledError`` if the job was cancelled, and
        ``JobFailed`` or a subclass for any other failure. After ``timeout`` seconds it raises ``TimeoutError``, and the
        job goes on.
        """
        returned, value = self._await_outcome(timeout)
        if not returned:
            raise value
        return value  # type: ignore[no-any-return]

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Waits for the job to end, and returns the exception that ``result`` would raise, or None.

        As for any Future, ``CancelledError`` and the ``TimeoutError`` of the wait are raised and not returned.
        """
        returned, value = self._await_outcome(timeout)
        return None if returned else value

    def _get_snapshot(self) -> tuple[bool, bool, Any, BaseException | None]:
        """Returns (done, cancelled, value, exception). From Python 3.15 on, asyncio reads this and not ``result``."""
        if not self.done() or self.cancelled():
            return self.done(), self.cancelled(), None, None
        returned, value = self._await_outcome(0)
        return True, False, value if returned else None, None if returned else value

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._known_id()} {self._status.name!r} {self._status.state}>"

    def _repr_html_(self) -> str:
        from spooler.client import notebook

        return notebook.of_jobs([self._status])

    def _reference_in(self, layout: Layout) -> str:
        """Returns the text by which another job in the given spool can depend on this one."""
        if layout.root != self._client.layout.root:
            raise SpoolError(f"job {self.id} is in another spool, {self._client.layout.root}; pass its result instead")
        return str(self.id)

    def _update(self, update: Status | SpoolError) -> None:
        """Takes a new status, or the error that ended the subscription, and completes the future if it is final."""
        with self._updated:
            if self._is_over or (isinstance(update, Status) and self._status.id and not update.id):
                return
            if isinstance(update, Status):
                self._status = update
            else:
                self._outcome = False, update
            self._is_over = is_over = isinstance(update, SpoolError) or update.state.is_final
            self._updated.notify_all()
        if not is_over:
            return
        if self._status.state is State.COMPLETED:
            self.set_result(None)  # type: ignore[arg-type]
        elif self._status.state is State.CANCELLED:
            try:
                super().cancel()
            finally:
                self.set_running_or_notify_cancel()  # tells wait() and as_completed()
        else:
            self.set_exception(SpoolError(self._status.reason))

    def _await_end(self, timeout: float | None) -> None:
        """Waits for the job to end. A callback runs in the subscriber's thread, so there it asks the daemon itself."""
        if Subscriber.of(self._client.layout).is_current_thread() and not self._is_over:
            self._ask_for_id()
            self._update(self._client.wait(self._status, timeout))
            timeout = None if self._is_over else 0
        try:
            with contextlib.suppress(CancelledError):
                super().exception(timeout)
        except futures.TimeoutError:
            raise WaitTimeout(
                f"job {self._known_id()} is still {self._status.state}; only this wait has timed out"
            ) from None

    def _await_outcome(self, timeout: float | None) -> Outcome:
        self._await_end(timeout)
        if self.cancelled():
            raise endings.outcome_of(self._client, self._status)[1]
        with self._loading:
            self._outcome = self._outcome or self._load()
            return self._outcome

    def _load(self) -> Outcome:
        return endings.outcome_of(self._client, self._status)

    def _accepted(self, deadline: float | None) -> Status:
        """Waits until the job has an id, and returns its status."""
        self._ask_for_id()  # in a callback, the subscriber's thread is this one and cannot bring the id
        with self._updated:
            if not self._updated.wait_for(lambda: self._status.id or self._is_over, time_left(deadline)):
                raise WaitTimeout(f"the drop {self.id} has not been accepted yet, and stays in the inbox")
        if not self._status.id:
            raise self._await_outcome(None)[1]
        return self._status


_Job = TypeVar("_Job", bound=Job[Any])


class JobList(list[_Job]):
    """A list of jobs that a notebook shows as a table, as it does a slice of it. It pickles as a plain list."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return JobList(found) if isinstance(index, slice) else found

    def __reduce_ex__(self, protocol: object) -> Any:
        return list, (list(self),)

    def _repr_html_(self) -> str | None:
        from spooler.client import notebook

        return notebook.of_jobs([job._status for job in self]) if all(isinstance(job, Job) for job in self) else None


def time_left(deadline: float | None) -> float | None:
    """Returns the seconds until a deadline on the monotonic clock, or None if there is no deadline."""
    return None if deadline is None else max(0.0, deadline - time.monotonic())
