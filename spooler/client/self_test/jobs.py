"""Submits the self-test's jobs, waits for them within its time, and removes each of them again."""

import contextlib
import json
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from spooler.client.drops.write import drop_command
from spooler.client.self_test import probe
from spooler.client.self_test.probe import Probe
from spooler.client.self_test.results import Failed, NotTried
from spooler.client.spool_client import SpoolClient
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.options import Options
from spooler.model.settings import UserLimits, read_settings
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status
from spooler.model.units import format_duration

M = 1 << 20

_BASE_TIME, _TIME_PER_CARD = 55.0, 15.0
_JOB_TIME = 30.0
_GRACE = 0.5
_FIRST_START_PATIENCE, _LATER_START_PATIENCE = 5.0, 2.0
_CPU_PATIENCE = 1.0
_DAEMON_PATIENCE = 15.0
_POLL = 0.05
_PRIORITY = 1_000_000  # this orders only the owner's own jobs
_WAITS_FOR_ADMIN = (ReasonCode.PAUSED, ReasonCode.MAINTENANCE, ReasonCode.DISK, ReasonCode.ACCOUNT)
_MAY_WAIT_FOR_CPU = (ReasonCode.CPUS, ReasonCode.RESERVED, ReasonCode.USER_CAP)


@contextlib.contextmanager
def signals_deferred() -> Iterator[Callable[[], None]]:
    """Notes Ctrl-C, TERM and HUP, and yields a function that exits if one has come.

    Acting on them at once could interrupt a submit or a removal halfway, and leave a job behind.
    """
    received: list[int] = []

    def check_for_signal() -> None:
        if received:
            raise SystemExit(128 + received[0])

    numbers = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield check_for_signal
        check_for_signal()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Job:
    """One job of the self-test, as it was last seen."""

    def __init__(self, status: Status, wanted_mem: int) -> None:
        self.status = status
        self.seen: dict[str, Any] = {}
        """All that its probe has reported."""
        self._wanted_mem = wanted_mem

    def surprise(self) -> Failed | NotTried:
        """Returns the exception for a job that has not reported what its check waited for."""
        status = self.status
        if not status.state.is_final:
            return NotTried("the job did not get far enough in the time that it had")
        ending = f"the job {status.state.predicate}: {status.reason}"
        has_other_cause = (
            status.state in (State.CANCELLED, State.TIMEOUT)
            or status.reason_code == ReasonCode.MACHINE_MEM
            or (status.reason_code == ReasonCode.MEM and (status.request.mem or 0) < self._wanted_mem)
        )
        return NotTried(ending) if has_other_cause else Failed(ending)


class Runner:
    """Runs probes as jobs, within the user's caps and the self-test's time."""

    def __init__(self, client: SpoolClient, check_for_signal: Callable[[], None]) -> None:
        self.client = client
        self._check_for_signal = check_for_signal
        self._began = time.monotonic()
        self._start_patience = _FIRST_START_PATIENCE
        self._are_cpus_taken = False
        self.enforcement = self.current_enforcement()
        if not self.enforcement.processes:
            raise SpoolError("the daemon is of an earlier release; restart it, and run the self-test again")
        self.caps = self._read_caps()
        load = self.load()
        self._total_time = _BASE_TIME + _TIME_PER_CARD * len(load.cards)
        self.most_mem = min(size for size in (self.caps.max_mem, self.caps.mem, load.mem[1]) if size)
        """The most memory that one job may book."""

    def current_enforcement(self) -> api.Enforcement:
        return self.client.send(api.Doctor(), _DAEMON_PATIENCE).enforcement

    def load(self) -> api.MachineLoad:
        return self.client.send(api.Load(), _DAEMON_PATIENCE)

    def _read_caps(self) -> UserLimits:
        """If the settings cannot be read, a job may be rejected, and its check then gives the daemon's reason."""
        user = self.client.send(api.Enrol(), _DAEMON_PATIENCE).user
        try:
            return read_settings(self.client.layout.settings).limits_of(user)
        except SpoolError:
            return UserLimits()

    @contextlib.contextmanager
    def job(
        self,
        what: Probe,
        *arguments: int,
        mem: int = 64 * M,
        time_limit: float = _JOB_TIME,
        gpus: int = 0,
        gpu_mem: int | None = None,
        needs_cpu: bool = False,
    ) -> Iterator[Job]:
        """Yields a job once it has started, and kills and cleans it afterwards. Raises NotTried if it does not start.

        While every CPU is taken, a job books none unless it ``needs_cpu``, so that a busy server can still be tested.
        """
        options = Options(
            command=(sys.executable, "-I", "-S", probe.__file__, what.value, *map(str, arguments)),
            name=f"self-test-{what.value}",
            cwd="/",
            mem=min(mem, self.most_mem),
            gpus=gpus or None,
            gpu_mem=gpu_mem,
            time=min(time_limit, self.caps.max_time or time_limit),
            grace=_GRACE if self.caps.max_grace is None else min(_GRACE, self.caps.max_grace),
            priority=_PRIORITY,
        )
        for cpus in (1,) if needs_cpu else (0,) if self._are_cpus_taken else (1, 0):
            with self._submitted(options._replace(cpus=cpus), mem) as job:
                if self._starts(job, can_do_without_cpu=bool(cpus) and not needs_cpu):
                    yield job
                    return
                if not cpus or job.status.reason_code not in _MAY_WAIT_FOR_CPU:
                    break
                self._are_cpus_taken = True
        raise NotTried(f"the job did not start: {job.status.reason}")

    @contextlib.contextmanager
    def _submitted(self, options: Options, wanted_mem: int) -> Iterator[Job]:
        self._check_may_go_on()
        ticket = drop_command(self.client.layout, options)
        try:
            yield Job(self._ask(api.Accept(ticket=ticket)), wanted_mem)
        finally:
            self._remove(ticket)

    def _starts(self, job: Job, can_do_without_cpu: bool) -> bool:
        began = time.monotonic()
        while not job.status.started:
            code, waited = job.status.reason_code, time.monotonic() - began
            if job.status.state.is_final or code in _WAITS_FOR_ADMIN:
                return False
            if can_do_without_cpu and code in _MAY_WAIT_FOR_CPU and waited > _CPU_PATIENCE:
                return False
            if waited > self._start_patience:
                self._start_patience = _LATER_START_PATIENCE  # or a full queue would take all of the time
                return False
            self._pause()
            job.status = self._ask(api.Find(jobs=[str(job.status.id or f"{job.status.drop}@")]))
        return True

    def refresh(self, job: Job) -> None:
        """Reads the status first, so that a job that is seen to have ended is seen with all of its reports."""
        job.status = self._ask(api.Find(jobs=[str(job.status.id)]))
        with contextlib.suppress(FileNotFoundError):
            *whole_lines, _ = self.client.folder(job.status).stdout.read_bytes().split(b"\n")
            for line in whole_lines:
                with contextlib.suppress(ValueError, TypeError):  # a library may print there too
                    job.seen.update(json.loads(line))
        if probe.CANNOT in job.seen:
            raise NotTried(job.seen[probe.CANNOT])

    def wait(self, job: Job, *reports: str, patience: float = _JOB_TIME) -> None:
        """Waits until the job has ended or has made one of these reports, or for ``patience`` seconds."""
        end = time.monotonic() + patience
        self.refresh(job)
        while not job.status.state.is_final and not job.seen.keys() & reports and time.monotonic() < end:
            self._pause()
            self.refresh(job)

    def report_of(self, job: Job, report: str) -> Any:
        """Waits for a report, and returns its value."""
        self.wait(job, report)
        if report not in job.seen:
            raise job.surprise()
        return job.seen[report]

    def _pause(self) -> None:
        self._check_may_go_on()
        time.sleep(_POLL)

    def _check_may_go_on(self) -> None:
        self._check_for_signal()
        if time.monotonic() > self._began + self._total_time:
            raise NotTried(f"the self-test has used up its {format_duration(self._total_time)}")

    def _ask(self, request: api.Accept | api.Find | api.Kill | api.Wait) -> Status:
        return self.client.send(request, _DAEMON_PATIENCE).jobs[0]

    def _remove(self, ticket: str) -> None:
        try:
            status = self._ask(api.Find(jobs=[ticket]))
            if not status.state.is_final:
                self._ask(api.Kill(jobs=[ticket], grace=0))
                status = self._ask(api.Wait(id=status.id) if status.id else api.Accept(ticket=ticket))
            cleaned = self.client.send(api.Clean(jobs=[(status.id, status.ended)]), _DAEMON_PATIENCE)
            causes = [] if cleaned.jobs else cleaned.passed_over or ["the daemon spared it"]
        except SpoolError as error:
            causes = [str(error)]
        for cause in causes:
            self.client.warn(f"a job is left behind, until `spoolctl clean {ticket}`: {cause}")
