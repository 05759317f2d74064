"""The spool's GPUs: which there are, which are fit for use, and who is on each."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from spooler.daemon.resources.card_users import CardUsers, GpuSample
from spooler.daemon.scheduling.bookings import why_unavailable
from spooler.host.gpus import Card, NoDriver, NoNvml, Nvml
from spooler.model.settings import Settings
from spooler.model.status import Status
from spooler.model.target import Key

log = logging.getLogger(__name__)

FRESH_FOR = 3.0
_LASTING = ("index", "name", "uuid", "mem", "minor")
"""The fields of a card that are remembered through restarts."""

JobsByPid = Callable[[], Awaitable[Mapping[int, Status]]]
"""A function that finds the running job that each pid belongs to."""


class GpuInventory:
    """Keeps the result of the last check of the cards, and remembers the cards that it has seen before."""

    def __init__(self, known: Iterable[dict[str, Any]], remember: Callable[[list[dict[str, Any]]], None]) -> None:
        self.no_nvml: str | None = None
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

    async def check(
        self, settings: Settings, with_cards: Sequence[Status], jobs_by_pid: JobsByPid
    ) -> dict[Key, GpuSample]:
        """Asks NVML anew, and returns what each of the running jobs ``with_cards`` is using of them."""
        samples: dict[Key, list[GpuSample]] = {}
        async with self._asking:
            found = await self._ask_nvml()
            jobs = await jobs_by_pid() if any(c.processes or c.graphics or c.mps_clients for c in found) else {}
            self._found = []
            for card in map(self._completed, found):
                given = [job for job in with_cards if card.index in job.allocation.gpus]
                users = CardUsers(card, given, jobs, settings)
                self._found.append(replace(card, holder=users.holder, outside_mem=users.outside_mem))
                for key, sample in users.samples().items():
                    samples.setdefault(key, []).append(sample)
            self._checked = time.monotonic()
        self._update_known()
        reasons = {text: card for card in self.chosen(None) if (text := why_unavailable(card))}
        for text in sorted(reasons.keys() - self._logged_reasons):
            log.log(logging.WARNING if reasons[text].trouble else logging.INFO, "%s", text)
        self._logged_reasons = set(reasons)
        return {
            job.key: GpuSample.of_all(each)
            for job in with_cards
            if len(each := samples.get(job.key, [])) == len(job.allocation.gpus)
        }

    async def _ask_nvml(self) -> list[Card]:
        try:
            found, self.no_nvml = await self._nvml.cards(), None
        except NoNvml as error:
            if str(error) != self.no_nvml and not isinstance(error, NoDriver):
                log.warning("cannot look at the GPUs: %s", error)
            found, self.no_nvml = [], str(error)
        return found

    async def close_nvml(self) -> None:
        """Ends the NVML helper process, so that the driver can be unloaded."""
        async with self._asking:
            await self._nvml.close()
            self._found = [replace(card, holder=None, outside_mem=0) for card in self._found]
            self._checked = -math.inf

    def _completed(self, card: Card) -> Card:
        """Fills in a failed card's name and size from an earlier check, since the card cannot report them."""
        known = next((known for known in self._known if known.index == card.index), None)
        return replace(known, trouble=card.trouble) if known and card.trouble else card

    def _update_known(self) -> None:
        lasting = [{name: getattr(card, name) for name in _LASTING} for card in self._found]
        cards = [Card(**card) for card in lasting]
        if len(cards) >= len(self._known) and cards != self._known:
            self._known = cards
            with contextlib.suppress(OSError):  # it matters only after a restart, and the next start tries again
                self._remember(lasting)
