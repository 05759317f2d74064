"""Decides which queued jobs start next. Nothing here changes a job or does I/O."""
