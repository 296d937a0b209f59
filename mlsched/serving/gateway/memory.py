"""How much memory a service holds, and how much more it may take."""

from contextlib import suppress

import psutil

from mlsched.serving.service import read_config


def held_bytes() -> int:
    """For the gateway and its engines, with shared pages counted once."""
    own, total = psutil.Process(), 0
    for process in own, *own.children(recursive=True):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def spare_bytes() -> int:
    """What is free on the machine, within the job's `--mem`."""
    free, limit_mib = psutil.virtual_memory().available, read_config().mem_mib
    return min(free, (limit_mib << 20) - held_bytes()) if limit_mib else free


def is_too_tight_for_a_copy() -> bool:
    return spare_bytes() < 1.5 * held_bytes()
