"""Protecting a local Redis's append-only file from a full disk and from a power cut."""

import ctypes
import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from mlsched.errors import MlschedError

#: The space reserved while Redis runs, and while it is stopped. At most a tenth of what is free.
RUNNING_BYTES, RESTING_BYTES = 256 << 20, 4 << 20
_FALLOC_FL_KEEP_SIZE = 1
_READ_BYTES = 1 << 20


def _current(data: Path) -> Path | None:
    """Return the file that Redis appends to: the last one that its manifest names."""
    with suppress(OSError, IndexError):
        manifest = (data / "appendonlydir" / "appendonly.aof.manifest").read_text()
        return data / "appendonlydir" / str(re.findall(r"file (\S+) .*type i\b", manifest)[-1])
    return None


def keep_room(data: Path, most_bytes: int = RUNNING_BYTES) -> bool:
    """Preallocate space, so that jobs cannot fill the disk under Redis. False if no file yet.

    Not every file system can do this.
    """
    if not (path := _current(data)):
        return False
    with suppress(OSError), path.open("ab") as file:
        length = min(most_bytes, shutil.disk_usage(path).free // 10)
        span = map(ctypes.c_int64, (file.tell(), length))
        ctypes.CDLL(None).fallocate(file.fileno(), _FALLOC_FL_KEEP_SIZE, *span)
    return True


def give_room_back(data: Path) -> None:
    """Release the space once Redis has stopped. A little stays, for a start on a full disk."""
    with suppress(OSError):
        if (path := _current(data)) and shutil.disk_usage(path).free > RUNNING_BYTES:
            os.truncate(path, path.stat().st_size)
            keep_room(data, RESTING_BYTES)


def drop_zero_tail(data: Path) -> Path | None:
    """Before Redis starts, cut trailing zeros. Returns a backup's path if it cut any.

    A power cut can leave a file longer than what was written to it. Redis syncs before it answers,
    so nothing there was acknowledged. It drops half a command by itself.
    """
    if not ((path := _current(data)) and path.exists()):
        return None
    end = size = path.stat().st_size
    with path.open("rb") as file:
        while end:
            file.seek(start := max(0, end - _READ_BYTES))
            if (end := start + len(file.read(end - start).rstrip(b"\0"))) > start:
                break
    if end == size:
        return None
    copy = data / f"{path.name}.before-{int(time.time())}"
    try:
        shutil.copyfile(path, copy)
    except OSError as error:
        copy.unlink(missing_ok=True)
        raise MlschedError(
            f"{path} ends in zeros, and there is no room for a copy before its repair: "
            f"{error.strerror}"
        ) from None
    os.truncate(path, end)
    return copy
