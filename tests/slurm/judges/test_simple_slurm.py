"""simple_slurm, unchanged, queues a script on stdin, reads the queue as CSV, and cancels."""

import json

from harness import text_of, write

PROGRAM = """
import datetime, json, pathlib, time
from simple_slurm import Slurm

slurm = Slurm(job_name="fit", cpus_per_task=2, mem="500M", time=datetime.timedelta(minutes=5), output=Slurm.JOB_NAME)
job = slurm.sbatch("echo", Slurm.SLURM_CPUS_PER_TASK, "CPUs; touch began; sleep 600", verbose=False)
while not pathlib.Path("began").exists():
    time.sleep(0.05)
slurm.squeue.update_squeue()
slurm.scancel.cancel_job(job)
print(json.dumps(slurm.squeue.jobs[job]))
"""


def test_a_job_is_queued_listed_and_cancelled(slurm, judges_python):
    row = json.loads(slurm.out(judges_python, write(slurm.cwd / "main.py", PROGRAM)))
    assert row.items() >= {"JOBID": "1", "NAME": "fit", "ST": "R", "CPUS": "2", "MIN_MEMORY": "500M"}.items()
    assert slurm.spool.final(1)["state"] == "cancelled"
    assert text_of(slurm.cwd / "fit").startswith("2 CPUs\n")
