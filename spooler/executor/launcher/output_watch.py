"""Works out which bytes of an ``output`` file are a job's own, while the job appends to it directly.

While a job has the file to itself, all that is appended is taken as its own. Once other jobs have it open too, the
evidence is the position of each job's open file, which is where its last write ended. Bytes that lie past this job's
position and that another job claims are not this job's, and are left out of its span. Where two jobs' claims overlap,
both wrote between two looks, and their output is mixed. So is all output beside a job whose position cannot be had:
another user's, or one whose launcher is stopped or dead.

It all runs in threads, so that a hung filesystem cannot keep the launcher from enforcing the job's limits.
"""

from __future__ import annotations

import contextlib
import os
import stat
import threading
from collections.abc import Sequence

from ..protocol import Launch
from ..system import disk, output_span
from ..system.output_peers import Claim, Peers
from ..system.output_span import Doubt, Part, Span
from .handover import Handover

_PAUSE, _PAUSE_PER_PEER = 0.25, 0.05


class OutputWatch:
    """Keeps the spans of one attempt's ``output`` and ``error`` up to date, from their opening until ``finish``."""

    def __init__(self, launch: Launch, handover: Handover) -> None:
        self._files = {1: (launch.stdout, launch.output or ""), 2: (launch.stderr, launch.error or "")}
        self._handover = handover
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def finish(self) -> dict[str, Doubt | None]:
        """Closes the spans, and returns the doubt of each, by its log. Call it once the job's processes are gone."""
        self._is_over.set()
        self._handover.end()
        self._thread.join()
        doubts = {}
        for log, _ in self._files.values():
            with contextlib.suppress(OSError):
                if span := output_span.current(log, is_over=True):
                    doubts[log] = span.doubt
        return doubts

    def _run(self) -> None:
        threads = []
        while files := self._handover.take():
            stream, output, release = files
            thread = threading.Thread(target=self._watch, args=(*self._files[stream], output, release), daemon=True)
            try:
                thread.start()
                threads.append(thread)
            except RuntimeError:
                os.close(output)
                os.close(release)
        for thread in threads:
            thread.join()

    def _watch(self, log: str, path: str, output: int, release: int) -> None:
        # After an error, or if no thread can start, the span stays open. Readers then say that its end is unknown.
        with contextlib.suppress(OSError, RuntimeError), open(output, "wb", 0), open(release, "wb", 0) as holds_job:
            found = os.fstat(output)
            span = Span(path, found.st_dev, found.st_ino, ((found.st_size, found.st_size),))
            if not stat.S_ISREG(found.st_mode):
                _save(log, span._replace(is_closed=True, doubt=Doubt.NOT_KEPT))
                return
            with contextlib.ExitStack() as cleanup:
                tracker = _Tracker(log, span, output, cleanup)
                holds_job.close()
                while not self._is_over.wait(tracker.pause):
                    tracker.look()
                tracker.close()


def _save(log: str, span: Span) -> None:
    disk.when_there_is_room(lambda: output_span.save(log, span, synced=True))


class _Tracker:
    """The span of a job that appends to a regular file, and what the other jobs there have claimed.

    The watch's thread looks at the file and asks the other launchers. A second thread answers them, so that two which
    ask at once do not wait for each other.
    """

    def __init__(self, log: str, span: Span, output: int, cleanup: contextlib.ExitStack) -> None:
        self._log, self._output = log, output
        self._saved: Span | None = None
        self._lock = threading.Lock()
        self._position = 0
        self._size_when_asked = -1
        self._claims: dict[str, Claim] = {}
        """The latest claim of each job that is running, or that has ended and reaches past our last part."""
        self._ended: set[str] = set()
        """The launchers whose final claim has come since we last began to ask."""
        self._has_begun = self._is_final = False
        self._is_blind = False
        """True once some job may have written anywhere, so that claims no longer prove a byte to be ours."""
        self._has_strays = False
        """True once bytes have come that no job's position accounts for, as from a job that opened the file anew."""
        self._reader: int | None = None
        with contextlib.suppress(PermissionError):  # then its owner cannot read the logs either
            self._reader = os.open(f"/proc/self/fd/{output}", os.O_RDONLY)
            cleanup.callback(os.close, self._reader)
        self._span = self._with_checksum(span)
        _save(log, self._span._replace(is_alone=False))  # first, so that whatever fails below leaves an open span
        self._peers = Peers(output)
        self._server = threading.Thread(target=self._peers.serve, args=(self._answer,), daemon=True)
        self._server.start()
        cleanup.callback(self._stop_answering)
        self._ask(self._peers.names())
        with self._lock:
            size = os.fstat(output).st_size
            self._span, self._has_begun = self._with_checksum(span._replace(parts=((size, size),))), True
            self._update()

    @property
    def pause(self) -> float:
        """How long to wait for the next look. It grows with the number of jobs, since each may ask all the others."""
        return _PAUSE + _PAUSE_PER_PEER * len(self._claims)

    def look(self) -> None:
        """Brings the span up to date, and asks the other launchers if the file has changed and that can still help."""
        size = os.fstat(self._output).st_size
        with self._lock:
            self._update()
            must_ask = size != self._size_when_asked and self._span.doubt is not Doubt.MIXED
            running = self._running()
        if must_ask and running:
            self._size_when_asked = size
            self._ask(running)
            with self._lock:
                self._update(size)

    def close(self) -> None:
        """Saves the final span, and leaves the other launchers our final claim."""
        size = os.fstat(self._output).st_size
        with self._lock:
            self._update()
        self._ask(self._peers.names())
        with self._lock:
            self._update(size)
            self._is_final = True
        self._ask(self._peers.names())
        self._stop_answering()  # first, since a launcher that did not wait for us may have left a claim unread
        with self._lock:
            self._note_overlap()
            span = self._with_checksum(self._span._replace(is_closed=True))
        disk.sync(f"/proc/self/fd/{self._output}")  # so that no crash leaves a checksum without its bytes
        _save(self._log, span)

    def _stop_answering(self) -> None:
        self._peers.stop()
        self._server.join()

    def _running(self) -> set[str]:
        return {name for name, claim in self._claims.items() if not claim.is_final}

    def _own_claim(self) -> Claim:
        parts = self._span.parts if self._has_begun else ((0, 0),)
        return Claim(self._peers.name, None if self._has_strays else parts, self._is_final)

    def _ask(self, names: set[str]) -> None:
        """Exchanges claims with these launchers, and with all that are known to be running.

        Once replies can prove nothing, it waits for none. So a stopped launcher delays a job only once.
        """
        with self._lock:
            own, expected = self._own_claim(), self._running()
            self._ended.clear()
        claims = self._peers.exchange(names | expected, own, wants_replies=not self._is_blind)
        with self._lock:
            for claim in claims:
                self._hear(claim)
            for name in expected - {claim.name for claim in claims}:
                if name in self._running():  # its launcher has died, and its job may still be writing
                    self._hear(Claim(name, None, is_final=True))

    def _answer(self, claim: Claim) -> Claim:
        with self._lock:
            if not self._running() and not claim.is_final:
                self._update()  # a newcomer writes only after our reply, so what is there so far is ours
            self._hear(claim)
            self._update()
            return self._own_claim()

    def _hear(self, claim: Claim) -> None:
        if claim.name not in self._ended:  # a reply may be handled after a later message
            self._claims[claim.name] = claim
            self._is_blind |= claim.parts is None
            if claim.is_final:
                self._ended.add(claim.name)

    def _update(self, accounted_for: int = 0) -> None:
        """Brings the span up to date with the file and the claims, and saves it if a reader needs to know.

        ``accounted_for`` is a size that the file had before all the other launchers were asked.
        """
        if not self._has_begun or self._is_final:
            return
        position = os.lseek(self._output, 0, os.SEEK_CUR)  # after the claims came, and before the size
        size = os.fstat(self._output).st_size
        has_written, self._position = position != self._position, position
        if size < max(self._span.parts[-1][1], position if has_written else 0) or not self._is_intact():
            self._begin_anew()
        if has_written:
            self._span = self._span.up_to(min(position, size))
        self._leave_out_claimed()
        self._take_unclaimed(min(accounted_for, size) if self._running() else size)
        self._note_overlap()
        is_alone = not (self._is_blind or self._running() or self._claims_ahead())
        self._span = self._with_checksum(self._span._replace(is_alone=is_alone))
        self._save_for_readers()

    def _is_intact(self) -> bool:
        return self._with_checksum(self._span).checksum == self._span.checksum

    def _with_checksum(self, span: Span) -> Span:
        return span if self._reader is None else span._replace(checksum=span.checksum_in(self._reader))

    def _begin_anew(self) -> None:
        """Starts over after the file was truncated or rewritten, which makes every offset so far meaningless."""
        self._span = self._span._replace(parts=((0, 0),), rewrites=self._span.rewrites + 1, doubt=Doubt.REWRITTEN)
        self._claims = {name: Claim(name, None) for name in self._running()}

    def _claims_ahead(self) -> list[Claim]:
        """Returns the claims that reach past the end of our last part."""
        return [claim for claim in self._claims.values() if _end_of(claim.parts) > self._span.parts[-1][1]]

    def _leave_out_claimed(self) -> None:
        """Begins a new part after what other jobs have written since our last write."""
        end = max((_end_of(claim.parts) for claim in self._claims_ahead()), default=0)
        written = tuple(part for part in self._span.parts if part[0] < part[1])
        if end and len(written) < output_span.MOST_PARTS and end <= os.fstat(self._output).st_size:
            self._span = self._span._replace(parts=(*written, (end, end)))

    def _take_unclaimed(self, size: int) -> None:
        """Takes the bytes before ``size`` that no job claims. The job may have opened the file anew to write them."""
        if size > max([self._span.parts[-1][1], *(_end_of(claim.parts) for claim in self._claims.values())]):
            self._span = self._span.up_to(size)
            if self._running() and not self._is_blind:  # so may any of the others
                self._has_strays = self._is_blind = True

    def _note_overlap(self) -> None:
        """Marks the span as mixed if a claim overlaps it, and forgets the final claims that it has left behind."""
        parts = self._span.parts
        is_mixed = any(_overlap(parts, claim.parts or ()) for claim in self._claims.values())
        if is_mixed or (self._is_blind and self._span.length):
            self._span = self._span._replace(doubt=self._span.doubt or Doubt.MIXED)
        self._claims = {
            name: claim
            for name, claim in self._claims.items()
            if not claim.is_final or _end_of(claim.parts) > parts[-1][1]
        }

    def _save_for_readers(self) -> None:
        """Saves the span, unless it has only grown while the job is alone, which readers see from the file's size."""
        seen = self._saved.up_to(self._span.parts[-1][1]) if self._saved and self._saved.is_alone else self._saved
        if self._span != seen:
            with contextlib.suppress(OSError):  # it is tried again at the next look
                output_span.save(self._log, self._span, synced=False)
                self._saved = self._span


def _end_of(parts: Sequence[Part] | None) -> int:
    """Returns where the last byte in these parts ends, or 0 if they have none."""
    return max((end for start, end in parts or () if start < end), default=0)


def _overlap(ours: Sequence[Part], theirs: Sequence[Part]) -> bool:
    return any(max(start, since) < min(end, until) for start, end in ours for since, until in theirs)
