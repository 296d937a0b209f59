"""Sharing a task's cores among the ranks that a launcher starts in it.

A launcher leaves thread counts alone if they are set, and a node sets them for the whole task.
"""

from __future__ import annotations

import os

#: The thread count that the node chose, so that a user's own choice can be recognised.
THREADS_VARIABLE = "MLSCHED_THREADS"
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)


def share_cores(ranks: int) -> int | None:
    """Divide the threads among the ranks. Returns each one's count, if that was ours to set."""
    variables = os.environ
    if not (chosen := variables.get(THREADS_VARIABLE, "")).isdecimal():
        return None
    own = variables.get("OMP_NUM_THREADS", chosen)
    if own == chosen and ranks == 1:
        return None
    # MKL's count would prevail over an OMP_NUM_THREADS that a script has set for its command.
    count = str(max(1, int(chosen) // ranks)) if own == chosen else own.partition(",")[0]
    for name in THREAD_VARIABLES:
        if variables.get(name) == chosen:
            variables[name] = count
    del variables[THREADS_VARIABLE]
    return int(count) if own == chosen else None
