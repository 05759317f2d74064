"""Chooses the thread counts of OpenMP and the BLAS libraries, which would otherwise start a thread for every core."""

from collections.abc import Mapping

_OPENMP = "OMP_NUM_THREADS"
_COUNTS = (_OPENMP, "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS")
MARK = "SPOOL_THREADS"
"""The variable that lists the counts which the spool set, to tell them from the user's when a job submits another."""


def counts_for(environment: Mapping[str, str], threads: int) -> dict[str, str]:
    if environment.get(_OPENMP):  # the others fall back on it, so setting them would overrule the user
        return {}
    counts = {name: str(threads) for name in _COUNTS if not environment.get(name)}
    return counts | {MARK: " ".join(f"{name}={count}" for name, count in counts.items())}
