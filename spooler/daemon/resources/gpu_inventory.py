"""The spool's GPUs: which there are, which are fit for use, and who is on each."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from spooler.daemon.scheduling.scheduler import why_unavailable
from spooler.host import processes
from spooler.host.gpus import Card, NoNvml, Nvml
from spooler.model.states import ReasonCode
from spooler.model.status import Status
from spooler.model.target import Key

log = logging.getLogger(__name__)

BUSY_POLL, IDLE_POLL = 1.0, 60.0
FRESH_FOR = 3.0
_LASTING = ("index", "name", "uuid", "mem", "minor")
"""The fields of a card that are remembered through restarts."""

JobsByPid = Callable[[], Awaitable[Mapping[int, Status]]]
"""A function that finds the running job that each pid belongs to."""


class GpuInventory:
    """Keeps the result of the last check of the cards, and remembers the cards that it has seen before."""

    def __init__(self, known: Iterable[dict[str, Any]], remember: Callable[[list[dict[str, Any]]], None]) -> None:
        self.no_nvml: str | None = None
        self.use: dict[Key, int] = {}
        """For each job, the most memory that it has on any one of its cards."""
        self._remember = remember
        self._nvml = Nvml()
        self._asking = asyncio.Lock()
        self._known = [Card(**card) for card in known]
        self._found = self._known
        self._checked = -math.inf
        self._logged_reasons: set[str] = set()

    @property
    def age(self) -> float:
        return time.monotonic() - self._checked

    def chosen(self, indices: tuple[int, ...] | None) -> tuple[Card, ...]:
        """The cards with these indices, or all. Those that were here once and are missing now still count."""
        if not (self._found or self._known or indices):
            return ()
        present = {card.uuid for card in self._found}
        gone = self.no_nvml or "it is missing"
        missing = [replace(card, trouble=gone) for card in self._known if card.uuid not in present]
        missing.sort(key=lambda card: any(card.index == found.index for found in self._found))
        cards = [*self._found, *missing[: max(0, len(self._known) - len(self._found))]]
        if indices is None:
            return tuple(cards)
        unseen = "NVML does not know it" if self._known or (self._checked > 0 and not self.no_nvml) else None
        return tuple(next((card for card in cards if card.index == i), Card(i, trouble=unseen)) for i in indices)

    async def check(self, jobs_by_pid: JobsByPid) -> None:
        async with self._asking:
            try:
                found, self.no_nvml = await self._nvml.cards(), None
            except NoNvml as error:
                found, self.no_nvml = [], str(error)
            jobs = await jobs_by_pid() if any(card.processes for card in found) else {}
            self.use = {}
            self._found = [self._with_holder(self._completed(card), jobs) for card in found]
            self._checked = time.monotonic()
        self._update_known()
        reasons = {text: card for card in self.chosen(None) if (text := why_unavailable(card))}
        for text in sorted(reasons.keys() - self._logged_reasons):
            log.log(logging.WARNING if reasons[text].trouble else logging.INFO, "%s", text)
        self._logged_reasons = set(reasons)

    async def close_nvml(self) -> None:
        """Ends the NVML helper process, so that the driver can be unloaded."""
        async with self._asking:
            await self._nvml.close()
            self._found = [replace(card, holder=None) for card in self._found]
            self._checked, self.use = -math.inf, {}

    def _completed(self, card: Card) -> Card:
        """Fills in a failed card's name and size from an earlier check, since the card cannot report them."""
        known = next((known for known in self._known if known.index == card.index), None)
        return replace(known, trouble=card.trouble) if known and card.trouble else card

    def _with_holder(self, card: Card, jobs: Mapping[int, Status]) -> Card:
        outsiders = []
        used: dict[Key, int] = {}
        for pid, size in card.processes:
            job = jobs.get(pid)
            if job and job.reason_code == ReasonCode.DISK:  # it has lent its cards, but has not let go of this one
                outsiders.append(f"job {job.key}, which waits for room on the disk")
            elif job and card.index in job.allocation.gpus:
                used[job.key] = used.get(job.key, 0) + size
            elif job:
                outsiders.append(f"job {job.key}, which was not given it")
            else:
                outsiders.append(f"{processes.describe(pid)}, outside the queue")
        self.use |= {key: max(size, self.use.get(key, 0)) for key, size in used.items()}
        return replace(card, holder=outsiders[0] if outsiders else None)

    def _update_known(self) -> None:
        lasting = [{name: getattr(card, name) for name in _LASTING} for card in self._found]
        cards = [Card(**card) for card in lasting]
        if len(cards) >= len(self._known) and cards != self._known:
            self._known = cards
            with contextlib.suppress(OSError):  # it matters only after a restart, and the next start tries again
                self._remember(lasting)
