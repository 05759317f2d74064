"""Writes drops: the folders that a client renames into an inbox to submit a job."""
