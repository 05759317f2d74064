"""A job's history: one entry for each event, which the ledger keeps even after the job is cleaned."""

from typing import Any, NamedTuple

from spooler.model.status import ATTEMPT_KEYS, Status, Usage


class HistoryEntry(NamedTuple):
    """One event in a job's life. The fields from ``started`` on are set only where the event ends an attempt."""

    time: str | None
    """None only for an attempt that is still running, which has no entry in the ledger yet."""
    event: str
    by: str | None
    """The account that asked for it, or None if the daemon did it by itself."""
    attempt: int
    state: str
    """The job's state after the event. The reason and its code are also those after it.

    For an update, the reason says what was changed instead.
    """
    reason_code: str
    reason: str
    started: str | None = None
    exit_code: int | None = None
    signal: int | None = None
    cpus: int | None = None
    """This field and the next five are what the attempt booked on this machine."""
    mem: int | None = None
    gpus: int | None = None
    time_limit: float | None = None
    gpu_mem: int | None = None
    cards: tuple[int, ...] = ()
    cpu_seconds: float | None = None
    """This field and the rest are what the attempt used."""
    peak_mem: int | None = None
    gpu_busy: float | None = None
    peak_gpu_mem: int | None = None

    @classmethod
    def of(cls, job: Status, event: str, time: str, by: str | None) -> "HistoryEntry":
        return cls(time, event, by, job.attempt, job.state, job.reason_code, job.reason)

    @classmethod
    def of_attempt(cls, job: Status, event: str = "") -> "HistoryEntry":
        """The entry for the attempt that this status describes, which must have started."""
        booked = job.booking
        return cls(
            time=job.ended,
            event=event,
            by=None,
            attempt=job.attempt,
            state=job.state,
            reason_code=job.reason_code,
            reason=job.reason,
            started=job.started,
            exit_code=job.exit_code,
            signal=job.signal,
            cpus=booked.cpus,
            mem=booked.mem,
            gpus=booked.gpus,
            time_limit=booked.time,
            gpu_mem=booked.gpu_mem,
            cards=job.allocation.gpus,
            cpu_seconds=job.usage.cpu_seconds,
            peak_mem=job.usage.peak_mem,
            gpu_busy=job.usage.gpu_busy,
            peak_gpu_mem=job.usage.peak_gpu_mem,
        )

    @property
    def is_attempt(self) -> bool:
        return self.started is not None

    def attempt_json(self) -> dict[str, Any]:
        """An item of ``attempts`` in ``spoolctl status JOB --json``. Its keys mean what they do in a status."""
        usage = Usage(self.cpu_seconds, self.peak_mem, self.gpu_busy, self.peak_gpu_mem).to_json(
            has_gpus=bool(self.gpus)
        )
        return {key: getattr(self, key) for key in ATTEMPT_KEYS} | {"ended": self.time, "usage": usage}
