"""File events from an inbox. They are hints: the pickup's scan finds whatever they miss."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from watchdog.events import FileSystemEvent, FileSystemEventHandler
from watchdog.observers.api import ObservedWatch
from watchdog.observers.inotify import InotifyFullEmitter, InotifyObserver
from watchdog.observers.inotify_c import InotifyConstants, Mask

from spooler.model.errors import explain
from spooler.model.layout import is_drop

log = logging.getLogger(__name__)


class _ArrivalEmitter(InotifyFullEmitter):
    """Asks inotify only for entries that arrive in a folder, and for the deletion of the folder itself."""

    def get_event_mask_from_filter(self) -> Mask:
        # Not IN_MOVED_FROM: each drop that we take would hold back later events for half a second, while watchdog
        # waits for the other half of the move.
        return Mask(InotifyConstants.IN_MOVED_TO | InotifyConstants.IN_CREATE | InotifyConstants.IN_DELETE_SELF)


class Observer(InotifyObserver):
    """The thread that delivers file events. All inboxes share it, since inotify instances are limited for each user."""

    def __init__(self) -> None:
        super().__init__(timeout=30)
        self._emitter_class = _ArrivalEmitter


class InboxEvents(FileSystemEventHandler):
    """Watches one inbox, and reports the name of each entry that arrives in it."""

    def __init__(self, observer: Observer, inbox: Path, on_arrival: Callable[[str, bool], None]) -> None:
        """``on_arrival(name, renamed_in)`` is called in the loop's thread, with no name if events were lost."""
        self._observer = observer
        self._inbox = inbox
        self._on_arrival = on_arrival
        self._loop = asyncio.get_running_loop()
        self._watch: ObservedWatch | None = None
        self._inode: int | None = None

    def renew(self) -> None:
        """Sets up the watch, or replaces a dead one.

        A watch gets no more events once its folder is deleted and made again.
        """
        inode = self._inbox.stat().st_ino
        emitters = (emitter for emitter in self._observer.emitters if emitter.watch == self._watch)
        if inode == self._inode and (not self._watch or any(emitter.is_alive() for emitter in emitters)):
            return
        if self._watch:
            with contextlib.suppress(KeyError):
                self._observer.unschedule(self._watch)
        self._inode, self._watch = inode, None
        try:
            self._watch = self._observer.schedule(self, os.path.realpath(self._inbox))
        except OSError as error:
            log.warning("no file events from %s, so drops wait for the next scan: %s", self._inbox, explain(error))

    def dispatch(self, event: FileSystemEvent) -> None:
        if event.event_type in ("moved", "created"):
            name = os.path.basename(os.fsdecode(event.dest_path or event.src_path))
            if is_drop(name):
                self._loop.call_soon_threadsafe(self._on_arrival, name, event.event_type == "moved")
        elif event.event_type != "modified":
            self._loop.call_soon_threadsafe(self._on_arrival, "", False)
