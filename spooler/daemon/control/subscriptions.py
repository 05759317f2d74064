"""Sends a client the changes to the jobs that it subscribes to, on one connection.

The client sends lines ``[TOKEN, JOB]`` and gets lines ``[TOKEN, STATUS]``. A status is sent at once and then whenever
the state changes, until it is final. An error's text may come in its place. A negative token asks for the final status
only, as ``map`` does for its tasks.
"""

import asyncio
import json
from collections import Counter
from collections.abc import Iterable

from spooler.daemon.control.caller_view import CallerView
from spooler.daemon.store.jobs import JobStore
from spooler.model.errors import SpoolError
from spooler.model.states import State
from spooler.model.status import Status
from spooler.model.target import TICKET_PREFIX, Key, parse_target

MAX_SUBSCRIBED = 1_000_000
"""How many jobs each user may be subscribed to."""
_BATCH = 100
_MOST_NAME = 200
_MANY, _GATHER_FOR = 32, 0.03
"""A long ``map`` gets its statuses in batches, since waking a client costs more than a line does."""


class Subscription:
    """One client's connection, with the jobs that it has subscribed to and the statuses that are due to be sent."""

    def __init__(self, view: CallerView, store: JobStore, subscribed_by: Counter[int], uid: int) -> None:
        self._view = view
        self._store = store
        self._subscribed_by = subscribed_by
        self._uid = uid
        self._jobs: dict[int, tuple[str, State | None]] = {}
        """For each token, the job as the client named it, and the state that was last sent."""
        self._tokens: dict[int | str, dict[int | None, set[int]]] = {}
        """The tokens of each job, by its id, or by its ticket until it has one; and then by task."""
        self._due: dict[int, Status | None] = {}
        """What is to be sent. It holds each token once, so a client that reads slowly costs no more memory."""
        self._wake = asyncio.Event()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        sending = asyncio.create_task(self._send(writer))
        try:
            with self._store.commits.listening(self._on_commit):
                while not sending.done() and (line := await reader.readline()):
                    self._add(*_parsed(line))
                    if len(self._due) % _BATCH == 0:
                        await asyncio.sleep(0)
        finally:
            sending.cancel()
            self._subscribed_by[self._uid] -= len(self._jobs)

    def _add(self, token: int, job: str) -> None:
        if self._subscribed_by[self._uid] >= MAX_SUBSCRIBED:
            raise SpoolError(f"you are waiting for {MAX_SUBSCRIBED} jobs already")
        self._subscribed_by[self._uid] += token not in self._jobs
        self._jobs[token], self._due[token] = (job, None), None
        self._wake.set()

    def _on_commit(self, changed: Status) -> None:
        if changed.task is None:
            for tokens in self._tokens.pop(changed.drop, {}).values():
                self._due |= dict.fromkeys(tokens)
        tasks = self._tokens.get(changed.id, {})
        self._put(tasks.get(changed.task, ()), changed)
        if tasks and self._store.has_ended_untouched(changed):
            self._put_untouched(changed.id, tasks)
        if self._due:
            self._wake.set()

    def _put_untouched(self, job_id: int, tasks: dict[int | None, set[int]]) -> None:
        """Makes the ending of a sweep's untouched tasks due to be sent.

        They all ended alike, so the first one's status stands for the others until they are sent.
        """
        sweep_tasks = self._store.ledger.sweep_tasks(job_id)
        untouched = [task for task in tasks if task is not None and sweep_tasks and sweep_tasks.is_untouched(task)]
        if untouched and (ending := self._store.ledger.get(Key(job_id, untouched[0]))):
            self._put((token for task in untouched for token in tasks[task]), ending)

    def _put(self, tokens: Iterable[int], status: Status) -> None:
        for token in tokens:
            if (unsent := self._due.get(token)) and unsent.state.is_final:  # a retry must not replace an unsent ending
                continue
            if token in self._due or (token in self._jobs and self._is_news(token, status)):
                self._due[token] = status

    def _is_news(self, token: int, status: Status) -> bool:
        return status.state.is_final or (token >= 0 and status.state is not self._jobs[token][1])

    async def _send(self, writer: asyncio.StreamWriter) -> None:
        try:
            while await self._wake.wait():
                self._wake.clear()
                tokens = list(self._due)
                for start in range(0, len(tokens), _BATCH):
                    writer.write(b"".join(self._line(token) for token in tokens[start : start + _BATCH]))
                    await writer.drain()
                    await asyncio.sleep(0)
                if len(self._jobs) >= _MANY and min(tokens, default=0) < 0:
                    await asyncio.sleep(_GATHER_FOR)
        except OSError:
            writer.transport.abort()

    def _line(self, token: int) -> bytes:
        status = self._due.pop(token)
        if token not in self._jobs:
            return b""
        job, told = self._jobs[token]
        try:
            if job.startswith(TICKET_PREFIX) and not told:
                self._view.pickup.notice(job, renamed_in=True)
            if status and status.task is not None and str(status.key) != job:
                own = self._view.find(job)
                status = status._replace(task=own.task, inputs=own.inputs)
            elif not status and token < 0:
                status = self._if_live(job)
            status = status or self._view.find(job)
        except SpoolError as error:
            self._forget(token)
            return json.dumps([token, str(error)]).encode() + b"\n"
        is_news = self._is_news(token, status)
        if status.state.is_final:
            self._forget(token)
            self._unlist(token, status)
        else:
            self._jobs[token] = str(status.key) if status.id else job, status.state
            self._tokens.setdefault(status.id or status.drop, {}).setdefault(status.task, set()).add(token)
        return json.dumps([token, self._view.redact(status).to_json()]).encode() + b"\n" if is_news else b""

    def _if_live(self, job: str) -> Status | None:
        """The job's status if it is live. It is never sent, since it comes from memory and may not be committed yet."""
        found = self._store.get(key) if isinstance(key := parse_target(job), Key) else None
        return found if found and not found.state.is_final else None

    def _unlist(self, token: int, ended: Status) -> None:
        tasks = self._tokens.get(ended.id, {})
        tasks.get(ended.task, set()).discard(token)
        if not tasks.get(ended.task):
            tasks.pop(ended.task, None)
        if not tasks:
            self._tokens.pop(ended.id, None)

    def _forget(self, token: int) -> None:
        del self._jobs[token]
        self._subscribed_by[self._uid] -= 1


def _parsed(line: bytes) -> tuple[int, str]:
    token, job = json.loads(line)
    return int(token), str(job)[:_MOST_NAME]
