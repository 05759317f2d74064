"""What the spool has to give out: the settings, or else what the machine has."""

import math
import os
import time
from dataclasses import replace

from spooler.daemon.cards import Cards
from spooler.daemon.scheduler import Capacity, Wait, misfit
from spooler.host import machine
from spooler.model.errors import SpoolError
from spooler.model.layout import Layout
from spooler.model.options import Options
from spooler.model.settings import Settings
from spooler.model.status import Request
from spooler.model.units import format_size

_DETECT_EVERY = 2.0


class Resources:
    def __init__(self, layout: Layout, settings: Settings, cards: Cards) -> None:
        self.settings = settings
        self.cards = cards
        self._layout = layout
        self._detect()

    def _detect(self) -> None:
        self._detected = Capacity(machine.usable_cpus(), machine.cores_idle_first(), machine.usable_memory())
        self._detected_at = time.monotonic()

    def capacity(self) -> Capacity:
        if time.monotonic() - self._detected_at > _DETECT_EVERY:
            self._detect()
        settings, found = self.settings, self._detected
        cards = self.cards.chosen(settings.capacity_gpus)
        return Capacity(settings.capacity_cpus or found.cpus, found.cores, settings.capacity_mem or found.mem, cards)

    def resolve(self, options: Options) -> Request:
        """What a job with these options books."""
        capacity = self.capacity()
        if options.gpu_mem and options.gpus == 0:
            raise SpoolError("gpu_mem is given, but gpus is 0")
        gpus = options.gpus or int(bool(options.gpu_mem))
        request = Request(1 if options.cpus is None else options.cpus, options.mem, gpus, options.time, options.gpu_mem)
        if gpus and options.cpus is None and capacity.cards:
            each = self.settings.capacity_cpus_per_gpu
            each = max(1, capacity.cpus // len(capacity.cards) // 2) if each is None else each
            if options.gpu_mem:  # a part of a card comes with that part of its CPUs
                each = math.ceil(
                    each * options.gpu_mem / max(options.gpu_mem, *(card.mem or 0 for card in capacity.cards))
                )
            request = replace(request, cpus=min(gpus * each, capacity.cpus))
        return request

    def misfit(self, request: Request) -> str | None:
        capacity = self.capacity()
        reason = misfit(request, capacity)
        no_nvml = self.cards.no_nvml
        return f"{reason} ({no_nvml})" if reason and request.gpus and no_nvml and not capacity.cards else reason

    def lack_of_disk(self) -> Wait | None:
        least = self.settings.limits_min_free_disk
        for folder in (self._layout.boxes.outbox, self._layout.state):
            if os.path.isdir(folder) and machine.free_disk(folder) < least:
                return Wait("disk", f"waiting for disk space: less than {format_size(least)} is free in {folder}")
        return None
