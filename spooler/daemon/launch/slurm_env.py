"""The environment that a script with #SBATCH lines expects."""

import os
import shlex
from collections.abc import Mapping

from spooler.model.sbatch import CPUS, FROM_SBATCH, TASKS
from spooler.model.slurm_ids import raw_id
from spooler.model.slurm_job import CLUSTER, PARTITION, SlurmJob
from spooler.model.slurm_program import srun_words
from spooler.model.status import Status
from spooler.model.sweep import Shape

# A function that bash imports from the environment. It also keeps a real srun from taking our id for one of Slurm's.
# A job that the script submits inherits it, but not SLURM_JOB_ID.
_SRUN = f'() {{ [[ ${{SLURM_JOB_ID-}} ]] || {{ command srun "$@"; return; }}; {shlex.join(srun_words())} "$@"; }}'


def variables(status: Status, cwd: str, shape: Shape | None, uid: int) -> dict[str, str]:
    """Returns the SLURM_* variables for an attempt, and the ``srun`` function.

    SLURM_CPUS_PER_TASK is in the job's ``env``, since only the header tells how many tasks share its CPUs.
    """
    request, host = status.request, os.uname().nodename.partition(".")[0]
    cpus, job = max(1, request.cpus), SlurmJob.of(status.slurm)
    found: dict[str, object] = {
        "JOB_ID": raw_id(status),
        "JOB_NAME": status.name,
        "JOB_USER": status.user,
        "JOB_UID": uid,
        "JOB_PARTITION": PARTITION,
        "JOB_ACCOUNT": job.account or None,
        "CLUSTER_NAME": CLUSTER,
        "OPEN_MODE": None if job.truncates else "a",
        "JOB_NUM_NODES": 1,
        "NNODES": 1,
        "JOB_NODELIST": host,
        "SUBMIT_DIR": job.submit_dir or cwd,
        "SUBMIT_HOST": host,
        "CPUS_ON_NODE": cpus,
        "JOB_CPUS_PER_NODE": cpus,
        "GPUS": request.gpus or None,
        "GPUS_ON_NODE": request.gpus or None,
        "GPUS_PER_TASK": job.gpus_per_task or None,
        "JOB_GPUS": ",".join(map(str, status.allocation.gpus)) or None,
        "MEM_PER_NODE": request.mem and request.mem >> 20,
        "MEM_PER_CPU": request.mem and (request.mem >> 20) // cpus,
        "RESTART_COUNT": status.attempt - 1 or None,
    }
    if job.is_from_sbatch:
        found |= _through_sbatch(job, found, cpus)
    elif job.exclusive and not job.cpus_per_task:
        found["CPUS_PER_TASK"] = max(1, cpus // (job.tasks or 1))
    if shape and status.task is not None:
        found |= {
            "ARRAY_JOB_ID": status.id,
            "ARRAY_TASK_ID": status.task,
            "ARRAY_TASK_COUNT": len(shape.numbers),
            "ARRAY_TASK_MIN": shape.numbers[0],
            "ARRAY_TASK_MAX": shape.numbers[-1],
            "ARRAY_TASK_STEP": getattr(shape.numbers, "step", 1),
        }
    given = {f"SLURM_{name}": str(value) for name, value in found.items() if value is not None}
    given |= {"SLURMD_NODENAME": host, CPUS: str(cpus)} | ({FROM_SBATCH: "1"} if job.is_from_sbatch else {})
    # In the background a function is a subshell, so that $! is not srun. Whoever has the program is better off with it.
    return given if job.has_srun_on_path else given | {"BASH_FUNC_srun%%": _SRUN}


def _through_sbatch(job: SlurmJob, found: Mapping[str, object], cpus: int) -> dict[str, object]:
    """Returns the variables that differ for a job of ``sbatch``, which gets just what Slurm would give it.

    Other jobs lack NTASKS, JOBID and NODELIST, which tell Lightning and MPI that srun starts their ranks.
    """
    return {
        "JOBID": found["JOB_ID"],
        "NODELIST": found["JOB_NODELIST"],
        **dict.fromkeys(("PROCID", "LOCALID", "NODEID"), 0),
        **dict.fromkeys(("NTASKS", "NPROCS"), job.tasks or None),
        "NTASKS_PER_NODE": job.tasks_per_node or None,
        "TASKS_PER_NODE": job.tasks or max(1, cpus // (job.cpus_per_task or 1)),
        "MEM_PER_CPU" if job.mem_flag != "mem-per-cpu" else "MEM_PER_NODE": None,
    }


def cpus_per_task(status: Status, env: Mapping[str, str]) -> dict[str, str]:
    """Returns SLURM_CPUS_PER_TASK anew if an update has set the job's CPUs, since ``env`` has that of the submit."""
    if "cpus" not in (status.updated or ()) or "SLURM_CPUS_PER_TASK" not in env:
        return {}
    tasks = env.get(TASKS, "1")
    return {"SLURM_CPUS_PER_TASK": str(max(1, status.request.cpus // max(1, int(tasks) if tasks.isdecimal() else 1)))}
