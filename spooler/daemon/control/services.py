"""The stages that a request's handler may call on."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from spooler.daemon.context import Context
from spooler.daemon.control.clean import Cleaner
from spooler.daemon.inbox.admission import Admission
from spooler.daemon.inbox.inboxes import Inboxes
from spooler.daemon.running.card_poller import CardPoller
from spooler.daemon.running.dispatcher import Dispatcher
from spooler.daemon.running.live_use import LiveUse


@dataclass(frozen=True)
class Services:
    """The running daemon, as the control socket sees it."""

    context: Context
    admission: Admission
    inboxes: Inboxes
    dispatcher: Dispatcher
    card_poller: CardPoller
    live_use: LiveUse
    cleaner: Cleaner
    tasks: asyncio.TaskGroup
    """The task group for work that must go on even if its client hangs up."""
    stop: Callable[[], None]
    reload: Callable[[], Awaitable[list[str]]]
    """Reads the settings again, and returns what went wrong."""
    settings_fault: Callable[[], str | None]
    """What was wrong with the settings when they were last read."""
