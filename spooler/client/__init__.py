"""The user's side of a spool, which ``spoolctl``, the Python API and the integrations all use.

It submits a job by writing a drop. For everything else it asks the daemon, or reads the spool's files if the daemon is
down.
"""
