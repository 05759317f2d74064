"""``scancel``: cancels jobs, or sends them a signal."""

import os
import signal
from collections.abc import Sequence

from spooler.client import launcher
from spooler.client.spool_client import in_batches
from spooler.executor.system import recipients
from spooler.model import api
from spooler.model.errors import SpoolError, quote
from spooler.model.slurm_ids import slurm_id
from spooler.model.states import WAITING, State
from spooler.model.status import Status
from spooler.model.target import Key
from spooler.slurm import command_line, targets
from spooler.slurm.command_line import Flag, Given
from spooler.slurm.console import warn
from spooler.slurm.lookup import Filter, Lookup
from spooler.slurm.rows import LIVE, Row, parse_states, states_behind, task_by_task
from spooler.slurm.spool import open_client
from spooler.slurm.targets import Target

_FLAGS = (
    Flag("name", "n", "NAME", "only jobs with this name", aliases=("jobname",), variable="SCANCEL_NAME"),
    Flag("user", "u", "USER", "only this user's jobs", variable="SCANCEL_USER"),
    Flag("me", help="only your own jobs"),
    Flag("state", "t", "STATE", "only jobs in this state: PENDING or RUNNING", variable="SCANCEL_STATE"),
    Flag("partition", "p", "NAME", "only jobs that asked for this partition", variable="SCANCEL_PARTITION"),
    Flag("account", "A", "NAME", "only jobs that named this account", variable="SCANCEL_ACCOUNT"),
    Flag("signal", "s", "SIGNAL", "do not cancel, but send this to the tasks of srun"),
    Flag("batch", "b", help="send the signal to the script instead"),
    Flag("full", "f", help="send the signal to all of the job's processes"),
    Flag("quiet", "Q", help="say nothing of jobs that have ended"),
    Flag("verbose", "v", help="name each job"),
    *(Flag("clusters", "M", "NAMES"), Flag("ctld")),
)
_SELECTORS = {"name", "user", "me", "state", "partition", "account"}


def main(argv: list[str]) -> int:
    if (given := command_line.parse(argv, "scancel [OPTION]... [JOB[_TASK]]...", _FLAGS, takes_words=True)) is None:
        return 0
    number = _signal_number(given["signal"]) if "signal" in given else None
    lookup = Lookup(open_client())
    lookup.wait_for_daemon()
    named = targets.parse_targets(lookup.client, given.words)
    if not named and (given.words or not _SELECTORS & given.keys()):
        raise SpoolError("No job identification provided")
    if any(target.step not in (None, "batch") for target in named):
        raise SpoolError("a step of srun cannot be named; name its job, or signal that srun's process")
    to = recipients.SCRIPT if "batch" in given or any(target.step for target in named) else recipients.SRUN
    to = recipients.ALL if "full" in given else to
    selection = _Selection(lookup, named, given)
    if number is None or (number == signal.SIGKILL and to != recipients.SCRIPT):
        selection.cancel(grace=None if number is None else 0)
    else:
        selection.signal(number, to)
    lookup.check_complete("some jobs may have been missed")
    return int(selection.has_failed)


def _signal_number(name: str) -> int:
    if name.isdecimal() and len(name) < 3 and int(name) in signal.valid_signals():
        return int(name)
    if (full := f"SIG{name.upper().removeprefix('SIG')}") not in signal.Signals.__members__:
        raise SpoolError(f"Unknown job signal: {quote(name)}")
    return signal.Signals[full]


class _Selection:
    """The jobs that a command line selects. One that cannot be acted on is reported, and keeps no other from it."""

    def __init__(self, lookup: Lookup, named: Sequence[Target], given: Given) -> None:
        self._lookup, self._client, self._given = lookup, lookup.client, given
        if (states := parse_states(given.items_of("state"))) - {"PENDING", "RUNNING", "SUSPENDED"}:
            raise SpoolError("Valid job states are PENDING, RUNNING, and SUSPENDED")
        self._states = states_behind(states or LIVE)
        self._is_named = bool(named)
        self.has_failed = False
        # A name is taken whole, commas and all.
        where = Filter.of(lookup.client, given)._replace(names=[given["name"]] if "name" in given else [])
        if named:
            found = lookup.find(named)
        else:
            is_for_all = where.users or not os.geteuid()
            where = where if is_for_all else where._replace(users=[targets.own_user(lookup.client)])
            found = {job.key: job for job in lookup.listing(where, ended_since=None)}
            named = list(map(Target, found))
        self._found: dict[Key, Status] = found
        self._ended = [each for each in named if each.key not in found or found[each.key].state.is_final]
        self._targets = []
        for target in named:
            if (job := found.get(target.key)) and not job.state.is_final and where.matches(job):
                if job.is_redacted:
                    self._fail(job.key, "Access/permission denied")
                else:
                    self._targets.append(target)

    def cancel(self, grace: float | None) -> None:
        """A whole array is one change however large it is, and so are all of its waiting tasks."""
        is_any_state = "state" not in self._given
        keys = [target.key for target in self._targets if is_any_state and not target.spans]
        parts = [target for target in self._targets if not is_any_state or target.spans]
        for target in parts:
            if self._has_all_waiting_tasks(target):
                self._client.send(api.Cancel(job=str(target.key), waiting_tasks=True), patience=None)
        keys += [row.job.key for row in task_by_task(self._rows(parts))]
        for batch in in_batches(sorted(set(keys), reverse=True)):  # the newest first, or they would start meanwhile
            self._client.send(api.Kill(jobs=list(map(str, batch)), grace=grace), patience=None)
            for key in batch if "verbose" in self._given else ():
                warn(f"Terminating job {slurm_id(key)}")

    def _has_all_waiting_tasks(self, target: Target) -> bool:
        if not self._found[target.key].tasks or State.QUEUED not in self._states:
            return False
        chosen, every = (self._lookup.named_rows([each], self._found, WAITING) for each in (target, Target(target.key)))
        return bool(every) and sum(row.size for row in chosen) == sum(row.size for row in every)

    def signal(self, number: int, to: str) -> None:
        for target in self._ended if "quiet" not in self._given else ():
            self._fail(target.key, "Invalid job id specified")
        rows = self._rows(self._targets)
        reached = {row.job.id for row in rows if row.has_started}
        for row in rows:
            if row.has_started:
                self._signal_one(row.job, number, to)
            elif self._is_named and row.job.id not in reached:
                self._fail(row.job.key, "Job is pending execution")

    def _signal_one(self, job: Status, number: int, to: str) -> None:
        if self._client.is_anothers(job):
            self._fail(job.key, "only its owner can send it a signal")
            return
        try:
            count = launcher.send_signal(self._client.layout, job, number, to)
        except SpoolError as error:
            self._fail(job.key, str(error))
            return
        if not count and to == recipients.SRUN:
            warn(f"job {slurm_id(job.key)} runs no srun, so nothing got the signal; -b sends it to the script")
        elif "verbose" in self._given:
            warn(f"Signal {number} to job {slurm_id(job.key)}")

    def _rows(self, chosen: Sequence[Target]) -> list[Row]:
        return self._lookup.named_rows(chosen, self._found, self._states)

    def _fail(self, key: Key, why: str) -> None:
        warn(f"error: Kill job error on job id {slurm_id(key)}: {why}")
        self.has_failed = True
