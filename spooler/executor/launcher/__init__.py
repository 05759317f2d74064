"""The launcher: the process that starts a job, holds its deadline and records how it ended."""
