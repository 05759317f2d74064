"""The daemon's access to the machine: accounts, rights, processes, cgroups, GPUs and systemd.

On a shared spool this code runs as root, except where it takes on a user's rights through ``rights.py``.
"""
