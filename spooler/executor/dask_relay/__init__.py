"""Running an attempt on a Dask cluster. All of it runs as the job's owner, and needs ``distributed``.

The **relay** is the attempt's process on this machine. It takes a place on a worker with a task that runs nothing by
itself, sends the job's files, and gives the word to start. It gives that word once, so whatever Dask runs again, the
attempt does not run twice.
"""
