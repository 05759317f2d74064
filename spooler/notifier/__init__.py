"""The process in which a job's messages are sent and its ``on_end`` runs. The daemon starts it as the job's owner."""
