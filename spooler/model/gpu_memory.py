"""Chooses the variables that keep JAX and TensorFlow within a job's ``gpu_mem``. Each would take most of the card."""

import math
from collections.abc import Mapping

MARK = "SPOOL_GPU_MEMORY"
"""The variable that lists the settings which the spool made, to tell them from the user's when a job submits another.
"""
_OUTSIDE_THE_POOL = 1 << 30
"""What is left for CUDA's context and libraries, which NVML charges to the job and JAX does not count."""
_FRACTION, _NEWER_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"


def settings_for(environment: Mapping[str, str], gpu_mem: int, card_size: int) -> dict[str, str]:
    """Returns the variables to add to a job's environment. A ``card_size`` of 0 is unknown.

    Without preallocation JAX still takes the fraction as its limit. It fails if both names of the fraction are set, and
    only the older one is known to every version.
    """
    wanted = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if card_size and not environment.get(_NEWER_FRACTION):
        pool = max(gpu_mem - _OUTSIDE_THE_POOL, gpu_mem / 2)
        wanted[_FRACTION] = f"{max(1, math.floor(1000 * pool / card_size)) / 1000:.3f}"
    settings = {name: value for name, value in wanted.items() if not environment.get(name)}
    return settings | {MARK: " ".join(f"{name}={value}" for name, value in settings.items())}
