"""Accepts a whole drop, which makes it a job with an id, a ledger row and a folder.

1. The drop is renamed to ``outbox/.intake/ID/NAME``, out of the reach of a later drop of the same name.
2. Its row is committed.
3. It is renamed to ``outbox/NAME@ID``.

Whatever a crash or a full disk leaves in ``.intake`` goes on from step 2 or 3, by whether it has a row. A drop that is
taken although it must not run has the reason beside it, in ``.intake/ID.refusal``, from before step 1.

The pickup has fetched what a drop needs from other filesystems. A crash loses that, so such a drop goes back into the
inbox unless it has its row.
"""

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from spooler.daemon.faults import OngoingFault, is_transient
from spooler.daemon.inbox.admission import Admission
from spooler.daemon.inbox.fetched import Fetched, Fetcher
from spooler.daemon.inbox.reader import Drop, Incomplete, is_own_folder, read_drop, read_each, with_cwd_pattern
from spooler.daemon.launch.directory import with_directory
from spooler.daemon.store.job_spec import JobSpec
from spooler.daemon.store.jobs import JobStore
from spooler.daemon.store.outbox import Outbox, make_writable
from spooler.daemon.store.owed import with_notifications
from spooler.executor.system import disk
from spooler.host.account import Account
from spooler.model import durable
from spooler.model.errors import Refused, SpoolError, explain
from spooler.model.events import Change, Event
from spooler.model.layout import JobFolder
from spooler.model.options import Options
from spooler.model.states import ReasonCode
from spooler.model.status import Request, Status, incomplete, timestamp
from spooler.model.target import TICKET_PREFIX, Key
from spooler.model.text import read_start

log = logging.getLogger(__name__)

_MOST_REFUSAL = 4096
_OVER_A_CAP = ReasonCode.TOO_MANY, ReasonCode.TOO_FAST
"""A drop that is rejected for one of these must not get a command run by way of ``on_end``."""


def _reserved_in(folder: Path | str) -> list[str]:
    return [name for name in JobFolder.RESERVED if disk.is_there(f"{folder}/{name}")]


@contextlib.contextmanager
def _unless_missing(fetched: Fetched) -> Iterator[None]:
    """Refuses a drop that needs a file which the pickup has not fetched, whatever came of reading it without."""
    try:
        yield
    finally:
        if fetched.missing:
            path = fetched.missing[0].where.path
            raise SpoolError(f"it came to need {path} only while it was being accepted; drop it again")


class Intake:
    """Takes one user's drops through the three steps.

    Its callers have taken on the user's rights. The user can write to ``.intake``, so no id in it is trusted.
    """

    def __init__(self, store: JobStore, outbox: Outbox, admission: Admission, fetcher: Fetcher) -> None:
        self.fetcher = fetcher
        self.url_checks = admission.url_checks
        self.unfinished: dict[int, str] = {}
        """The names of the drops that are between steps 1 and 3."""
        self.fault = OngoingFault(f"accept the jobs of {outbox.account.name}")
        self._store = store
        self._outbox = outbox
        self._boxes = outbox.boxes
        self._intake = outbox.boxes.intake
        self._admission = admission
        self._unnumbered: list[int] = []
        self._is_returning = False
        self._fetched: dict[int, Fetched] = {}
        self._admitted = 0

    @property
    def _account(self) -> Account:
        return self._outbox.account

    def recover(self) -> None:
        """Finds the drops that the last daemon left in ``.intake``, for ``resume`` to finish."""
        try:
            names = os.listdir(self._boxes.intake)
        except OSError:
            return
        for name in names:
            if name.endswith(".refusal") and name.removesuffix(".refusal") not in names:  # a crash before step 1
                with contextlib.suppress(OSError):
                    os.unlink(f"{self._intake}/{name}")
        for number in sorted(int(name) for name in names if re.fullmatch("[1-9][0-9]{0,17}", name)):
            known = self._store.ledger.get(Key(number))
            if not known or known.user != self._account.name:
                self._unnumbered.append(number)
            elif known.attempt == 1 and not known.started:
                self.unfinished[number] = known.drop
            else:
                with contextlib.suppress(OSError):
                    os.rmdir(self._boxes.stage(number))

    def _renumber(self) -> None:
        """Gives a new id to each half-accepted drop that never got its row.

        Nobody was told its old id, which may since have gone to another job.
        """
        while self._unnumbered:
            old = self._unnumbered[0]
            try:
                if (names := os.listdir(self._boxes.stage(old))) and not self._return_to_inbox(old, names[0]):
                    new = self._free_id(keeping=old)
                    if new != old and os.path.lexists(self._boxes.refusal(old)):
                        durable.replace(self._boxes.refusal(new), read_start(self._boxes.refusal(old), _MOST_REFUSAL))
                    durable.rename(self._boxes.stage(old), self._boxes.stage(new))
                    self.unfinished[new] = names[0]
                else:
                    os.rmdir(self._boxes.stage(old))
                if old not in self.unfinished:
                    self._drop_refusal(old)
            except (OSError, SpoolError) as error:
                if is_transient(error):
                    raise
            del self._unnumbered[0]

    def _return_to_inbox(self, job_id: int, name: str) -> bool:
        """Puts a half-accepted drop back if it needs a fetch, or follows one that did and so may depend on it."""
        entry, fetched = Path(f"{self._boxes.stage(job_id)}/{name}"), Fetched(self.fetcher)
        if disk.is_there(self._boxes.refusal(job_id)) or disk.is_there(f"{self._boxes.inbox}/{name}"):
            return False
        with contextlib.suppress(Exception), fetched.reading():  # ``_read`` rejects it for that
            fetched.look_ahead(entry, read_drop(entry, self._account.uid).spec.options, self._account)
        self._is_returning = self._is_returning or bool(fetched.missing)
        if self._is_returning:
            durable.rename(entry, self._boxes.inbox / name)
            durable.sync(self._boxes.inbox)
        return self._is_returning

    def _free_id(self, keeping: int = 0) -> int:
        while (job_id := self._store.new_id()) != keeping and disk.is_there(self._boxes.stage(job_id)):
            pass
        if job_id != keeping:
            self._drop_refusal(job_id)  # left by a drop that did not get as far as step 1
        return job_id

    def take(self, drops: Mapping[str, Refused | None], fetched: Mapping[str, Fetched]) -> dict[str, str]:
        """Accepts these inbox entries, or refuses those that have a ``Refused`` beside them.

        Returns the entries that have to stay in the inbox, each with the cause.
        """
        stuck = {}
        for name, refusal in drops.items():
            try:
                job_id = self._move_in(name, refusal)
                if name in fetched:
                    self._fetched[job_id] = fetched[name]
            except OSError as error:
                stuck[name] = f"cannot move it to the outbox: {error.strerror}"
        self.resume()
        return stuck

    def relink(self, name: str) -> None:
        """Puts back a link that was taken away for a drop which was then withdrawn, or took another name."""
        if (
            not name.startswith(TICKET_PREFIX)
            and not disk.is_there(self._boxes.link(name))
            and name not in self.unfinished.values()
        ):
            newest = next((job for job in self._store.ledger.named(self._account.name, name) if job.name == name), None)
            with contextlib.suppress(OSError):
                if newest and self._outbox.has_folder(newest):
                    self._outbox.link(newest)

    def unrecorded(self) -> list[str]:
        """The drops that have left the inbox and are not in the ledger yet."""
        return [name for job_id, name in self.unfinished.items() if not self._store.ledger.get(Key(job_id))]

    def resume(self) -> None:
        """Carries out steps 2 and 3 for every unfinished drop. After an error, the next call tries again."""
        if not self.unfinished and not self._unnumbered:
            return
        try:
            self._renumber()
            rows = {job_id: self._store.ledger.get(Key(job_id)) for job_id in self.unfinished}
            rows |= self._commit([job_id for job_id, row in rows.items() if not row])
            self._move_all_to_outbox(list(filter(None, rows.values())))
        except Exception as error:  # or one user's drop would stop the daemon at each start
            self.fault.report(error)
        else:
            self.fault.clear()

    def _drop_refusal(self, job_id: int) -> None:
        if disk.is_there(self._boxes.refusal(job_id)):
            os.unlink(self._boxes.refusal(job_id))

    def _move_in(self, name: str, refusal: Refused | None) -> int:
        entry = f"{self._boxes.inbox}/{name}"
        if is_own_folder(entry, self._account.uid):
            make_writable(entry)
        durable.make_folder(self._intake, 0o700)
        job_id = self._free_id()
        try:
            if refusal:
                durable.create(self._boxes.refusal(job_id), os.fsencode(f"{refusal.code} {refusal}"))
                durable.sync(self._intake)
            os.mkdir(self._boxes.stage(job_id), 0o755)
            durable.rename(entry, f"{self._boxes.stage(job_id)}/{name}")
        except OSError:
            with contextlib.suppress(OSError):
                self._drop_refusal(job_id)
                os.rmdir(self._boxes.stage(job_id))
            raise
        self.unfinished[job_id] = name
        return job_id

    def _commit(self, job_ids: list[int]) -> dict[int, Status]:
        for job_id in job_ids:
            if not os.path.lexists(f"{self._boxes.stage(job_id)}/{self.unfinished[job_id]}"):
                log.warning("the drop %s was deleted while it was being accepted", self.unfinished.pop(job_id))
        if not (job_ids := [job_id for job_id in job_ids if job_id in self.unfinished]):
            return {}
        # If the row outlived the rename in a power cut, the drop would be taken a second time.
        for folder in (*map(self._boxes.stage, job_ids), str(self._intake), str(self._boxes.inbox)):
            durable.sync(folder)
        self._admitted = 0
        added = self._store.add(map(self._read, job_ids))  # read one by one, so that "after" finds those before it
        self._fetched.clear()
        return {status.id: status for status in added}

    def _read(self, job_id: int) -> tuple[Status, Change, JobSpec]:
        """The drop as a status, the change that accepts or refuses it, and how it is to be run."""
        name, now = self.unfinished[job_id], timestamp()
        entry = Path(f"{self._boxes.stage(job_id)}/{name}")
        status = incomplete(name, self._account.name, ReasonCode.ARRIVING, "")._replace(id=job_id, submitted=now)
        refusal, fetched = self._saved_refusal(job_id), self._fetched.get(job_id) or Fetched(self.fetcher)
        spec, is_whole = JobSpec(), not refusal
        try:
            with fetched.reading(), _unless_missing(fetched):
                spec = (drop := fetched.drop or read_drop(entry, self._account.uid)).spec
                status, where = self._described(status, drop, entry), (entry, drop.spec.options, self._account)
                lines = read_each(*where) if (stored := fetched.long_list(*where)) is None else stored
                spec = with_cwd_pattern(entry, replace(drop.spec, lines=lines) if lines else drop.spec, self._account)
            status = with_directory(self._admission.admit(status, spec, self._admitted), spec, self._outbox)
            self._admitted += not refusal
        except SpoolError as error:
            spec = JobSpec(error.options) if isinstance(error, Incomplete) else spec
            is_whole = is_whole and not isinstance(error, Incomplete)
            refusal = refusal or Refused.of(error, ReasonCode.BAD_DROP)
        except Exception as error:  # one bad drop must not stop the daemon at each start
            log.exception("job %d: cannot read the drop %s", job_id, name)
            refusal = refusal or Refused(ReasonCode.BAD_DROP, f"cannot read the drop: {explain(error)}")
        if refusal:
            fields = {"ended": now, "tasks": None}  # Status.was_withdrawn relies on this time
            spec = self._for_notifications(spec, may_run=is_whole and refusal.code not in _OVER_A_CAP)
            status = with_notifications(status._replace(notify_on=None, on_end=None), spec.options)
            if refusal.code is ReasonCode.CANCELLED:
                return status, Change(Event.WITHDRAW, by=status.user, fields=fields), spec
            return status, Change(Event.REJECT, refusal.code, str(refusal), fields=fields), spec
        if spec.script and spec.script[0] in JobFolder.RESERVED:
            spec = replace(spec, script=(JobFolder.aside(spec.script[0]), *spec.script[1:]))
        return status, Change(Event.ACCEPT_HELD if spec.options.hold else Event.ACCEPT, by=status.user), spec

    def _for_notifications(self, spec: JobSpec, may_run: bool) -> JobSpec:
        """What the ledger keeps of a refused drop's spec: only what is needed to tell its owner, if they asked."""
        asked = spec.options
        urls = () if self.url_checks.problem_with(self._account.name, asked.notify) else asked.notify
        on_end = asked.on_end if may_run else None
        if not (urls or on_end):
            return JobSpec()
        options = Options(cwd=asked.cwd, env=asked.env, notify=urls, notify_on=asked.notify_on, on_end=on_end)
        return JobSpec(options, umask=spec.umask, environment=spec.environment)

    def _saved_refusal(self, job_id: int) -> Refused | None:
        if not disk.is_there(self._boxes.refusal(job_id)):
            return None
        try:
            code, _, reason = os.fsdecode(read_start(self._boxes.refusal(job_id), _MOST_REFUSAL)).partition(" ")
        except (FileNotFoundError, SpoolError):
            return None
        return Refused(ReasonCode.parse(code, ReasonCode.BAD_DROP), reason)

    def _described(self, status: Status, drop: Drop, entry: Path) -> Status:
        options, script = drop.spec.options, drop.spec.script
        held = _reserved_in(entry) if entry.is_dir() else [name for name in JobFolder.RESERVED if name == entry.name]
        moved = [f"the drop's own {name} was moved aside" for name in held]
        default_name = script[0] if script else status.name
        command = script or options.command
        return status._replace(
            name=options.name or default_name,
            kind=drop.kind,
            command=command,
            notes=(*drop.notes, *moved),
            pool=drop.pool,
            git=drop.git,
            request=Request.as_written(options),
        )

    def _move_all_to_outbox(self, jobs: list[Status]) -> None:
        moved, failure = [], None
        for status in jobs:
            try:
                self._move_to_outbox(status)
                moved.append(status)
            except OSError as error:
                failure = error
        durable.sync(self._boxes.outbox)
        for status in moved:
            del self.unfinished[status.id]
            if status.state.is_final:
                log.warning("job %d (%s) %s: %s", status.id, status.name, status.state.predicate, status.reason)
            else:
                log.info("job %d (%s) is accepted", status.id, status.name)
            self._store.enter(status)
            self.relink(status.drop)
        if failure:
            raise failure

    def _move_to_outbox(self, status: Status) -> None:
        """Carries out step 3. Each part of it is safe to repeat."""
        stage, target = self._boxes.stage(status.id), self._outbox.folder(status).where
        entry = f"{stage}/{status.drop}"
        if (is_whole := os.path.lexists(entry)) or (os.path.exists(stage) and os.listdir(stage)):
            folder = JobFolder(entry if is_whole and is_own_folder(entry, self._account.uid) else stage)
            self._make_room(folder)
            durable.rename(folder.where, target)
        self._drop_refusal(status.id)
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(stage)

    def _make_room(self, folder: JobFolder) -> None:
        """Removes the drop's environment file, and renames its files that have names which the spool reserves."""
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            os.unlink(folder.at(JobFolder.environment))
        for name in _reserved_in(folder.where):
            others = (f"{JobFolder.aside(name)}.{number}" for number in itertools.count(2))
            free = next(
                n for n in itertools.chain([JobFolder.aside(name)], others) if not os.path.lexists(folder.path / n)
            )
            durable.rename(folder.path / name, folder.path / free)
