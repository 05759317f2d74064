"""The self-test's checks of the limits that every machine has.

Each returns what it saw, or raises ``Failed`` or ``NotTried``. A job goes only a little past its limit, and only if the
machine has room for that, so no harm is done where the limit does not hold.
"""

import fcntl
import os
import shutil
import signal
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from spooler.client.boxes import own_boxes
from spooler.client.self_test import probe
from spooler.client.self_test.jobs import Job, M, Runner
from spooler.client.self_test.probe import Probe
from spooler.client.self_test.results import Failed, NotTried, Result, result_of
from spooler.model.states import ReasonCode, State
from spooler.model.units import format_duration, format_size, plural

_POLLER_PATIENCE = 12.0  # on a crowded machine the daemon rests for up to 10 s between two polls
_KERNEL_PATIENCE = 2.0
_MEM_LIMIT, _LEAST_MEM_LIMIT = 64 * M, 32 * M
_MOST_THREADS = 20_000
_EXTRA_THREADS = 8
_MEM_PER_THREAD = 48 << 10  # most of it is the kernel's
_MOST_OUTPUT = 1024 * M
_TIME_LIMIT, _TIME_PATIENCE = 1.0, 8.0


def check_all(runner: Runner) -> Iterator[Result]:
    checks = {
        "owner": _owner,
        "cpus": _cpus,
        "mem": _mem,
        "processes": _processes,
        "time": _time,
        "output": _output,
        "leftovers": _leftovers,
    }
    for subject, check in checks.items():
        yield result_of(subject, partial(check, runner))


def _owner(runner: Runner) -> str:
    with runner.job(Probe.OWNER) as job:
        uids, gids = runner.report_of(job, "uids"), job.seen["gids"]
    if set(uids) != {os.geteuid()}:
        raise Failed(f"a job of uid {os.geteuid()} ran with the uids {_listed(uids)}")
    if 0 in gids and 0 not in (os.getegid(), *os.getgroups()):
        raise Failed(f"a job of uid {os.geteuid()} was in root's group")
    return f"a job ran as {job.status.user}, uid {os.geteuid()}"


def _cpus(runner: Runner) -> str:
    if os.cpu_count() == 1:
        raise NotTried("the machine has only one core")
    with runner.job(Probe.CPUS, needs_cpu=True) as job:
        cores, widened = runner.report_of(job, "cores"), job.seen["widened"]
    given = f"a job that was given core {_listed(job.status.allocation.cpus)}"
    if cores != sorted(job.status.allocation.cpus):
        raise Failed(f"{given} could run on {_listed(cores)}")
    if widened == cores:
        return f"{given} ran only there, and could not widen that"
    if runner.enforcement.has_cpuset:
        raise Failed(f"{given} could widen that to {plural(len(widened), 'core')}")
    return f"{given} ran only there; as doctor says, it could widen that, to {plural(len(widened), 'core')}"


def _mem(runner: Runner) -> str:
    limit, by_kernel = min(_MEM_LIMIT, runner.most_mem), runner.enforcement.has_cgroups
    if limit < _LEAST_MEM_LIMIT:
        raise NotTried(f"it needs {format_size(_LEAST_MEM_LIMIT)}, and a job may have {format_size(limit)}")
    _need_free_memory(2 * limit)
    with runner.job(Probe.MEM, 2 * limit, mem=limit) as job:
        runner.wait(job, "has_all")
        runner.wait(job, patience=_KERNEL_PATIENCE if by_kernel else _POLLER_PATIENCE)
    taken = job.seen.get("taken", 0)
    booked = f"a job that booked {format_size(limit)}"
    if "has_all" in job.seen and job.status.state is State.RUNNING:
        raise Failed(f"{booked} took {format_size(taken)}, and was not stopped")
    if job.status.reason_code != ReasonCode.MEM:
        raise job.surprise()
    if taken < limit // 2:
        raise Failed(f"{booked} was stopped when it had taken only {format_size(taken)}")
    if by_kernel and taken > limit:
        raise Failed(f"{booked} got {format_size(taken)} before it was stopped, which a cgroup would not allow")
    return f"{booked} was stopped by {'the kernel' if by_kernel else 'polling'}, having taken {format_size(taken)}"


def _processes(runner: Runner) -> str:
    limit, by_kernel = runner.enforcement.processes, runner.enforcement.has_cgroups
    mem = _MEM_LIMIT + limit * _MEM_PER_THREAD
    if limit > _MOST_THREADS:
        raise NotTried(f"the limit is {limit}, and the self-test starts at most {_MOST_THREADS} threads")
    if mem > runner.most_mem:
        raise NotTried(f"{limit} threads need {format_size(mem)}, and a job may have {format_size(runner.most_mem)}")
    _need_free_memory(mem)
    with runner.job(Probe.PROCESSES, limit + _EXTRA_THREADS, int(by_kernel), mem=mem) as job:
        runner.wait(job, "threads")
        if not by_kernel and job.seen.get("threads", 0) > limit:
            runner.wait(job, patience=_POLLER_PATIENCE)
    threads = job.seen.get("threads")
    if job.status.reason_code == ReasonCode.PROCESSES and not by_kernel:
        return f"a job was stopped by polling when it had more than {limit} threads"
    if threads is None or job.status.state not in (State.RUNNING, State.COMPLETED):
        raise job.surprise()
    if threads > limit:
        raise Failed(f"a job had {threads} threads, and the limit is {limit}")
    if not by_kernel or threads < limit - _EXTRA_THREADS:
        raise NotTried(f"something else, such as a ulimit, held the job to {threads} threads; the limit is {limit}")
    return f"a job was refused more when it had {plural(threads, 'thread')}"


def _time(runner: Runner) -> str:
    with runner.job(Probe.TIME, time_limit=_TIME_LIMIT) as job:
        runner.wait(job, patience=_TIME_PATIENCE)
    limited = f"a job with a limit of {format_duration(job.status.request.time or 0)}"
    if job.status.state is State.RUNNING:
        raise Failed(f"{limited} still ran after {format_duration(_TIME_PATIENCE)}")
    if job.status.state is not State.TIMEOUT:
        raise job.surprise()
    if job.status.signal == signal.SIGKILL and "got_term" in job.seen:
        return f"{limited} got TERM, ignored it, and was killed"
    return f"{limited} was stopped"


def _output(runner: Runner) -> str:
    limit = runner.enforcement.output
    if limit > _MOST_OUTPUT:
        raise NotTried(f"the limit is {format_size(limit)}, and it writes at most {format_size(_MOST_OUTPUT)}")
    size = limit + min(M, limit // 2)
    # A rotation copies the log, and the spool starts nothing while the disk has less than min_free_disk.
    needed = 3 * size + runner.enforcement.min_free_disk
    if (free := shutil.disk_usage(own_boxes(runner.client.layout).outbox).free) < needed:
        raise NotTried(f"it needs {format_size(needed)} free on the spool's disk, which has {format_size(free)}")
    with runner.job(Probe.OUTPUT, size, limit, mem=_MEM_LIMIT + size) as job:  # on a tmpfs, a log is memory
        left = runner.report_of(job, "left")
    if left > limit:
        raise Failed(f"a running job's log stayed at {format_size(left)}, and the limit is {format_size(limit)}")
    return f"a job wrote {format_size(size)}, and its log was rotated down to {format_size(left)} while it ran"


def _leftovers(runner: Runner) -> str:
    with runner.job(Probe.LEFTOVERS) as job:
        runner.wait(job, "survived")
        if "survived" in job.seen or (job.status.state is State.COMPLETED and _leftover_lives(runner, job)):
            raise Failed("a process that left its job's session outlived the job")
    if job.status.state is not State.COMPLETED:
        raise job.surprise()
    return "a process that left its job's session and ignored TERM was gone when the job ended"


def _leftover_lives(runner: Runner, job: Job) -> bool:
    """Asks by its lock, since its pid means nothing here if the daemon is in another pid namespace."""
    with open(runner.client.folder(job.status).path / probe.LOCK_FILE, "r+b") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _need_free_memory(size: int) -> None:
    free = int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) << 10
    if free < 2 * size:
        raise NotTried(f"it takes {format_size(size)} of memory, and the machine has only {format_size(free)} to spare")


def _listed(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))
