"""Keeps a job that calls a ``Parallel`` from waiting for ever for the CPUs or the cards that it holds itself."""

import os

from spooler.client.spool import Spool
from spooler.client.subscriber import log
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.options import Options
from spooler.model.status import Request, Status

_ONLY_IN_A_JOB = ("cwd", "env", "python", "after", "after_any", "begin", "hold")


class CallingJob:
    """The job that this process is part of, beside the options that its batches are to have."""

    def __init__(self, status: Status, options: Options) -> None:
        self._key, self._has, self._needs = status.key, status.request, Request.as_written(options)
        self._options = options
        self._has_warned = False

    @staticmethod
    def find(spool: Spool) -> "CallingJob | None":
        """Returns None outside a job of this spool, and in one that holds no CPU."""
        job, task = os.environ.get("SPOOL_JOB_ID"), os.environ.get("SPOOL_TASK_ID")
        root = os.environ.get("SPOOL_DIR", "")
        if not job or os.path.realpath(root) != os.path.realpath(spool._client.layout.root):
            return None
        try:
            (status,) = spool._client.find([f"{job}.{task}" if task else job])
        except SpoolError:
            return None
        return CallingJob(status, spool._options) if status.request.cpus and not status.state.is_final else None

    @property
    def workers(self) -> int:
        """How many batches fit in this job at once."""
        has, needs = self._has, self._needs
        if needs.gpus > has.gpus or any(getattr(self._options, key) for key in _ONLY_IN_A_JOB):
            return 0
        by_memory = has.mem // needs.mem if has.mem and needs.mem else has.cpus
        by_cards = 1 if needs.gpus else has.cpus  # its processes would all take the first card
        return min(has.cpus // max(1, needs.cpus), by_memory, by_cards)

    def leaves_no_room(self, machine: api.MachineLoad) -> bool:
        """Tells whether a batch would fit on the machine, but never beside this job."""
        has, needs = self._has, self._needs
        amounts = [(has.cpus, needs.cpus, machine.cpus[1]), (has.mem or 0, needs.mem or 0, machine.mem[1])]
        if not (has.gpu_mem and needs.gpu_mem):
            amounts.append((has.gpus, needs.gpus, len(machine.cards)))
        return any(0 < needed <= total < held + needed for held, needed, total in amounts)

    def check_can_run_batches(self) -> None:
        if not self.workers:
            raise SpoolError(f"no batch of joblib's could ever start: {self._advice()}")

    def offers_to_run_batches(self) -> bool:
        """Tells whether this job can run a batch that waits, and says once what it does about them."""
        if not self._has_warned:
            self._has_warned = True
            if self.workers:
                log.warning("joblib's batches are waiting, so job %s runs them itself until there is room", self._key)
            else:
                log.warning("joblib's batches are waiting: %s", self._advice())
        return bool(self.workers)

    def _advice(self) -> str:
        return (
            f"each needs {self._needs} beside job {self._key}, which waits for them and holds {self._has}; "
            "submit that job with --cpus 0, and no more memory than it needs itself"
        )
