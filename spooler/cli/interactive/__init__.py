"""The user's side of ``run``, ``attach`` and ``exec``: waiting for the job, and connecting this process's streams."""
