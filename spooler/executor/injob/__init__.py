"""What ``spooler.current`` does inside a job: checkpoints, metrics and logs."""
