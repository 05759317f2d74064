"""The pickup, which checks each entry of an inbox until it is whole, and then hands it to the intake."""

import asyncio
import contextlib
import logging
import math
import os
import stat
import time
from collections.abc import Container, Iterator
from dataclasses import dataclass

from spooler.daemon.context import Context
from spooler.daemon.faults import RETRY_AFTER, OngoingFault
from spooler.daemon.inbox.completeness import DropCheck, TakesLong, check_drop
from spooler.daemon.inbox.fetched import Fetched
from spooler.daemon.inbox.inotify import InboxEvents, Observer
from spooler.daemon.inbox.intake import Intake
from spooler.daemon.users import User
from spooler.daemon.wakeup import Broadcast, Wakeup
from spooler.host.account import Account
from spooler.model.errors import Refused, SpoolError, explain
from spooler.model.layout import is_drop
from spooler.model.options import Options
from spooler.model.states import ReasonCode
from spooler.model.status import Status, incomplete
from spooler.model.target import named_task, parse_target
from spooler.model.units import format_duration

log = logging.getLogger(__name__)

SCAN_EVERY = 2.0
_BATCH = 64  # the most drops in one commit, and in one turn of the loop
_TURN = 0.02
_SCAN_STEP = 1000
_MOST_ARRIVALS = 50_000  # more are left for a later scan
_THREADS = 2


@dataclass
class _Arrival:
    """What the pickup knows about one entry of the inbox."""

    renamed_in: int | None = None
    """The inode that was renamed to this name."""
    signature: int | None = None
    still_since: float = 0.0
    looked: float = -math.inf
    due: float = 0.0
    """When to look again. Infinite while a thread is looking."""
    check: DropCheck | None = None
    """The result that this thread left."""
    reason: str = "not looked at yet"
    code: ReasonCode = ReasonCode.INCOMPLETE
    """The reason code that the drop gets if it is refused."""
    stuck: bool = False
    is_incomplete: bool = False
    job_name: str | None = None
    """The drop's ``name`` option."""
    fetched: Fetched | None = None
    is_hung: bool = False
    """Whether a path that it needs does not answer."""
    awaits_url_check: bool = False


class Pickup:
    """Finds the drops in one user's inbox, and decides when each is ready to be accepted.

    It touches the inbox only with the owner's rights, and in turns short enough to hold up no one else.
    """

    def __init__(self, context: Context, user: User, intake: Intake, observer: Observer) -> None:
        self.looks = Broadcast[None]()
        """Publishes after each look at the inbox."""
        self._resources = context.resources
        self._slows_floods = context.kind.slows_floods
        self._user = user
        self._outbox = outbox = user.outbox
        self._inbox = outbox.boxes.inbox
        self._intake = intake
        self._arrivals: dict[str, _Arrival] = {}
        self._names_in_intake: dict[str, str] = {}
        """The ``name`` options of drops that are stuck in the intake, so that those names do not find an earlier job.
        """
        self._wake = Wakeup()
        self._scan_due = 0.0
        self._scanning: Iterator[bool] | None = None
        self._threads = asyncio.Semaphore(_THREADS)
        self._checks: set[asyncio.Task[None]] = set()
        self._fault = OngoingFault(f"take the drops of {outbox.account.name}")
        self._events = InboxEvents(observer, self._inbox, self.notice)

    @property
    def _account(self) -> Account:
        return self._outbox.account

    def notice(self, name: str, renamed_in: bool) -> None:
        """Has this entry checked now. With no name, it has the whole inbox scanned."""
        if not name:
            self._scan_due = 0.0
        elif is_drop(name) and "/" not in name and (renamed_in or len(self._arrivals) < _MOST_ARRIVALS):
            try:
                with self._account.acting():
                    inode = os.lstat(f"{self._inbox}/{name}").st_ino
            except (OSError, ValueError):
                return
            known = self._arrivals.get(name)
            if not known or known.renamed_in != (inode if renamed_in else None):
                self._remove(name)  # a client's request may have come ahead of the file events
                self._arrivals[name] = _Arrival(inode if renamed_in else None)
        self._wake.set()

    def waiting(self, name: str) -> Status | None:
        """The drop that has this name or will give it to its job, if it is in the inbox or on its way out."""
        if name and name not in self._arrivals:
            self.notice(name, renamed_in=False)
        by_option = (entry for entry, arrival in reversed(self._arrivals.items()) if arrival.job_name == name)
        entry = name if name in self._arrivals else next(by_option, None)
        if entry and os.path.lexists(self._inbox / entry):
            arrival = self._arrivals[entry]
            code = ReasonCode.STUCK if self._fault.cause or arrival.stuck else ReasonCode.ARRIVING
            code = ReasonCode.PATH if arrival.is_hung and not self._fault.cause else code
            status = incomplete(entry, self._account.name, code, self._fault.cause or arrival.reason)
            return status._replace(name=arrival.job_name or entry)
        for entry in reversed(self._intake.unrecorded()):
            if name in (entry, job_name := self._names_in_intake.get(entry, entry)):
                status = incomplete(
                    entry, self._account.name, ReasonCode.STUCK, self._intake.fault.cause or "being accepted"
                )
                return status._replace(name=job_name)
        return None

    def all_waiting(self) -> list[Status]:
        with contextlib.suppress(OSError), self._account.acting():
            next(self._scan())
        names = dict.fromkeys([*self._intake.unrecorded(), *self._arrivals])
        return [status for status in map(self.waiting, names) if status]

    def withdraw(self, name: str) -> None:
        """Makes a waiting drop a cancelled job, so that its files are kept."""
        if name in self._intake.unrecorded():
            raise SpoolError(
                f"the drop {name} is being accepted; kill it once it has an id: {self._intake.fault.cause}"
            )
        with self._account.acting():
            if stuck := self._intake.take({name: Refused(ReasonCode.CANCELLED, "withdrawn")}, {}):
                raise SpoolError(f"the drop {name} is not cancelled: {stuck[name]}")
            self._forget(name)

    async def run(self) -> None:
        while True:
            self._wake.clear()
            began = time.monotonic()
            try:
                if began >= self._scan_due:
                    self._events.renew()
                with self._account.acting():
                    self._look()
                self._fault.clear()
                due = min([self._scan_due, *(arrival.due for arrival in self._arrivals.values())])
            except Exception as error:  # whatever one user's inbox provokes must not stop the daemon
                self._fault.report(error)
                due = time.monotonic() + RETRY_AFTER
            self.looks.publish(None)
            # With more to do on a shared spool, rest for as long as this took, which leaves the loop to the others.
            is_flooded = self._slows_floods and (due <= time.monotonic() or self._wake.is_set())
            await asyncio.sleep(time.monotonic() - began if is_flooded else 0)
            await self._wake.wait(due - time.monotonic())

    def _look(self) -> None:
        if time.monotonic() >= self._scan_due:
            self._intake.resume()
            scan, self._scanning = self._scanning or self._scan(), None
            if next(scan):
                self._scan_due = time.monotonic() + SCAN_EVERY
            else:
                self._scanning = scan
        self._check_inbox()
        now = time.monotonic()
        ready: dict[str, Refused | None] = {}
        for name in [name for name, arrival in self._arrivals.items() if arrival.due <= now][:_BATCH]:
            arrival = self._arrivals[name]
            try:
                if self._is_ready(name, arrival, ready):
                    ready[name] = Refused(arrival.code, arrival.reason) if arrival.reason else None
            except FileNotFoundError:
                self._forget(name)
            except Exception as error:
                self._set_back(name, explain(error))
            if time.monotonic() > now + _TURN:
                break
        fetched = {name: found for name in ready if (found := self._arrivals[name].fetched)}
        refused = self._intake.take(ready, fetched) if ready else {}
        for name in ready:
            if name in refused:
                self._set_back(name, refused[name])
            else:
                self._forget(name)

    def _scan(self) -> Iterator[bool]:
        """Lists the inbox in steps, and yields True after the last step.

        Entries for which no file event came are noticed in the order in which they arrived.
        """
        unseen: list[tuple[int, str]] = []
        with os.scandir(self._inbox) as entries:
            for count, entry in enumerate(entries, 1):
                if entry.name not in self._arrivals and is_drop(entry.name) and len(unseen) < _MOST_ARRIVALS:
                    with contextlib.suppress(FileNotFoundError):
                        unseen.append((entry.stat(follow_symlinks=False).st_ctime_ns, entry.name))
                if count % _SCAN_STEP == 0:
                    yield False
        for count, (_, name) in enumerate(sorted(unseen), 1):
            if name not in self._arrivals:
                self.notice(name, renamed_in=False)
            if count % _SCAN_STEP == 0:
                yield False
        yield True

    def _check_inbox(self) -> None:
        """Raises a SpoolError if the user is barred, or if anyone else could put a drop in the inbox.

        Whatever is in an inbox runs as its owner.
        """
        found = self._inbox.stat()
        if barred := self._user.barred:
            raise SpoolError(barred)
        if found.st_uid != self._account.uid:
            raise SpoolError(f"{self._inbox} belongs to uid {found.st_uid}, not to {self._account.name}")
        if found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise SpoolError(f"others can write to the inbox; check what is in it, then run chmod go-w {self._inbox}")

    def _is_ready(self, name: str, arrival: _Arrival, ahead: Container[str]) -> bool:
        """Whether to take a drop now. Its ``reason`` is then empty if it is whole, and otherwise says why it is not."""
        self._outbox.unlink(name)  # the earlier job's result must not pass for this drop's
        settings = self._resources.settings
        fetched = arrival.fetched = arrival.fetched or Fetched(self._intake.fetcher)
        seen, arrival.check = arrival.check or self._check(name, arrival, fetched), None
        if seen is None:
            return False
        if seen.excess:
            arrival.code, arrival.reason = ReasonCode.TOO_LARGE, seen.excess
            return True
        arrival.job_name, arrival.is_incomplete = seen.options.name, bool(seen.missing)
        if arrival.job_name:
            self._outbox.unlink(arrival.job_name)
        if fetched.missing:
            self._fetch(name, arrival, fetched)
            return False
        fetched.cancel()
        arrival.is_hung = False
        if not seen.synced:
            fetched.clear()
        now = time.monotonic()
        if seen.contents.signature != arrival.signature:
            age = 0.0 if seen.synced else max(0.0, self._inbox_time() - seen.contents.changed)
            # A clock that was stepped forward makes the drop seem older, so its age is bounded. It cannot predate the
            # last look. At the first look, its age may let it settle, but not count as abandoned.
            arrival.still_since = max(now - min(age, settings.settle), arrival.looked)
            arrival.signature = seen.contents.signature
        arrival.looked = now
        dependency = self._waiting_dependency(name, seen.options, ahead) if seen.synced else None
        if seen.synced and not dependency:
            if (urls := seen.options.notify) and not self._intake.url_checks.is_checked(
                self._account, urls, self._recheck
            ):
                arrival.reason, arrival.due = "checking the URLs of notify", now + SCAN_EVERY
                arrival.awaits_url_check = True
                return False
            arrival.reason, fetched.drop = "", seen.drop
            return True
        missing = f"it depends on {dependency}, which is not accepted yet" if dependency else seen.missing
        still_for = now - arrival.still_since
        if missing and still_for >= max(settings.abandon_after, settings.settle):
            arrival.reason = f"left incomplete for {format_duration(settings.abandon_after)}: {missing}"
            return True
        arrival.reason = missing or f"waiting until nothing in it has changed for {format_duration(settings.settle)}"
        awaited = self._arrivals.get(dependency or "")
        arrival.stuck = bool(awaited and (awaited.is_incomplete or awaited.stuck or awaited.is_hung))
        pause = min(SCAN_EVERY, max(0.1, still_for / 4)) if missing else min(SCAN_EVERY, settings.settle - still_for)
        arrival.due = now + pause
        return False

    def _recheck(self) -> None:
        """Has the drops looked at again that waited for a check of URLs."""
        for arrival in self._arrivals.values():
            if arrival.awaits_url_check and arrival.due < math.inf:
                arrival.awaits_url_check, arrival.due = False, 0.0
        self._wake.set()

    def _fetch(self, name: str, arrival: _Arrival, fetched: Fetched) -> None:
        """Has the drop's missing files fetched. It is still checked now and then, in case its owner changes it."""

        def on_wait(reason: str) -> None:
            arrival.reason, arrival.is_hung = reason, True
            self._wake.set()

        def on_done(failure: str | None) -> None:
            arrival.is_hung = False
            if failure:
                fetched.clear()
            if arrival.due < math.inf:
                arrival.due = 0.0
                if failure:
                    self._set_back(name, failure)
            self._wake.set()

        arrival.is_incomplete, arrival.due = False, time.monotonic() + SCAN_EVERY
        if fetched.fetch(on_wait, on_done):
            arrival.reason, arrival.is_hung = f"reading {fetched.missing[0].where.path}", False

    def _waiting_dependency(self, name: str, options: Options, ahead: Container[str]) -> str | None:
        """The name of a drop in the inbox that this one depends on, if there is one.

        Accepting this one first would bind it to an older job of that name, or to none.
        """
        jobs = (*options.after, *options.after_any)
        names = {*map(parse_target, jobs), *(task[0] for task in map(named_task, jobs) if task)}
        is_earlier = True
        for other, arrival in self._arrivals.items() if any(isinstance(job, str) for job in names) else ():
            is_earlier = is_earlier and other != name
            if other != name and other not in ahead and (other in names or (is_earlier and arrival.job_name in names)):
                return other
        return None

    def _check(self, name: str, arrival: _Arrival, fetched: Fetched) -> DropCheck | None:
        """Checks a drop. For a large one it returns None and lets a thread check, so that no other drop waits."""
        entry = self._inbox / name
        renamed_in = arrival.renamed_in == entry.lstat().st_ino
        is_settled = time.monotonic() - arrival.still_since >= self._resources.settings.settle
        settled = arrival.signature if is_settled else None

        account = self._account

        def look(small_only: bool) -> DropCheck:
            with account.acting(), fetched.reading():
                seen = check_drop(entry, account.uid, renamed_in=renamed_in, settled=settled, small_only=small_only)
                if seen.synced:
                    fetched.look_ahead(entry, seen.options, account)
                return seen

        async def look_in_thread() -> None:
            async with self._threads:
                with contextlib.suppress(Exception):
                    arrival.check = await asyncio.to_thread(look, False)
            arrival.due = time.monotonic() + (0 if arrival.check else RETRY_AFTER)
            self._wake.set()

        try:
            return look(small_only=True)
        except TakesLong:
            arrival.due = math.inf
            if renamed_in and not arrival.is_hung:
                arrival.reason = "being written to the disk"
            self._checks.add(task := asyncio.create_task(look_in_thread()))
            task.add_done_callback(self._checks.discard)
            return None

    def _inbox_time(self) -> float:
        """The present time by the clock that stamps the inbox's files. On NFS that is the server's clock."""
        os.utime(self._inbox)
        return self._inbox.stat().st_ctime

    def _set_back(self, name: str, cause: str) -> None:
        arrival = self._arrivals[name]
        if not arrival.stuck:
            log.warning("cannot take the drop %s, and will keep trying: %s", name, cause)
        arrival.reason, arrival.stuck, arrival.due = cause, True, time.monotonic() + RETRY_AFTER

    def _remove(self, name: str) -> _Arrival | None:
        if (arrival := self._arrivals.pop(name, None)) and arrival.fetched:
            arrival.fetched.cancel()
        return arrival

    def _forget(self, name: str) -> None:
        arrival = self._remove(name)
        if not self._intake.unfinished:
            self._names_in_intake.clear()
        elif arrival and arrival.job_name and name in self._intake.unfinished.values():
            self._names_in_intake[name] = arrival.job_name
            return
        for hidden in filter(None, (name, arrival and arrival.job_name)):
            self._intake.relink(str(hidden))
