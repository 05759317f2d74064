"""Runs one step from its flags to its exit code."""

import contextlib
import math
import os
import resource
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from spooler.model.errors import SpoolError, quote
from spooler.model.units import parse_count
from spooler.slurm import flags as known
from spooler.slurm.console import warn
from spooler.slurm.step import mpi
from spooler.slurm.step.booking import Steps
from spooler.slurm.step.ranks import Rank, ranks_of
from spooler.slurm.step.request import Job, request_of
from spooler.slurm.step.streams import Streams
from spooler.slurm.step.supervisor import Patience, Program, Supervisor, catch_signals

_HONOURED = known.RESOURCES | frozenset(
    """chdir cpu-bind error exact exclusive export gpu-bind immediate input job-name jobid kill-on-bad-exit label
    mpi open-mode output overcommit overlap preserve-env pty quiet time unbuffered wait""".split()  # noqa: SIM905
)
_ALREADY_SO = frozenset(
    """account disable-status distribution no-kill nodelist partition qos quit-on-interrupt verbose
    wckey""".split()  # noqa: SIM905
)
"""The flags that change nothing for a step on one machine under Slurm either, or only its messages."""


def run(flags: dict[str, str], argv: Sequence[str]) -> int:
    caught, job, is_quiet = catch_signals(), Job.of(_environment()), "quiet" in flags
    if "pty" in flags and os.isatty(0):
        flags = {"input": "0", "output": "0", "error": "0"} | flags
    if ":" in argv and job.is_from_sbatch:  # Spooler 0.1.0 passed it to the command, so outside sbatch that stays
        raise SpoolError("a lone : begins another part of a heterogeneous step, which does not work here")
    if not is_quiet and (unused := sorted(flags.keys() - _HONOURED - _ALREADY_SO)):
        warn(f"a step passes over {', '.join(f'--{name}' for name in unused)} here")
    directory = flags.get("chdir", "") and os.path.abspath(flags["chdir"])
    if directory and not os.path.isdir(directory):
        raise SpoolError(f"--chdir: there is no directory {quote(directory)}")
    request = request_of(flags, job)
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files[1], open_files[1]))  # a rank may need three pipes
    program = Program(argv, directory, os.get_exec_path(job.env), open_files)
    path_of_mpirun = mpi.mpirun_for(flags, job, program, request.ranks)
    # The other ranks of an MPI program would wait for ever for one that has failed.
    is_strict = flags.get("kill-on-bad-exit", "1" if path_of_mpirun else "0") != "0"
    patience = Patience(request.seconds or math.inf, _seconds(flags, "wait", "0") or math.inf, is_strict)
    booking = Steps(job).book(request, _seconds(flags, "immediate", "1") if "immediate" in flags else None, is_quiet)
    ranks, supervisor = ranks_of(flags, job, request, booking), Supervisor(caught, patience)
    if path_of_mpirun:
        with contextlib.closing(mpi.Mpirun(path_of_mpirun, job, request.ranks)) as mpirun:
            return _run_ranks(flags, program, mpirun.joined(ranks), supervisor)
    if request.ranks == 1 or flags.get("mpi") == "none":
        return _run_ranks(flags, program, ranks, supervisor)
    tripwire = mpi.Tripwire()
    code = _run_ranks(flags, program, [rank._replace(pmi=tripwire.theirs.fileno()) for rank in ranks], supervisor)
    if tripwire.was_touched():
        raise SpoolError(f"the tasks could not find each other; {mpi.HINT}")
    return code


def _run_ranks(flags: Mapping[str, str], program: Program, ranks: Sequence[Rank], supervisor: Supervisor) -> int:
    streams = Streams(flags, ranks, program.directory or ".")
    supervisor.start(program, ranks, streams)
    supervisor.wait()
    streams.finish()
    _report(supervisor.codes)
    if streams.error:
        warn(f"error: some of the tasks' input or output is lost: {streams.error.strerror}")
    return _exit_code(supervisor.codes) or (
        128 + signal.SIGTERM if supervisor.was_stopped else int(bool(streams.error))
    )


def _environment() -> dict[str, str]:
    """Returns the variables that srun was started with. Python adds one to ``os.environ`` where it finds no locale."""
    entries = (os.fsdecode(entry).partition("=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0"))
    return {name: value for name, equals, value in entries if name and equals}


def _seconds(flags: Mapping[str, str], name: str, default: str) -> int:
    try:
        return parse_count(flags.get(name) or default)
    except ValueError as error:
        raise SpoolError(f"--{name} {quote(flags[name])} {error}") from None


def _report(codes: Mapping[int, int]) -> None:
    host = os.uname().nodename.partition(".")[0]
    for code in sorted(set(codes.values()) - {0, -signal.SIGPIPE}):
        numbers = [str(number) for number in sorted(codes) if codes[number] == code]
        how = f"Exited with exit code {code}" if code > 0 else signal.strsignal(-code)
        warn(f"error: {host}: task{'s' * (len(numbers) > 1)} {','.join(numbers)}: {how}")


def _exit_code(codes: Mapping[int, int]) -> int:
    """Returns the highest code. As in Slurm, a signal counts for more than any exit."""
    lowest = min(codes.values())
    return 128 - lowest if lowest < 0 else max(codes.values())
