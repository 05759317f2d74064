"""Shows this machine as the one node of the one partition, for sinfo and scontrol."""

from typing import NamedTuple

from spooler.client.connection import DaemonDown, send
from spooler.client.spool_client import SpoolClient
from spooler.model import api
from spooler.slurm.values import NULL


class Node(NamedTuple):
    """The machine. ``load`` is None if the daemon is down, which alone knows it."""

    load: api.MachineLoad | None
    reason: str
    """Why no job can start, if that is so."""

    @classmethod
    def of(cls, client: SpoolClient) -> "Node":
        """It does not fail with the daemon down, since programs ask before the first submit, which may start it."""
        try:
            load = send(client.layout, api.Load())
        except DaemonDown as down:
            client.warn(
                f"{down}; {'have an admin run' if client.is_shared else 'sbatch starts it, as does'} spoolctl start"
            )
            return cls(None, "Not responding")
        return cls(load, load.blocker or "")

    @property
    def state(self) -> str:
        if not self.load:
            return "down"
        booked, total = self.load.cpus
        if self.reason:
            return "draining" if booked else "drained"
        return "idle" if not booked else "mixed" if booked < total else "allocated"

    def cpus(self, booked: bool = False) -> int | str:
        return self.load.cpus[not booked] if self.load else "N/A"

    def megabytes(self, booked: bool = False) -> int | str:
        return self.load.mem[not booked] >> 20 if self.load else "N/A"

    def gres(self, booked: bool = False) -> str:
        if not self.load:
            return "N/A"
        return f"gpu:{sum(bool(card.jobs) or not booked for card in self.load.cards)}" if self.load.cards else NULL
