"""Finds the finished jobs whose folders a live job still needs, so that ``clean`` spares them."""

import asyncio
import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from typing import Any

from spooler.daemon.context import Context
from spooler.daemon.store.outbox import Outbox
from spooler.daemon.turns import give_way
from spooler.model.errors import SpoolError
from spooler.model.layout import disk_name
from spooler.model.status import Status
from spooler.model.target import Key
from spooler.model.text import decode, read_start

_MOST_SCRIPT = 256 << 10
_PAGE = 500
_WORD = re.compile(r"""[^\s"'`=:;,()<>|&]+""")
_WAY_INTO_OUTBOX = re.compile(r"outbox|\.\.")
"""A path to another job's folder has one of these in it, unless the job's own directory has."""


class FoldersInUse:
    """A job's folder is needed if a live job depends on it, or names it or its link anywhere that we can see."""

    def __init__(self, context: Context) -> None:
        self._store = context.store
        self._users = context.users
        self._read_up_to = 0
        self._named: defaultdict[str, set[str]] = defaultdict(set)
        """For each user, the entries of their outbox that their live jobs name."""
        self._variables: dict[str, list[str]] = {}
        """For each stored environment, those of its values that could lead into the outbox."""

    def is_needed(self, job: Status) -> bool:
        outbox, named = self._users[job.user].outbox, self._named[job.user]
        if outbox.folder(job).path.name in named or (disk_name(job.name) in named and outbox.is_linked(job)):
            return True
        return any(Key(other) in self._store.live for other in self._store.ledger.dependents(job.id))

    async def look(self, users: Set[str]) -> None:
        """Reads these users' live jobs that have come since the last call. It has read them all when it returns."""
        while users and (page := self._store.ledger.live_specs(self._read_up_to, _PAGE)):
            self._read_up_to = page[-1][0]
            scripts: dict[str, list[tuple[str, str]]] = defaultdict(list)
            for job_id, environment, spec in page:
                if (job := self._store.live.get(Key(job_id))) and job.user in users:
                    outbox, options = self._users[job.user].outbox, spec["options"]
                    folder = outbox.folder(job).where
                    cwd = os.path.join(folder, options.get("cwd", ""))
                    texts = [*_texts_in(options), *spec["script"][1:], *self._values_of(environment)]
                    self._named[job.user].update(_entries_named(texts, cwd, outbox))
                    scripts[job.user] += [(f"{folder}/{name}", cwd) for name in spec["script"][:1]]
            for user, files in scripts.items():
                if files:
                    self._named[user] |= await asyncio.to_thread(_named_in_files, files, self._users[user].outbox)
            await give_way()

    def _values_of(self, name: str | None) -> list[str]:
        if name and name not in self._variables:
            environment = self._store.ledger.environments.read(*name.split("/"))
            values = {**environment.inherited, **environment.given}.values() if environment else ()
            self._variables[name] = list(filter(_WAY_INTO_OUTBOX.search, values))
        return self._variables[name] if name else []


def _texts_in(options: Mapping[str, Any]) -> list[str]:
    """The values that may hold a path, from options as the ledger spells them."""
    command = options.get("command", ())
    texts = [options[name] for name in ("cwd", "python", "output") if name in options]
    texts += [command] if isinstance(command, str) else command
    texts += options.get("env", {}).values()
    return texts + [value for values in options.get("param", {}).values() for value in values]


def _named_in_files(files: Iterable[tuple[str, str]], outbox: Outbox) -> set[str]:
    """``files`` are scripts, each with the directory that it runs in."""
    names = set()
    with outbox.account.acting():
        for path, cwd in files:
            with contextlib.suppress(OSError, SpoolError):
                names |= _entries_named([decode(read_start(path, _MOST_SCRIPT))], cwd, outbox)
    return names


def _entries_named(texts: Iterable[str], cwd: str, outbox: Outbox) -> set[str]:
    names, start = set(), f"{outbox.boxes.outbox}/"
    is_in_outbox = f"{os.path.normpath(cwd)}/" == start
    for text in texts if is_in_outbox else filter(_WAY_INTO_OUTBOX.search, texts):
        for word in {text, *_WORD.findall(text)}:
            names.update(re.findall(r"(?:outbox|\.\.)/([^/]+)", word))  # even after a variable
            if (path := os.path.normpath(os.path.join(cwd, word))).startswith(start):
                names.add(path.removeprefix(start).partition("/")[0])
    return names
