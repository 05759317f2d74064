"""Runs an attempt on a Dask cluster.

The **relay** is the attempt's process on this machine. It runs with the rights of the job's owner, and needs
``distributed``. It takes a **slot** on a worker with a Dask task that runs nothing by itself, sends the job's files,
and then orders the start. It gives that order only once, so the attempt does not run twice even if Dask runs the task
again.
"""
