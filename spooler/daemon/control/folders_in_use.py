"""Finds the jobs whose folders a live job still needs, so that ``clean`` spares them and no rename moves them."""

import asyncio
import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

from spooler.daemon.context import Context
from spooler.daemon.store.outbox import Outbox
from spooler.daemon.turns import give_way, in_turns
from spooler.model.errors import SpoolError
from spooler.model.layout import disk_name
from spooler.model.status import Status
from spooler.model.target import Key
from spooler.model.text import decode, read_start

_MOST_SCRIPT = 256 << 10
_PAGE = 1000
_WORD = re.compile(r"""[^\s"'`=:;,()<>|&]+""")
_WAYS_INTO_OUTBOX = "outbox", ".."
"""A path to another job's folder has one of these in it, unless the job's own directory has."""
_WAY_INTO_OUTBOX = re.compile("|".join(map(re.escape, _WAYS_INTO_OUTBOX)))


class FoldersInUse:
    """A job's folder is needed if a live job depends on it, or names it or its link anywhere that we can see.

    It keeps what it has read of each live job, so a long queue is read only once.
    """

    def __init__(self, context: Context) -> None:
        self._store = context.store
        self._users = context.users
        self._named_by: dict[tuple[str, str], set[Key]] = {}
        """For a user and an entry of their outbox, the jobs that name it."""

    def is_needed(self, job: Status) -> bool:
        if any(self.named_by(job)):
            return True
        return any(Key(other) in self._store.live for other in self._store.ledger.dependents(job.id))

    def named_by(self, job: Status) -> Iterator[Key]:
        """The other live jobs that name this job's folder, or the link to it."""
        outbox = self._users[job.user].outbox

        def naming(entry: str) -> Iterator[Key]:
            keys = self._named_by.get((job.user, entry), ())
            return (key for key in keys if key in self._store.live and key != job.key)

        yield from naming(outbox.folder(job).path.name)
        if any(naming(disk_name(job.name))) and outbox.is_linked(job):
            yield from naming(disk_name(job.name))

    async def look(self, users: Set[str]) -> None:
        """Reads these users' live jobs that it has not read yet. It has read them all when it returns."""
        live, newly_live = self._store.live, self._store.newly_live
        if len(self._named_by) > len(live):
            self._named_by = {entry: keys for entry, keys in self._named_by.items() if not live.keys().isdisjoint(keys)}
        values_of = functools.cache(self._values_of)
        while unread := sorted(job_id for user in users for job_id in newly_live[user]):
            for start in range(0, len(unread), _PAGE):
                page = {job_id: job for job_id in unread[start : start + _PAGE] if (job := live.get(Key(job_id)))}
                for job, entries in await self._entries_named_by(page, values_of):
                    for entry in entries:
                        self._named_by.setdefault((job.user, entry), set()).add(job.key)
                for job in page.values():
                    newly_live[job.user].discard(job.id)
                await give_way()

    async def _entries_named_by(
        self, jobs: Mapping[int, Status], values_of: Callable[[str | None], list[str]]
    ) -> list[tuple[Status, set[str]]]:
        ledger, ids = self._store.ledger, list(jobs)
        environments = list(filter(values_of, ledger.environments_of(ids)))
        found, scripts = [], []
        async for job_id, environment, spec in in_turns(ledger.specs_with(ids, _WAYS_INTO_OUTBOX, environments)):
            job, options = jobs[job_id], spec["options"]
            outbox = self._users[job.user].outbox
            folder = outbox.folder(job).where
            cwd = os.path.join(folder, options.get("cwd", ""))
            texts = [*_texts_in(options), *spec["script"][1:], *values_of(environment)]
            found.append((job, _entries_named(texts, cwd, outbox)))
            scripts += [_Script(job, outbox, f"{folder}/{name}", cwd) for name in spec["script"][:1]]
        return found + (await asyncio.to_thread(_named_in_scripts, scripts) if scripts else [])

    def _values_of(self, name: str | None) -> list[str]:
        """Those values of a stored environment that could lead into the outbox."""
        environment = self._store.ledger.environments.read(*name.split("/")) if name else None
        values = {**environment.inherited, **environment.given}.values() if environment else ()
        return list(filter(_WAY_INTO_OUTBOX.search, values))


class _Script(NamedTuple):
    """A live job's script, and the directory that it runs in."""

    job: Status
    outbox: Outbox
    path: str
    cwd: str


def _texts_in(options: Mapping[str, Any]) -> list[str]:
    """The values that may hold a path, from options as the ledger spells them."""
    command = options.get("command", ())
    texts = [options[name] for name in ("cwd", "python", "output", "error") if name in options]
    texts += [command] if isinstance(command, str) else command
    texts += options.get("env", {}).values()
    return texts + [value for values in options.get("param", {}).values() for value in values]


def _named_in_scripts(scripts: Iterable[_Script]) -> list[tuple[Status, set[str]]]:
    found = []
    for outbox, of_user in itertools.groupby(scripts, key=lambda script: script.outbox):
        with outbox.account.acting():
            for job, _, path, cwd in of_user:
                with contextlib.suppress(OSError, SpoolError):
                    found.append((job, _entries_named([decode(read_start(path, _MOST_SCRIPT))], cwd, outbox)))
    return found


def _entries_named(texts: Iterable[str], cwd: str, outbox: Outbox) -> set[str]:
    names, start = set(), f"{outbox.boxes.outbox}/"
    is_in_outbox = f"{os.path.normpath(cwd)}/" == start
    for text in texts if is_in_outbox else filter(_WAY_INTO_OUTBOX.search, texts):
        for word in {text, *_WORD.findall(text)}:
            names.update(re.findall(r"(?:outbox|\.\.)/([^/]+)", word))  # even after a variable
            if (path := os.path.normpath(os.path.join(cwd, word))).startswith(start):
                names.add(path.removeprefix(start).partition("/")[0])
    return names
