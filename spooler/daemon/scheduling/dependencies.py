"""Which queued jobs still wait for the jobs named in their ``after`` and ``after_any`` options."""

import heapq
from collections.abc import Collection, Iterable

from spooler.daemon.store.jobs import JobStore
from spooler.model.events import Change, Event
from spooler.model.states import ReasonCode, State
from spooler.model.status import Status
from spooler.model.target import Key
from spooler.model.units import plural


class Dependencies:
    """An index of who waits for whom. It reads the store and proposes changes, which the dispatcher applies."""

    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._awaited: dict[Key, dict[Key, bool]] = {}
        """For each queued job, the jobs that it still waits for, and whether each must complete."""
        self._failed: dict[Key, Status] = {}
        """For each job that can no longer run, the dependency that did not complete."""
        self._dependents: dict[int, dict[Key, set[Key]]] = {}
        """The jobs that wait for a job or a task, by its id and then by its key."""
        self._to_check: list[Key] = []
        self.unblocked: list[Key] = []
        """A heap of the jobs whose dependency has ended. One job may have thousands, so they are taken in turns."""

    def obstacle(self, job: Status) -> Change | None:
        """None if this queued job is free to start. Otherwise the change that explains its wait, or that cancels it."""
        # A task has the dependencies of its sweep, until it has once started.
        whole = self._store.live[Key(job.id)] if job.task is not None and job.attempt == 1 else job
        if not whole.after and not whole.after_any:
            return None
        if (key := job.key) not in self._awaited:
            self._awaited[key] = whole.dependencies
            for other in list(self._awaited[key]):
                if self._has_ended(other):
                    self._settle(key, other)
                else:
                    self._dependents.setdefault(other.id, {}).setdefault(other, set()).add(key)
        if failed := self._failed.get(key):
            reason = f"job {failed.key}, which had to complete first, {failed.state.predicate}"
            return Change(Event.DEPENDENCY_FAILS, reason=reason)
        if not (awaited := self._awaited[key]):
            return None
        first, must_complete = next(iter(awaited.items()))
        more = f", and for {plural(len(awaited) - 1, 'other')}" if len(awaited) > 1 else ""
        reason = f"waiting for job {first} to {'complete' if must_complete else 'end'}{more}"
        return Change(Event.EXPLAIN, ReasonCode.DEPENDENCY, reason)

    def awaited_by(self, key: Key) -> Collection[Key]:
        """The jobs that a queued job still waits for."""
        return self._awaited.get(key, {}).keys()

    def forget(self, key: Key) -> None:
        """Drops what is known of a job's dependencies. They are looked up again if it is queued again."""
        self._awaited.pop(key, None)
        self._failed.pop(key, None)

    def reconsider(self, job: Status) -> None:
        """Arranges for a job's dependencies to be looked up again, since one of them is to run again."""
        for part in (job, *(self._store.live_tasks(job.id) if job.tasks and not job.state.is_final else ())):
            self.forget(part.key)
            self._to_check.append(part.key)

    def follow_changes(self, changed: Iterable[Key]) -> list[Key]:
        """Adds to ``unblocked`` the jobs that waited for these, and returns the jobs that were reconsidered."""
        reconsidered, self._to_check = self._to_check, []
        for key in changed if self._dependents else ():
            if not (waited_for := self._dependents.get(key.id)):
                continue
            status = self._store.live.get(key)
            if status and not self._store.has_ended_untouched(status):
                continue
            for other in filter(self._has_ended, [key] if key.is_task else list(waited_for)):
                for dependent in waited_for.pop(other, ()):
                    self._settle(dependent, other)
                    heapq.heappush(self.unblocked, dependent)
            if not waited_for:
                del self._dependents[key.id]
        return reconsidered

    def _has_ended(self, key: Key) -> bool:
        return not (status := self._store.get(key)) or status.state.is_final

    def _settle(self, dependent: Key, ended: Key) -> None:
        must_complete = self._awaited.get(dependent, {}).pop(ended, False)
        if must_complete and (other := self._store.get(ended)) and other.state is not State.COMPLETED:
            self._failed.setdefault(dependent, other)
