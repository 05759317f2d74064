"""Decides a job's limits on open files and locked memory: its submitter's, as far as the daemon's hard limits allow.

A drop is written by its user, and can ask for anything. So the daemon never raises a hard limit, though as root it
could. Its own are what the admin allows, and a launcher, which has only the user's rights, cannot pass them.
"""

from spooler.daemon.store.job_spec import JobSpec
from spooler.model.ulimits import UNLIMITED, Ulimits

_DEFAULT = Ulimits.soft()  # as the daemon was started, before it raised its own limit on open files
_MOST = Ulimits.hard()


def ulimits_of(spec: JobSpec) -> Ulimits:
    """The soft limits that the job starts with. One that runs in the login environment gets the daemon's."""
    return Ulimits(*map(min, spec.ulimits, _MOST)) if spec.ulimits and spec.environment else _DEFAULT


def notes_on_ulimits(spec: JobSpec) -> tuple[str, ...]:
    """A note for each limit of which the job gets less than its submitter had."""
    if not spec.environment or not (asked := spec.ulimits) or (given := ulimits_of(spec)) == asked:
        return ()
    return tuple(
        f"ulimit {flag} is {got // unit} in this job, and was {'unlimited' if had == UNLIMITED else had // unit} at "
        f"submit; the daemon's hard limit allows no more ({setting}, if it is a service)"
        for got, had, (flag, unit, setting) in zip(given, asked, _NAMES, strict=True)
        if got < had
    )


_NAMES = ("-n", 1, "LimitNOFILE"), ("-l", 1024, "LimitMEMLOCK")
"""For each limit, its flag of ``ulimit``, the unit in which that shows it, and its setting in a systemd unit."""
