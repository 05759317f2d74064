"""Takes a job from the scheduler's decision to start it to its final status."""
