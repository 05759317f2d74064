"""File events from an inbox. They are hints: the pickup's scan finds whatever they miss."""

import asyncio
import logging
import os
from collections.abc import Callable
from pathlib import Path

from watchdog.events import FileSystemEvent, FileSystemEventHandler
from watchdog.observers.inotify import InotifyFullEmitter, InotifyObserver
from watchdog.observers.inotify_c import InotifyConstants, Mask

from spooler.model.errors import explain

log = logging.getLogger(__name__)


class _ArrivalEmitter(InotifyFullEmitter):
    def get_event_mask_from_filter(self) -> Mask:
        # Not IN_MOVED_FROM: each drop that we take would hold back later events for half a second, while watchdog
        # waits for the other half of the move.
        return Mask(InotifyConstants.IN_MOVED_TO | InotifyConstants.IN_CREATE | InotifyConstants.IN_DELETE_SELF)


class _ArrivalObserver(InotifyObserver):
    def __init__(self) -> None:
        super().__init__(timeout=30)
        self._emitter_class = _ArrivalEmitter


class Watch(FileSystemEventHandler):
    def __init__(self, inbox: Path, on_arrival: Callable[[str, bool], None]) -> None:
        """``on_arrival(name, renamed_in)`` is called in the loop's thread, with no name if events were lost."""
        self._inbox = inbox
        self._on_arrival = on_arrival
        self._loop = asyncio.get_running_loop()
        self._observer: InotifyObserver | None = None
        self._watched: int | None = None

    def renew(self) -> None:
        """An observer goes deaf when its folder is deleted and made again."""
        inode = self._inbox.stat().st_ino
        if inode == self._watched and (not self._observer or all(e.is_alive() for e in self._observer.emitters)):
            return
        self.stop()
        self._watched = inode
        self._observer = _ArrivalObserver()
        self._observer.start()
        try:
            self._observer.schedule(self, os.path.realpath(self._inbox))
        except OSError as error:
            log.warning("no file events from %s, so drops wait for the next scan: %s", self._inbox, explain(error))
            self.stop()

    def stop(self) -> None:
        if self._observer:
            self._observer.stop()
            self._observer.join()
        self._observer = None

    def dispatch(self, event: FileSystemEvent) -> None:
        if event.event_type in ("moved", "created"):
            name = os.path.basename(os.fsdecode(event.dest_path or event.src_path))
            self._loop.call_soon_threadsafe(self._on_arrival, name, event.event_type == "moved")
        elif event.event_type != "modified":
            self._loop.call_soon_threadsafe(self._on_arrival, "", False)
