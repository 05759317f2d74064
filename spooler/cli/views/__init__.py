"""Turns statuses, logs and results into what a terminal or a file shows."""
