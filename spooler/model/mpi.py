"""Chooses the environment variables that keep Open MPI within a job's cores.

Left alone, Open MPI counts and binds by the whole machine, whatever the affinity mask.
"""

import contextlib
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from spooler.model.errors import SpoolError
from spooler.model.text import decode, read_start

MARK = "SPOOL_MPI"
"""The variable that lists the settings which the spool made, to tell them from the user's when a job submits another.
"""
_PREFIXES = ("OMPI_MCA_", "PRTE_MCA_")  # for Open MPI 4 and 5
_FILES = (".openmpi/mca-params.conf", ".prte/mca-params.conf")
_IN_FILE = r"(?m)^[ \t]*(\w+)[ \t]*="


def settings_for(environment: Mapping[str, str], in_files: Sequence[str], cpus: int) -> Mapping[str, str]:
    """Returns the variables to add to a job's environment. A job with no cores is not pinned, and gets none.

    ``in_files`` is what ``parameters_in_home`` gave. Those count too, since a variable of ours would overrule them.
    """
    names = (name.partition("_MCA_")[2] for name in environment if "_MCA_" in name and name.startswith(_PREFIXES))
    return _settings(cpus, *names, *in_files) if cpus else {}


@lru_cache(maxsize=16)
def _settings(cpus: int, *set_by_user: str) -> Mapping[str, str]:
    # Each key matches the parameters with which a user may already have decided the same thing.
    wanted = {
        r"hwloc_(base|default)_(bind|cpu_)\w+": {
            "OMPI_MCA_hwloc_base_binding_policy": "none",
            "PRTE_MCA_hwloc_default_binding_policy": "none",
        },
        r"[op]rte_set_default_slots": {
            "OMPI_MCA_orte_set_default_slots": str(cpus),
            "PRTE_MCA_prte_set_default_slots": str(cpus),
        },
        r"rmaps_(base|default)_((no_)?oversubscribe|mapping_policy)": {
            "OMPI_MCA_rmaps_base_oversubscribe": "1",
            "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        },
    }
    settings: dict[str, str] = {}
    for equivalents, variables in wanted.items():
        settings |= {} if any(re.fullmatch(equivalents, name) for name in set_by_user) else variables
    return settings | {MARK: " ".join(f"{name}={value}" for name, value in settings.items())}


def parameters_in_home(home: str) -> list[str]:
    """Returns the names of the Open MPI parameters that the files in this home set. It follows the user's paths."""
    names = []
    for file in _FILES:
        with contextlib.suppress(OSError, SpoolError):
            names += re.findall(_IN_FILE, decode(read_start(f"{home}/{file}", 1 << 16)))
    return names
