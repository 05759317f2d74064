"""Puts into words what a job uses right now, and what it has used of its cards."""

from spooler.model import api
from spooler.model.status import Usage
from spooler.model.units import format_size


def in_brief(now: api.JobUse) -> str:
    """Returns the text for a job's row in ``top``. 100% is one whole CPU, as in other tools.

    The GPU comes first, since a narrow terminal cuts off the end.
    """
    card = [f"{now.gpu_busy:.0%}" if now.gpu_busy is not None else "", format_size(now.gpu_mem) if now.gpu_mem else ""]
    parts = (
        any(card) and " ".join(filter(None, ["GPU", *card])),
        now.cpus is not None and f"CPU {now.cpus:.0%}",
        format_size(now.mem),
    )
    return ", ".join(str(part) for part in parts if part)


def in_full(now: api.JobUse) -> str:
    """Returns the text for the row "now" of ``status JOB``."""
    parts = (
        now.cpus is not None and f"{now.cpus:.1f} CPUs busy",
        f"{format_size(now.mem)} of memory",
        now.gpu_busy is not None and f"GPU {now.gpu_busy:.0%} busy",
        now.gpu_mem is not None and f"{format_size(now.gpu_mem)} of GPU memory",
    )
    return ", ".join(str(part) for part in parts if part)


def of_cards(usage: Usage) -> list[str]:
    parts = (
        usage.gpu_busy is not None and f"{usage.gpu_busy:.0%} busy",
        usage.peak_gpu_mem is not None and f"peak {format_size(usage.peak_gpu_mem)}",
    )
    return [str(part) for part in parts if part]
