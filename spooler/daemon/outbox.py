"""What the daemon writes in an outbox: status files, and the link to the newest job of each name.

Users and their jobs can change anything here, so nothing that is read back is relied on.
"""

import contextlib
import json
import logging
import os

from spooler.model import durable
from spooler.model.layout import Boxes, JobFolder, id_in
from spooler.model.status import Status

log = logging.getLogger(__name__)


class Outbox:
    def __init__(self, boxes: Boxes) -> None:
        self.boxes = boxes
        self._hidden: dict[str, str] = {}

    def folder(self, status: Status) -> JobFolder:
        return self.boxes.folder(status.name, status.id)

    def last_id(self) -> int:
        return max((id_in(name) or 0 for name in os.listdir(self.boxes.outbox)), default=0)

    def write_status(self, status: Status) -> None:
        """Not synced, since the ledger has it. See ``sync_status``."""
        text = json.dumps(status.to_json(), indent=2) + "\n"
        durable.replace(self.folder(status).status, text.encode(), synced=False)

    def sync_status(self, status: Status) -> None:
        folder = self.folder(status)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            durable.sync(folder.status)
            durable.sync(folder.path)

    def link(self, status: Status) -> None:
        self._point(status.name, self.folder(status).path.name)

    def hide_link(self, name: str) -> None:
        """While a new drop of this name is on its way in, the earlier job's result must not pass for its own."""
        link = self.boxes.link(name)
        with contextlib.suppress(OSError):
            if id_in(target := os.readlink(link)):
                link.unlink()
                self._hidden[name] = target

    def restore_link(self, name: str) -> None:
        """For a drop that was withdrawn, or that took another name."""
        if target := self._hidden.pop(name, None):
            with contextlib.suppress(OSError):
                self._point(name, target)

    def _point(self, name: str, target: str) -> None:
        link = self.boxes.link(name)
        if os.path.lexists(link):
            current = id_in(os.readlink(link)) if link.is_symlink() else None
            if current is None:
                log.warning("%s is not one of the spool's links, so it stays; the job is in %s", link, target)
            if current is None or current >= (id_in(target) or 0):
                return
        temporary = self.boxes.outbox / ".link.new"
        temporary.unlink(missing_ok=True)
        temporary.symlink_to(target)
        durable.rename(temporary, link)
