"""The pickle and file formats that the client writes and a job reads, or the reverse."""
