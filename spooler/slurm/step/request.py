"""Works out what a step asks for, from srun's flags and the variables of the job that it runs in."""

import os
import re
import signal
from collections.abc import Mapping
from typing import NamedTuple

from spooler.model import sbatch
from spooler.model.errors import SpoolError, quote
from spooler.model.options import Options
from spooler.model.units import parse_count, plural
from spooler.slurm import flags as known
from spooler.slurm.console import warn

IN_STEP = "SPOOL_SLURM_STEP"
"""The variable that a rank has. An srun that it starts shares its CPUs, and would wait for them for ever."""
_MOST_RANKS = 512  # Slurm's limit for one node
_GPU_FLAGS = frozenset({"gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "gres"})


class Job(NamedTuple):
    """The job that srun runs in, as far as its variables tell."""

    env: dict[str, str]
    id: str
    cpus: int
    cores: list[int]
    """The cores that it is pinned to, if it is."""
    gpus: list[str]
    """The entries of ``CUDA_VISIBLE_DEVICES``, which the script may have narrowed."""
    is_from_sbatch: bool

    @classmethod
    def of(cls, env: dict[str, str]) -> "Job":
        cores = sorted(os.sched_getaffinity(0))
        cpus = _number(env, sbatch.CPUS) or len(cores)
        return cls(
            env=env,
            id=env.get("SLURM_JOB_ID") or env.get("SPOOL_JOB_ID", "0"),
            cpus=cpus,
            cores=cores if len(cores) <= cpus else [],
            gpus=[card for card in env.get("CUDA_VISIBLE_DEVICES", "").split(",") if card],
            is_from_sbatch=sbatch.FROM_SBATCH in env,
        )


class Request(NamedTuple):
    """The size of a step."""

    ranks: int
    cpus: int
    """How many it needs, for all its ranks."""
    takes_free_cpus: bool
    """Whether it also takes those that no other step has."""
    gpus: int | None
    """How many it books. With None it books none, and sees all of the job's."""
    gpu_binding: list[list[int]]
    """For each rank, the positions among the step's GPUs of those that it sees. If it is empty, each sees all."""
    overlaps: bool
    """Whether it runs beside the other steps, whatever they have booked."""
    seconds: float | None


def request_of(flags: Mapping[str, str], job: Job) -> Request:
    asked = {name: value for name, value in flags.items() if name in known.RESOURCES or name == "time"}
    ranks_of_job = _number(job.env, "SLURM_NTASKS") or _number(job.env, sbatch.TASKS) or 1
    if not asked.keys() & {"ntasks", "ntasks-per-node", "ntasks-per-gpu"}:
        asked["ntasks"] = str(ranks_of_job)
    if not asked.keys() & _GPU_FLAGS and (inherited := _number(job.env, "SLURM_GPUS_PER_TASK")):
        asked["gpus-per-task"] = str(inherited)
    elif "ntasks-per-gpu" in asked and not asked.keys() & {"ntasks", *_GPU_FLAGS}:
        asked["gpus"] = str(len(job.gpus))
    options, sizes, _ = sbatch.translate(sbatch.SbatchCall(asked), "srun", Options())
    if not 1 <= (ranks := sizes.tasks) <= _MOST_RANKS:
        raise SpoolError(f"a step has from 1 to {_MOST_RANKS} tasks, and this one would have {ranks}")
    is_sized, is_exact = bool(asked.keys() & {"cpus-per-task", "cpus-per-gpu"}), flags.keys() & {"exact", "exclusive"}
    if is_sized:
        cpus = options.cpus or ranks
    else:
        share = _number(job.env, "SLURM_CPUS_PER_TASK") or (1 if is_exact else job.cpus // ranks_of_job)
        cpus = ranks * max(1, min(share, job.cpus // ranks))
    gpus = (options.gpus or 0) if asked.keys() & _GPU_FLAGS else None
    implied_binding = f"single:{asked['ntasks-per-gpu']}" if "ntasks-per-gpu" in asked else ""
    if "gpus-per-task" in asked and gpus:
        implied_binding = f"per_task:{gpus // ranks}"
    is_as_in_slurm = ranks > 1 or job.is_from_sbatch  # under Spooler 0.1.0, one rank saw all cards
    if "overcommit" in flags:
        cpus = min(cpus, job.cpus)
    is_in_background = signal.getsignal(signal.SIGQUIT) == signal.SIG_IGN  # as a script's & leaves it
    return Request(
        ranks=ranks,
        cpus=_within(cpus, job.cpus, "CPU", ranks, job),
        takes_free_cpus=not (is_sized or is_exact or is_in_background),
        gpus=gpus and _within(gpus, len(job.gpus), "GPU", ranks, job),
        gpu_binding=_gpu_binding(flags.get("gpu-bind") or implied_binding, ranks) if is_as_in_slurm else [],
        overlaps="overlap" in flags or IN_STEP in job.env,
        seconds=options.time,
    )


def _gpu_binding(text: str, ranks: int) -> list[list[int]]:
    """Reads ``--gpu-bind``. A position may be past the step's last GPU, and then counts on from its first."""
    kind, _, value = text.removeprefix("verbose").lstrip(",").partition(":")
    if kind in ("", "none", "closest"):
        return []
    numbers = list(map(int, value.split(","))) if re.fullmatch(r"[0-9]{1,3}(,[0-9]{1,3})*", value) else []
    if kind == "map_gpu" and numbers:
        return [[numbers[rank % len(numbers)]] for rank in range(ranks)]
    if kind in ("single", "per_task") and len(numbers) == 1 and (count := numbers[0]):
        if kind == "single":
            return [[rank // count] for rank in range(ranks)]
        return [list(range(rank * count, (rank + 1) * count)) for rank in range(ranks)]
    warn(f"--gpu-bind {quote(text)} has no effect here; write single:N, per_task:N or map_gpu:N,N,...")
    return []


def _within(count: int, most: int, what: str, ranks: int, job: Job) -> int:
    """Refuses a step that is larger than its job. Spooler 0.1.0 ran one of one rank, so outside sbatch that stays."""
    if count <= most:
        return count
    problem = f"it needs {plural(count, what)}, and the job has {most}"
    if ranks == 1 and not job.is_from_sbatch:
        warn(f"the step gets less than it asks for: {problem}")
        return most
    hint = "; --overcommit lets tasks share CPUs" if what == "CPU" and count == ranks else ""
    raise SpoolError(f"Unable to create step for job {job.id}: {problem}{hint}")


def _number(env: Mapping[str, str], name: str) -> int:
    try:
        return parse_count(env.get(name) or "0")
    except ValueError as error:
        raise SpoolError(f"${name} {quote(env[name])} {error}") from None
