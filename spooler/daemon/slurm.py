"""The variables that a script with #SBATCH lines expects."""

from spooler.model.status import Status
from spooler.model.sweep import MAX_TASKS, Shape


def variables(status: Status, cwd: str, shape: Shape | None) -> dict[str, str]:
    """Not SLURM_NTASKS or SLURM_JOBID, which tell Lightning and Open MPI that srun is there to start their ranks."""
    found: dict[str, object] = {
        "JOB_ID": status.id,
        "JOB_NAME": status.name,
        "JOB_USER": status.user,
        "JOB_NUM_NODES": 1,
        "SUBMIT_DIR": cwd,
        "CPUS_PER_TASK": max(1, status.request.cpus),
        "CPUS_ON_NODE": max(1, status.request.cpus),
        "GPUS_ON_NODE": status.request.gpus or None,
        "MEM_PER_NODE": status.request.mem and status.request.mem >> 20,
        "RESTART_COUNT": status.attempt - 1 or None,
    }
    if shape and status.task is not None:
        found |= {
            "JOB_ID": status.id * MAX_TASKS + status.task,  # scripts name scratch folders by it
            "ARRAY_JOB_ID": status.id,
            "ARRAY_TASK_ID": status.task,
            "ARRAY_TASK_COUNT": len(shape.numbers),
            "ARRAY_TASK_MIN": shape.numbers[0],
            "ARRAY_TASK_MAX": shape.numbers[-1],
            "ARRAY_TASK_STEP": getattr(shape.numbers, "step", 1),
        }
    return {f"SLURM_{name}": str(value) for name, value in found.items() if value is not None}
