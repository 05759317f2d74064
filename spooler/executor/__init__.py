"""The code that runs jobs: the launcher, the runner of Python calls, and the relay to Dask.

This code runs as the job's owner, under the job's interpreter (Python 3.9 and newer), where Spooler may not be
installed. So it needs only the standard library and cloudpickle, and imports its siblings by relative name.
"""
