"""Says for programs what the rows of ``spoolctl doctor`` say for people. The self-test holds the daemon to it."""

from spooler.daemon.resources.capacity import Resources
from spooler.daemon.resources.job_cgroups import JobCgroups
from spooler.model import api


def enforcement(resources: Resources, job_cgroups: JobCgroups, is_paused: bool) -> api.Enforcement:
    settings, cgroups, has_nvml = resources.settings, job_cgroups.cgroups, not resources.cards.no_nvml
    return api.Enforcement(
        has_cgroups=bool(cgroups),
        has_cpuset=bool(cgroups and cgroups.parent.cpuset),
        denies_devices=job_cgroups.denies_devices and has_nvml,
        polls_cards=has_nvml and not is_paused,
        processes=settings.limits_processes,
        output=settings.limits_output,
        min_free_disk=settings.limits_min_free_disk,
    )
