"""Runs one Python function as a job: loads it, calls it and saves the result."""
