"""Reports which limits are enforced on this machine, by what means, and how to get more of them enforced.

``python -m spooler.daemon.doctor SPOOL`` tries the same means as a daemon would, for when none is running.
"""

import asyncio
import contextlib
import json
import sys
from pathlib import Path

from spooler.daemon.resources.capacity import Resources
from spooler.daemon.resources.containers import container_rows
from spooler.daemon.resources.enforcement import enforcement
from spooler.daemon.resources.gpu_inventory import GpuInventory
from spooler.daemon.resources.job_cgroups import JobCgroups
from spooler.daemon.scheduling.bookings import why_unavailable
from spooler.daemon.scheduling.waits import Wait
from spooler.daemon.spool_kinds import kind_of
from spooler.daemon.store.spool_state import LAST_REBUILD, read_spool_state
from spooler.model import api
from spooler.model.errors import SpoolError, explain
from spooler.model.layout import Layout
from spooler.model.settings import read_settings
from spooler.model.states import ReasonCode
from spooler.model.status import Status
from spooler.model.units import format_size, plural

_POLLED = "polled by the daemon: a job can overshoot between two looks, and nothing holds while the daemon is down"


def describe_capacity(resources: Resources) -> str:
    capacity = resources.capacity()
    return (
        f"{plural(capacity.cpus, 'CPU')}, {format_size(capacity.mem)} of memory, {plural(len(capacity.cards), 'GPU')}"
    )


def describe_means(job_cgroups: JobCgroups) -> str:
    if cgroups := job_cgroups.cgroups:
        return f"cgroup v{cgroups.parent.version}, beneath {cgroups.parent.memory}"
    return f"polling, since {job_cgroups.no_cgroups}"


def examine(layout: Layout, resources: Resources, job_cgroups: JobCgroups, blocker: Wait | None) -> api.Findings:
    capacity, settings, cgroups = resources.capacity(), resources.settings, job_cgroups.cgroups
    means = f"cgroup v{cgroups.parent.version}" if cgroups else ""
    is_paused = bool(blocker and blocker.code is ReasonCode.PAUSED)
    enforced = enforcement(resources, job_cgroups, is_paused)
    has_cpuset = enforced.has_cpuset
    sharing = (
        f"; with only {plural(len(capacity.cores), 'core')}, jobs share them"
        if capacity.cpus > len(capacity.cores)
        else ""
    )
    rows = [
        ("capacity", describe_capacity(resources)),
        ("means", describe_means(job_cgroups)),
        ("cpus", (f"enforced by {means}" if has_cpuset else "pinned by affinity, which a job can widen") + sharing),
        ("mem", f"enforced by {means}" if cgroups else _POLLED),
        (
            "processes",
            f"{settings.limits_processes} a job, " + (f"enforced by {means}" if cgroups else "polled likewise"),
        ),
        ("time", "enforced by each job's launcher, also while the daemon is down"),
        ("output", f"rotated at {format_size(settings.limits_output)} by each job's launcher"),
        (
            "leftovers",
            f"all ended, through {means}" if cgroups else "all ended by the launcher; best effort if that is killed",
        ),
        *_cards(resources, enforced, is_paused),
        *container_rows(),
    ]
    if blocker:
        rows.append(("new starts", blocker.reason))
    if job_cgroups.no_cgroups:
        rows.append(("for more", job_cgroups.no_cgroups.remedy))
    elif not has_cpuset:
        rows.append(
            ("for more", "delegate the cpuset controller to this user (Delegate= for user@.service), or run as root")
        )
    rows += [("advice", line) for line in kind_of(settings).advice(settings)]
    problems = [lack.reason] if (lack := resources.lack_of_disk()) else []
    problems += [why_unavailable(card) or "" for card in capacity.cards if card.trouble and card.pause is None]
    problems += filter(None, [resources.visible_devices_warning()])
    return api.Findings(rows=rows + _last_rebuild(layout), problems=problems, enforcement=enforced)


def _last_rebuild(layout: Layout) -> list[tuple[str, str]]:
    with contextlib.suppress(PermissionError):  # on a shared spool, only the daemon may read this file
        if summary := read_spool_state(layout.facts, LAST_REBUILD):
            return [("ledger", str(summary))]
    return []


def _cards(resources: Resources, enforced: api.Enforcement, is_paused: bool) -> list[tuple[str, str]]:
    cards, no_nvml = resources.capacity().cards, resources.cards.no_nvml
    if not cards:
        return [("gpus", f"none: {no_nvml}" if no_nvml else "none")]
    is_enforced = enforced.denies_devices
    why_not_polled = "the spool is paused, so the cards below are as last seen" if is_paused else no_nvml
    rows = [
        ("gpus", "a job can open only its own" if is_enforced else "by CUDA_VISIBLE_DEVICES, which a job can override"),
        ("gpu_mem", f"not polled, nor is use from outside the queue: {why_not_polled}" if why_not_polled else _POLLED),
    ]
    for card in cards:
        outside = card.outside_mem and not card.holder and f"{format_size(card.outside_mem)} used outside the queue"
        size = format_size(card.size) if card.size else "size unknown: set capacity.gpu_mem to share it"
        details = (card.name, size, outside, why_unavailable(card))
        rows.append((f"GPU {card.index}", ", ".join(str(detail) for detail in details if detail)))
    return rows


async def _without_daemon(layout: Layout) -> api.Findings:
    async def no_jobs() -> dict[int, Status]:
        return {}

    settings = read_settings(layout.settings)
    job_cgroups = JobCgroups(layout, settings)
    resources = Resources(layout, settings, GpuInventory(known=(), remember=lambda _: None))
    await resources.cards.check(settings, (), no_jobs)
    await resources.cards.close_nvml()
    return examine(layout, resources, job_cgroups, resources.lack_of_disk())


if __name__ == "__main__":
    try:
        print(json.dumps(asyncio.run(_without_daemon(Layout(Path(sys.argv[1])))).to_json()))
    except (SpoolError, OSError) as error:
        print(json.dumps({"error": explain(error)}))
