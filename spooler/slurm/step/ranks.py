"""Gives each rank of a step its share of the booking, and its environment."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from spooler.model import sbatch, threads
from spooler.slurm.step.booking import Booking
from spooler.slurm.step.request import IN_STEP, Job, Request

_ALWAYS_EXPORTED = ("SLURM", "SPOOL_", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


class Rank(NamedTuple):
    """One copy of a step's command."""

    number: int
    env: dict[str, str]
    cores: list[int]
    """The cores to pin it to. With none, it keeps srun's."""
    pmi: int | None = None
    """The socket that it gets as ``PMI_FD``, by which MPICH reaches its server."""


def ranks_of(flags: Mapping[str, str], job: Job, request: Request, booking: Booking) -> list[Rank]:
    shared = _exported(flags.get("export", ""), job.env)
    shared |= _step_variables(flags, job, request, booking)
    is_bound = not {"no", "none"} & set(flags.get("cpu-bind", "").split(","))
    is_bound &= "pty" not in flags  # a shell is likely to start steps of its own
    # Steps that overlap may use every core, or they would crowd on the first ones.
    usable = list(range(job.cpus)) if request.overlaps else booking.cpus
    each, binding = max(1, len(booking.cpus) // request.ranks), request.gpu_binding if booking.gpus else []
    ranks = []
    for number in range(request.ranks):
        first = number * each % len(booking.cpus)
        cpus = booking.cpus[first : first + each] if is_bound and usable == booking.cpus else usable
        seen = sorted({position % len(booking.gpus) for position in binding[number]}) if binding else []
        gpus = [booking.gpus[position] for position in seen] or booking.gpus
        env = shared | dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), str(number)) | _gpu_variables(gpus, job)
        # Where one rank has several cards, it is likely to start a process for each, as the job itself is.
        processes = len(gpus) if binding or request.ranks == 1 else 1
        env = _with_thread_counts(env, max(1, each // (processes or 1)))
        ranks.append(Rank(number, env, sorted({job.cores[cpu % len(job.cores)] for cpu in cpus}) if job.cores else []))
    return ranks


def _exported(text: str, env: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that ``--export`` passes on."""
    export = sbatch.Export.of(text)
    if export.base != "ALL":
        env = {name: value for name, value in env.items() if name in export.names or name.startswith(_ALWAYS_EXPORTED)}
    return {**env, **{name: value for name, value in export.values.items() if name}}


def _step_variables(flags: Mapping[str, str], job: Job, request: Request, booking: Booking) -> dict[str, str]:
    host, count = os.uname().nodename.partition(".")[0], request.ranks
    found: dict[str, object] = {
        "JOB_ID": job.id,
        "NODEID": 0,
        **dict.fromkeys(("STEP_ID", "STEPID"), booking.step),
        **dict.fromkeys(("STEP_NUM_TASKS", "STEP_TASKS_PER_NODE"), count),
        **dict.fromkeys(("STEP_NUM_NODES", "JOB_NUM_NODES", "NNODES"), 1),
        **dict.fromkeys(("STEP_NODELIST", "JOB_NODELIST"), host),
        "GTIDS": ",".join(map(str, range(count))),
        "LAUNCH_NODE_IPADDR": "127.0.0.1",
    }
    # These tell Lightning not to start its ranks itself. One rank of a script that ran under 0.1.0 counts on that.
    if count > 1 or job.is_from_sbatch:
        found |= {"JOBID": job.id, "NODELIST": host}
        if "preserve-env" not in flags:
            found |= dict.fromkeys(("NTASKS", "NPROCS", "NTASKS_PER_NODE", "TASKS_PER_NODE"), count)
    if "cpus-per-task" in flags:
        found["CPUS_PER_TASK"] = max(1, request.cpus // count)
    if flags.get("job-name"):
        found["JOB_NAME"] = flags["job-name"]
    own = {IN_STEP: str(booking.step), sbatch.CPUS: str(job.cpus)}
    return {f"SLURM_{name}": str(value) for name, value in found.items()} | own


def _gpu_variables(gpus: list[str], job: Job) -> dict[str, str]:
    if gpus == job.gpus:
        return {}
    found = {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "SLURM_GPUS_ON_NODE": str(len(gpus))}
    if len(uuids := job.env.get("SPOOL_GPU_UUIDS", "").split(",")) == len(job.gpus):
        found["SPOOL_GPU_UUIDS"] = ",".join(uuids[job.gpus.index(card)] for card in gpus)
    return found


def _with_thread_counts(env: Mapping[str, str], count: int) -> dict[str, str]:
    """Replaces the thread counts that the spool set for the whole job. Those of the user stay."""
    of_job = env.get(threads.MARK, "").split()
    kept = {name: value for name, value in env.items() if f"{name}={value}" not in of_job}
    return kept | threads.counts_for(kept, count)
