"""``scontrol``: shows a job or the machine in full, and changes, holds, releases or requeues jobs."""

import os
import signal
import time
from collections.abc import Callable, Iterable

from spooler.client.spool_client import SpoolClient, in_batches
from spooler.model import api
from spooler.model.errors import SpoolError, quote
from spooler.model.slurm_ids import slurm_id
from spooler.model.states import State
from spooler.model.status import Status
from spooler.slurm import command_line, hostlist, records, targets
from spooler.slurm.command_line import Flag
from spooler.slurm.console import warn
from spooler.slurm.lookup import Filter, Lookup
from spooler.slurm.node import Node
from spooler.slurm.rows import MIN_JOB_AGE, task_by_task
from spooler.slurm.spool import open_client
from spooler.slurm.update_keys import parse_job_update

_USAGE = """scontrol [OPTION]... COMMAND

  show job [JOB], show node, show partition, show config, show hostnames [LIST], ping
  update JobId=JOB KEY=VALUE...
  hold JOBS, release JOBS, requeue JOBS"""
_FLAGS = (
    Flag("oneliner", "o", help="each record on one line"),
    *(Flag("details", "d"), Flag("all", "a"), Flag("quiet", "Q"), Flag("clusters", "M", "NAME"), Flag("local")),
)


def main(argv: list[str]) -> int:
    if (given := command_line.parse(argv, _USAGE, _FLAGS, takes_words=True)) is None:
        return 0
    command, *words = given.words or [""]
    if (command := command.lower()) == "show":
        _show(words, is_one_line="oneliner" in given)
    elif command == "ping":
        node = Node.of(open_client())
        print(records.controller(node))
        return int(not node.load)
    elif command in _CHANGES:
        lookup = Lookup(open_client())
        lookup.wait_for_daemon()
        return _CHANGES[command](lookup, words)
    else:
        problem = f"{quote(command)} is not supported" if command else "it needs a command"
        raise SpoolError(f"{problem}; choose from show, ping, {', '.join(_CHANGES)}")
    return 0


def _show(words: list[str], is_one_line: bool) -> None:
    what, _, name = (words[0] if words else "").partition("=")
    what, names = what.lower(), [*filter(None, [name]), *words[1:]]
    if what in ("job", "jobs", "jobid"):
        _show_jobs(Lookup(open_client()), names, is_one_line)
    elif what in ("hostname", "hostnames"):
        if not (hosts := hostlist.expand(",".join(names) or os.environ.get("SLURM_JOB_NODELIST", ""))):
            raise SpoolError("host list is empty")
        print(*hosts, sep="\n")
    elif what in ("config", "conf"):
        print(records.config())
    elif what in ("node", "nodes", "partition", "partitions", "part"):
        record = (records.of_node if what.startswith("node") else records.of_partition)(Node.of(open_client()))
        if others := set(hostlist.expand(",".join(names))) - {next(iter(record[0].values()))}:
            raise SpoolError(f"{'Node' if what.startswith('node') else 'Partition'} {min(others)} not found")
        print(records.text_of(record, is_one_line))
    else:
        raise SpoolError(f"show {quote(what)} is not supported; choose from job, node, partition, config, hostnames")


def _show_jobs(lookup: Lookup, words: list[str], is_one_line: bool) -> None:
    if named := targets.parse_targets(lookup.client, words):
        rows = lookup.named_rows(named, lookup.find(named), list(State))
    else:
        rows = list(lookup.rows(lookup.listing(Filter(), ended_since=time.time() - MIN_JOB_AGE), list(State)))
    for row in sorted(rows, key=lambda row: (row.job.id, not row.spans, row.job.key)):
        print(records.text_of(records.of_job(row, lookup.client), is_one_line))
    lookup.check_complete()
    if named and not rows:
        raise SpoolError("Invalid job id specified")
    if not rows:
        print("No jobs in the system")


class _Named:
    """The jobs and tasks that a change names. Each that it cannot be made to is reported, and the others go ahead."""

    def __init__(self, lookup: Lookup, words: list[str]) -> None:
        self.client: SpoolClient = lookup.client
        self.has_failed = False
        lists = [word.partition("=")[2] if word.lower().startswith(("job=", "jobid=")) else word for word in words]
        if not (named := targets.parse_targets(self.client, (text for text in lists if text.lower() != "job"))):
            raise SpoolError("No job identification provided")
        found = lookup.find(named)
        self.jobs: list[Status] = []
        for target in named:
            if not (job := found.get(target.key)) or target.step:
                self.fail(f"Invalid job id specified for job {slurm_id(target.key)}")
            elif job.is_redacted:
                self.fail(f"Access/permission denied for job {slurm_id(job.key)}")
            elif target.spans:
                rows = lookup.named_rows([target], found, list(State))
                self.jobs += [row.job for row in task_by_task(rows)]
            else:
                self.jobs.append(job)
        lookup.check_complete("nothing was changed")

    def without(self, is_unfit: Callable[[Status], object], why: str) -> None:
        for job in filter(is_unfit, self.jobs):
            self.fail(f"{why} for job {slurm_id(job.key)}")
        self.jobs = [job for job in self.jobs if not is_unfit(job)]

    def live(self) -> "_Named":
        self.without(lambda job: job.state.is_final, "Job has already finished")
        return self

    def batches(self) -> Iterable[list[str]]:
        return in_batches([str(job.key) for job in self.jobs])

    def fail(self, message: str) -> None:
        warn(f"error: {message}")
        self.has_failed = True


def _hold(lookup: Lookup, words: list[str]) -> int:
    named = _Named(lookup, words).live()
    named.without(lambda job: job.state is State.RUNNING and not job.tasks, "Job is no longer pending execution")
    for batch in named.batches():
        lookup.client.send(api.Hold(jobs=batch), patience=None)
    return int(named.has_failed)


def _release(lookup: Lookup, words: list[str]) -> int:
    named = _Named(lookup, words).live()
    for batch in named.batches():
        for job in lookup.client.send(api.Release(jobs=batch, are_selected=True), patience=None).jobs:
            if job.has_held:
                named.fail(f"Access/permission denied for job {slurm_id(job.key)}, which an admin has held")
    return int(named.has_failed)


def _update(lookup: Lookup, words: list[str]) -> int:
    jobs, change = parse_job_update(words)
    named = _Named(lookup, [jobs]).live()
    for batch in named.batches():
        answer = lookup.client.send(api.Update(jobs=batch, options=change.spelled()), patience=None)
        for note in answer.notes:
            warn(note)
        for reason in answer.left_out:
            named.fail(reason)
    return int(named.has_failed)


def _requeue(lookup: Lookup, words: list[str]) -> int:
    named = _Named(lookup, words)
    named.without(lambda job: not job.started and not job.state.is_final, "Job is pending execution")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # from inside the job, the stop reaches us before the reply
    for batch in named.batches():
        lookup.client.send(api.Requeue(jobs=batch), patience=None)
    return int(named.has_failed)


_CHANGES: dict[str, Callable[[Lookup, list[str]], int]] = {
    "update": _update,
    "hold": _hold,
    "uhold": _hold,
    "release": _release,
    "requeue": _requeue,
}
