"""Marks the jobs whose cards are idle. If the settings say so, it warns and then stops those that others wait for."""

import logging
import time

from spooler.daemon.context import Context
from spooler.daemon.running.attempt import Attempt
from spooler.daemon.running.dispatcher import Dispatcher
from spooler.daemon.scheduling.in_the_way import in_the_way
from spooler.executor import protocol
from spooler.model.notify import Occasion
from spooler.model.states import ReasonCode
from spooler.model.status import timestamp
from spooler.model.target import Key
from spooler.model.units import format_duration

log = logging.getLogger(__name__)

_PLAINLY_RUNNING = ReasonCode.RUNNING, ReasonCode.GPU_IDLE


class IdleGpus:
    """Acts on each new sample of the cards. A warning lapses once the job works again or nobody waits for its cards."""

    def __init__(self, context: Context, dispatcher: Dispatcher) -> None:
        self._context = context
        self._dispatcher = dispatcher
        self._warned_at: dict[Attempt, float] = {}
        self._notice = context.resources.settings.gpus_stop_idle_after

    def review(self) -> None:
        now, settings = time.monotonic(), self._context.resources.settings
        attempts = [
            attempt
            for attempt in self._dispatcher.attempts.values()
            if attempt.status.allocation.gpus
            and attempt.status.reason_code in _PLAINLY_RUNNING
            and not attempt.is_ending
        ]
        idle = [attempt for attempt in attempts if attempt.gpu_use.idle_for(now) >= settings.gpus_idle_after]
        idle.sort(key=lambda attempt: -attempt.gpu_use.idle_for(now))
        if (notice := settings.gpus_stop_idle_after) != self._notice:  # the times in the warnings no longer hold
            self._warned_at, self._notice = {}, notice
        try:
            waiters = self._waiters_for(idle, now) if notice and idle else {}
        except OSError:  # the dispatcher meets the same fault, and reports it
            return
        self._warned_at = {attempt: at for attempt, at in self._warned_at.items() if attempt.key in waiters}
        for attempt in attempts:
            cards = "its GPU has" if len(attempt.status.allocation.gpus) == 1 else "its GPUs have"
            mark = f"{cards} been idle for over {format_duration(settings.gpus_idle_after)}"
            if notice and attempt.key in waiters:
                self._warn_or_stop(attempt, mark, waiters[attempt.key], notice)
            elif attempt in idle:
                is_news = attempt.status.reason_code != ReasonCode.GPU_IDLE
                attempt.explain(ReasonCode.GPU_IDLE, mark)
                if is_news:
                    self._context.store.owe(Occasion.IDLE, attempt.status, mark=Occasion.IDLE)
            elif attempt.status.reason_code == ReasonCode.GPU_IDLE:
                attempt.explain(ReasonCode.RUNNING, "running")

    def _waiters_for(self, idle: list[Attempt], now: float) -> dict[Key, Key]:
        """For each idle job that is in the way of another, that other job."""
        if self._dispatcher.blocker():
            return {}
        staying = {key: attempt.running for key, attempt in self._dispatcher.attempts.items() if not attempt.is_ending}
        capacity = self._context.resources.capacity()
        return in_the_way([attempt.key for attempt in idle], staying, capacity, self._dispatcher.try_schedule(now))

    def _warn_or_stop(self, attempt: Attempt, mark: str, waiter: Key, notice: float) -> None:
        now, status = time.monotonic(), attempt.status
        if attempt not in self._warned_at:
            self._warned_at[attempt] = now
            at = timestamp(time.time() + notice)[:19].replace("T", " ")
            warning = f"{mark} and job {waiter} waits; unless that changes, it will be stopped at {at} UTC"
            log.warning("job %s (%s): %s", status.key, status.name, warning)
            attempt.explain(ReasonCode.GPU_IDLE, warning)
            # Each such warning names a new time, so only a sweep's are limited to one.
            self._context.store.owe(Occasion.IDLE, attempt.status, mark=None if status.task is None else "idle warning")
            self._context.users[status.user].outbox.tell(status, f"job {status.key}: {warning}")
        elif now >= self._warned_at[attempt] + notice:
            log.warning("job %s (%s) is told to stop: %s and job %s waits", status.key, status.name, mark, waiter)
            attempt.stop_over_limit(protocol.GPU_IDLE, round(attempt.gpu_use.idle_for(now)), status.grace)
            if attempt.is_ending:
                attempt.explain(ReasonCode.GPU_IDLE, f"stopping, since {mark} and job {waiter} waits")
