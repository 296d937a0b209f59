"""Looking after the append-only file of a local Redis: room to grow, and what a power cut left."""

import ctypes
import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from mlsched.errors import MlschedError

#: Set aside while Redis runs, and while it does not. Neither is more than a tenth of what is free.
RUNNING_BYTES, RESTING_BYTES = 256 << 20, 4 << 20
_FALLOC_FL_KEEP_SIZE = 1
_READ_BYTES = 1 << 20


def _current(data: Path) -> Path | None:
    """The part that Redis appends to: the last that its manifest names."""
    with suppress(OSError, IndexError):
        manifest = (data / "appendonlydir" / "appendonly.aof.manifest").read_text()
        return data / "appendonlydir" / str(re.findall(r"file (\S+) .*type i\b", manifest)[-1])
    return None


def keep_room(data: Path, most_bytes: int = RUNNING_BYTES) -> bool:
    """Give the file blocks beyond its end, which no checkpoint can take. False if it has none yet.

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
    """Once Redis has stopped. A little stays, so that it can start on a full disk."""
    with suppress(OSError):
        if (path := _current(data)) and shutil.disk_usage(path).free > RUNNING_BYTES:
            os.truncate(path, path.stat().st_size)
            keep_room(data, RESTING_BYTES)


def drop_zero_tail(data: Path) -> Path | None:
    """For before Redis starts. If it has changed the file, it returns a copy of how that was.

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
