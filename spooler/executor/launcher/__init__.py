"""The launcher, which is the process that starts a job, enforces its deadline and records how it ended.

All of it runs with the rights of the job's owner.
"""
