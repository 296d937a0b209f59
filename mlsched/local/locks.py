"""File locks, which the kernel frees when their holder dies."""

import fcntl
import os
import time
from pathlib import Path

from mlsched.errors import MlschedError

#: Passes the descriptor of the process manager's lock to it, and on through a restart.
MANAGER_LOCK_VARIABLE = "MLSCHED_KEEPER_LOCK"
#: The leader identity, which all schedulers that one process manager starts have in common.
IDENTITY_VARIABLE = "MLSCHED_LEADER_SEAT"


def try_lock(path: Path) -> int | None:
    """An open descriptor that holds the file's lock, or None if another holds it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def wait_for_lock(path: Path, seconds: float) -> int:
    give_up = time.monotonic() + seconds
    while (lock := try_lock(path)) is None:
        if time.monotonic() > give_up:
            raise MlschedError(f"another process holds {path}")
        time.sleep(0.02)
    return lock


def is_locked(path: Path) -> bool:
    """Whether the lock is held. It probes with a shared lock, so two probes do not collide."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False
