"""The means by which this daemon holds jobs to their limits: cgroups if it can have them, else the watch."""

import hashlib
import logging
import os

from spooler.daemon.record import RecordFile
from spooler.executor import cgroup
from spooler.executor.protocol import Cgroup
from spooler.host import cgroups
from spooler.host.cgroups import Cgroups, NoCgroups
from spooler.model.errors import explain
from spooler.model.layout import Layout
from spooler.model.settings import Settings
from spooler.model.status import Status

log = logging.getLogger(__name__)


class Confinement:
    def __init__(self, layout: Layout, settings: Settings) -> None:
        self._prefix = f"spooler-{hashlib.sha256(os.fsencode(layout.root)).hexdigest()[:10]}"
        self.cgroups: Cgroups | None = None
        self.lack: NoCgroups | None = None
        self.choose(settings)

    def choose(self, settings: Settings) -> None:
        try:
            if not settings.limits_cgroups:
                raise NoCgroups("limits.cgroups is false", "take that line out of spooler.toml")
            self.cgroups, self.lack = self.cgroups or cgroups.find(self._prefix), None
        except NoCgroups as lack:
            self.cgroups, self.lack = None, lack

    def enclose(self, status: Status, record: RecordFile, processes: int) -> Cgroup | None:
        """The record names the group before it exists, so that no crash can leave one that nobody will remove."""
        if earlier := record.read().cgroup:
            cgroup.remove(earlier)
        group = self.cgroups.named(f"{self._prefix}-{status.id}-{status.attempt}") if self.cgroups else None
        if group or earlier:
            record.append(cgroup=group)
        if self.cgroups and group:
            try:
                cgroup.remove(group)  # left by an earlier spool at this path
                self.cgroups.create(group, status.allocation.cpus, status.request.mem, processes)
            except OSError as error:
                log.warning("job %d gets no cgroup, so its limits are only watched: %s", status.id, explain(error))
                record.append(cgroup=None)
                return None
        return group
