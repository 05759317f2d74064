"""From the scheduler's decision to start a job to its final status."""
