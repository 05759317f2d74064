"""Carries out one notification, or one summary of many: its tries, the note if it fails, and its end in the ledger."""

import asyncio
import contextlib
import logging
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from spooler.daemon.context import Context
from spooler.daemon.faults import RETRY_AFTER, OngoingFault, is_transient
from spooler.daemon.launch.directory import directory_of
from spooler.daemon.launch.prepare import Setup, surroundings
from spooler.daemon.notifying.notifier_process import NotifierProcess
from spooler.daemon.store.environments import GONE
from spooler.daemon.store.job_spec import JobSpec
from spooler.daemon.store.mail import mail_url
from spooler.daemon.store.owed import COMMAND_NOTE, MESSAGE_NOTE, Owed, is_wanted
from spooler.daemon.users import User
from spooler.host.apprise_urls import name_of
from spooler.host.login import Login
from spooler.model.errors import SpoolError, explain
from spooler.model.notification import MOST_LISTED, NotifierRequest, Progress
from spooler.model.notify import ON_END_VARIABLE, Occasion, occasions_in
from spooler.model.status import Allocation, Status
from spooler.model.target import Key
from spooler.model.units import format_duration, format_size

log = logging.getLogger(__name__)

ON_END_TAKES = 600.0
SENDING_TAKES = 60.0
MEMORY = 1 << 30
AT_ONCE = 2
"""How many messages, and how many commands, each user may have under way."""
_SETUP_TAKES = 30.0
_PAUSES = (1, 4, 16)
"""The pauses between the tries of a message, as multiples of the setting ``retry_backoff``."""
_MOST_PAUSE = 3600.0
_MOST_NOTED = 100
_WHAT_HAPPENED: dict[str, str] = {
    Occasion.START: "started",
    Occasion.LIMIT: "neared or met a limit",
    Occasion.IDLE: "left a GPU idle",
}

_T = TypeVar("_T")


def label_of(batch: Sequence[Owed]) -> str:
    """What the record and the cgroup of these notifications are named after."""
    return f"{batch[0].job}-{batch[0].number}" + (f"-{batch[-1].number}" if len(batch) > 1 else "")


class Deliveries:
    """Runs notifiers. Each user has a few slots for messages, and waits only for their own."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._store = context.store
        self._slots: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(AT_ONCE))
        self._fault = OngoingFault("carry out notifications")

    async def run_on_end(self, owed: Owed) -> None:
        """Runs the command, unless the record says that it has been started before."""
        user = self._context.users[owed.user]
        process = NotifierProcess(self._context, user, label_of([owed]), ON_END_TAKES)

        async def run_once() -> Progress:
            if (progress := await process.adopt()).has_begun or progress.has_ended:
                return progress
            spec = self._store.ledger.spec(owed.job)
            command = spec.options.on_end or ()
            words = ("bash", "-c", command) if isinstance(command, str) else command
            return await process.run((await self._request([owed], spec, user, ON_END_TAKES))._replace(command=words))

        try:
            progress = await self.persist(run_once)
            limits = f"{format_duration(ON_END_TAKES)} and {format_size(MEMORY)} of memory"
            cut_short = f"was cut short, and is not run again; it may use {limits}"
            problem = progress.problem if progress.has_ended else cut_short
        except SpoolError as error:
            problem = f"was not run: {error}"
        await self._finish([owed], process, problem and f"{COMMAND_NOTE}{problem}")

    def urls_for(self, owed: Owed) -> tuple[str, ...]:
        """Where a message goes. ``notify`` and ``#SBATCH --mail-type`` each have occasions of their own."""
        spec, settings = self._store.ledger.spec(owed.job), self._context.resources.settings
        if not spec.slurm.mail_on:
            return spec.options.notify
        job = self._store.ledger.notification_status(owed.number)
        urls = spec.options.notify if is_wanted(owed.kind, job, occasions_in(spec.options.notify_on)) else ()
        has_mail = settings.mail_from and is_wanted(owed.kind, job, spec.slurm.mail_occasions)
        return (*urls, mail_url(spec.slurm, owed.user, settings)) if has_mail else urls

    async def send(self, batch: Sequence[Owed], tried: asyncio.Event) -> None:
        """Sends one message for these notifications, which share their URLs. ``tried`` is set after the first try."""
        user = self._context.users[batch[0].user]
        process = NotifierProcess(self._context, user, label_of(batch), SENDING_TAKES)

        async def try_once() -> str:
            """Returns what has failed, or nothing if every URL has the message."""
            progress, spec = await process.adopt(), self._store.ledger.spec(batch[-1].job)
            if not (all_urls := self.urls_for(batch[-1])):
                raise SpoolError("mail is no longer set up" if spec.slurm.mail_on else GONE)
            if urls := [each for each in enumerate(all_urls, 1) if not progress.is_sent_to(each[0])]:
                progress = await process.run(
                    (await self._request(batch, spec, user, SENDING_TAKES))._replace(urls=urls)
                )
            unknown = progress.problem or "the process that sends it was cut short"
            failed = [(position, url) for position, url in urls if not progress.is_sent_to(position)]
            return "; ".join(f"{name_of(url, at)}: {progress.causes.get(at, unknown)}" for at, url in failed)

        try:
            for pause in (*_PAUSES, None):
                async with self._slots[user.account.name]:
                    problem = await self.persist(try_once)
                tried.set()
                if not problem or pause is None:
                    break
                await asyncio.sleep(min(pause * self._context.resources.settings.retry_backoff, _MOST_PAUSE))
            problem = problem and f"in {len(_PAUSES) + 1} tries to {problem}"
        except SpoolError as error:
            problem = f"since {error}"
        tried.set()
        what = "a summary of this job and others" if len(batch) > 1 else f"the {batch[0].kind} message"
        await self._finish(batch, process, problem and f"{MESSAGE_NOTE}{what} could not be sent {problem}")

    async def persist(self, step: Callable[[], Awaitable[_T]]) -> _T:
        """Repeats a step for as long as the machine is at fault. Any other error is raised as a SpoolError."""
        while True:
            try:
                result = await step()
            except Exception as error:  # whatever one job provokes must not stop the daemon
                if not is_transient(error):
                    if not isinstance(error, OSError | SpoolError):
                        log.exception("cannot carry out a notification")
                    raise SpoolError(explain(error)) from None
                self._fault.report(error)
                await asyncio.sleep(RETRY_AFTER)
            else:
                self._fault.clear()
                return result

    async def _finish(self, batch: Sequence[Owed], process: NotifierProcess, problem: str) -> None:
        """Notes a problem, and takes the notifications out of the ledger. The record goes last."""
        if problem:
            log.warning("job %d: %s", batch[0].job, problem)
        to_note = list(dict.fromkeys(owed.job for owed in _failures_first(batch)))[:_MOST_NOTED] if problem else []
        while True:
            try:
                while to_note:
                    await self._store.note_failed_notification(to_note[-1], problem).wait()
                    to_note.pop()
                self._store.ledger.delete_notifications([owed.number for owed in batch])
                break
            except OSError as error:
                self._fault.report(error)
                await asyncio.sleep(RETRY_AFTER)
        process.remove()

    async def _request(self, batch: Sequence[Owed], spec: JobSpec, user: User, seconds: float) -> NotifierRequest:
        if cause := user.barred or (spec.obstacle == GONE and GONE):
            raise SpoolError(cause)
        listed = [(owed.kind, self._status_for(owed)) for owed in _failures_first(batch)[:MOST_LISTED]]
        job = self._status_for(batch[-1])._replace(allocation=Allocation())
        setup = await self._setup(job, spec, user)
        directory = directory_of(job, spec, user.outbox)
        cwd = directory.start if job.tasks and directory.pattern else job.cwd or directory.of(job.id)
        own = {
            "SPOOL_DIR": str(self._context.layout.root),
            "SPOOL_JOB_ID": str(job.id),
            "SPOOL_JOB_DIR": user.outbox.folder(job).where,
            "CUDA_VISIBLE_DEVICES": "",
            ON_END_VARIABLE: "1",
        }
        return NotifierRequest(
            spool=str(self._context.layout.root),
            env=surroundings(job, spec, setup, user.outbox)[2] | own,
            seconds=seconds,
            memory=MEMORY,
            news=[(kind, status.to_json()) for kind, status in listed],
            counts=Counter(_WHAT_HAPPENED.get(owed.kind, owed.state.predicate) for owed in batch),
            cwd=cwd,
            umask=setup.login.umask,
        )

    def _status_for(self, owed: Owed) -> Status:
        """The job as it was when the notification came to be owed, but under the name that its folder has now."""
        status, now = self._store.ledger.notification_status(owed.number), self._store.get(Key(owed.job))
        return status._replace(name=now.name) if now else status

    async def _setup(self, job: Status, spec: JobSpec, user: User) -> Setup:
        """The job's environment. If that cannot be made, which may be why the job failed, the submitter's will do."""
        with contextlib.suppress(SpoolError, TimeoutError):
            async with asyncio.timeout(_SETUP_TAKES):
                return await self._context.logins.for_job(job, spec, user.outbox, on_wait=lambda _: None)
        inherited = spec.environment.inherited if spec.environment else {"HOME": user.account.home}
        return Setup(Login(inherited, 0o022 if spec.umask is None else spec.umask), None, ())


def _failures_first(batch: Sequence[Owed]) -> list[Owed]:
    """Failures, then warnings, then the other jobs' ends, and starts last."""
    return sorted(batch, key=lambda owed: (not owed.is_failure, not owed.is_warning, owed.kind == Occasion.START))
