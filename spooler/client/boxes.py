"""Finds the caller's own inbox and outbox in a spool. The caller needs no settings for this."""

import contextlib
import os
import time

from spooler.client.connection import DaemonDown, NotYours, send
from spooler.model import api, durable
from spooler.model.errors import SpoolError
from spooler.model.layout import Boxes, Layout, own_name

_ENROLLED_FOR = 1.0

_enrolled: dict[tuple[str, int], tuple[Boxes, float]] = {}
"""The daemon's latest answer for each spool and uid, and when it came."""


def is_shared(layout: Layout) -> bool:
    """Returns whether the spool serves many users, judging by its folders or else by its settings."""
    if os.path.isdir(layout.users):
        return True
    if os.path.isdir(layout.boxes.inbox) or not os.path.exists(layout.settings):
        return False
    from spooler.model.settings import read_settings  # only a spool that has never been started gets this far

    try:
        return read_settings(layout.settings).shared
    except SpoolError:
        return False


def own_boxes(layout: Layout) -> Boxes:
    """Returns the caller's inbox and outbox. On a shared spool they may not exist yet."""
    if not is_shared(layout):
        return layout.boxes
    with contextlib.suppress(FileNotFoundError):
        for name in (own_name(), *os.listdir(layout.users)):
            if is_own(layout.boxes_of(name)):
                return layout.boxes_of(name)
    return layout.boxes_of(own_name())


def is_own(boxes: Boxes) -> bool:
    """Returns whether the caller owns this inbox."""
    try:
        return boxes.inbox.stat().st_uid == os.geteuid()
    except OSError:
        return False


def inbox_for_drop(layout: Layout) -> Boxes:
    """Returns the caller's inbox and outbox, and has the inbox created if this is the caller's first submit."""
    if is_shared(layout):
        try:
            return _enrol(layout)
        except DaemonDown as down:
            if not is_own(boxes := own_boxes(layout)):
                raise SpoolError(f"{down}, and you have no inbox there yet; ask an admin to start it") from None
            return boxes
    existing = [path for path in (layout.boxes.inbox, layout.root) if path.exists()]
    if existing and existing[0].stat().st_uid not in (os.geteuid(), 0 if existing[0] == layout.root else None):
        raise NotYours(layout)
    durable.make_folder(layout.boxes.inbox, 0o700)
    return layout.boxes


def _enrol(layout: Layout) -> Boxes:
    """Asks the daemon once a second, since a loop of submits would otherwise wait for it each time."""
    known = _enrolled.get(key := (str(layout.root), os.geteuid()))
    if not known or time.monotonic() > known[1] + _ENROLLED_FOR or not is_own(known[0]):
        known = _enrolled[key] = layout.boxes_of(send(layout, api.Enrol()).user), time.monotonic()
    return known[0]
