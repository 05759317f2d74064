"""A step: one call of ``srun`` inside a job, which starts its command once for each of Slurm's tasks.

The daemon knows nothing of steps. The tasks are processes of the job like any other. Since the spool has tasks of its
own, in sweeps, the code calls those of a step **ranks**.
"""
