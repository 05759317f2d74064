"""Runs one Python function as a job: loads it, calls it and saves the result.

All of it runs with the rights of the job's owner, and unpickles what that user wrote. The daemon never imports it.
"""
