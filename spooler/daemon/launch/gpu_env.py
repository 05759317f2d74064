"""The variables that tell a job which cards it has."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from spooler.host.gpus import Card
from spooler.model import gpu_memory


class GivenCards(NamedTuple):
    """The cards of one attempt."""

    cards: Sequence[Card]
    numbers: Sequence[int]
    """The number that CUDA gives each of them in the job."""

    def variables(self, gpu_mem: int | None, env: Mapping[str, str]) -> dict[str, str]:
        """The variables to set on top of ``env``, the job's environment so far."""
        found = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, self.numbers))}  # empty means no card; unset would mean all
        if self.cards:
            found["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # so that CUDA numbers the cards as NVML does
            found["SPOOL_GPU_UUIDS"] = ",".join(card.uuid or str(card.index) for card in self.cards)
        if self.cards and gpu_mem:
            found |= gpu_memory.settings_for(env, gpu_mem, max(card.size for card in self.cards))
        return found
