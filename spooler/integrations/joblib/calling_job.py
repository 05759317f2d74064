"""Keeps a job that calls a ``Parallel`` from waiting for ever for the CPUs, memory or cards that it holds itself."""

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

    def __init__(self, status: Status, options: Options, machine: api.MachineLoad) -> None:
        self._key, self._has, self._needs = status.key, status.request, Request.as_written(options)
        self._options, self._machine = options, machine
        self._books = self._needs._replace(mem=options.mem or machine.default_mem)
        self._has_warned = False

    @staticmethod
    def find(spool: Spool, machine: api.MachineLoad) -> "CallingJob | None":
        """Returns None outside a job of this spool, and in one that holds nothing."""
        job, task = os.environ.get("SPOOL_JOB_ID"), os.environ.get("SPOOL_TASK_ID")
        root = os.environ.get("SPOOL_DIR", "")
        if not job or os.path.realpath(root) != os.path.realpath(spool._client.layout.root):
            return None
        try:
            (status,) = spool._client.find([f"{job}.{task}" if task else job])
        except SpoolError:
            return None
        holds = (status.request.cpus or status.request.mem or status.request.gpus) and not status.state.is_final
        return CallingJob(status, spool._options, machine) if holds else None

    @property
    def workers(self) -> int:
        """How many batches fit in this job at once."""
        has, needs = self._has, self._needs
        if needs.gpus > has.gpus or any(getattr(self._options, key) for key in _ONLY_IN_A_JOB):
            return 0
        by_memory = has.mem // needs.mem if has.mem and needs.mem else has.cpus
        by_cards = 1 if needs.gpus else has.cpus  # its processes would all take the first card
        return min(has.cpus // max(1, needs.cpus), by_memory, by_cards)

    def leaves_no_room(self) -> bool:
        """Tells whether a batch would fit on the machine and under its owner's caps, but never beside this job."""
        has, books, machine = self._has, self._books, self._machine
        amounts = [
            (has.cpus, books.cpus, machine.cpus[1], machine.cpus_cap),
            (has.mem or 0, books.mem or 0, machine.mem[1], machine.mem_cap),
        ]
        if not (has.gpu_mem and books.gpu_mem):
            amounts.append((has.gpus, books.gpus, len(machine.cards), machine.gpus_cap))
        return any(0 < needed <= min(total, cap or total) < held + needed for held, needed, total, cap in amounts)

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
            f"each needs {self._books} beside job {self._key}, which waits for them and holds {self._has}; "
            "submit that job with --cpus 0, and no more memory than it needs itself"
            + ("" if self._books == self._needs else ", and give parallel_config a mem")
        )
