"""Output of bounded size, in files named after the offset at which each begins.

Past the limit the middle is dropped: the start of a log and its end are what people read.
"""

import os
from contextlib import suppress

_KEPT_FILES = 4


class LogWriter:
    def __init__(self, folder: str, kind: str, limit_bytes: int) -> None:
        self._prefix = f"{folder}/{kind}."
        self._file_bytes = limit_bytes // _KEPT_FILES
        self._starts: list[int] = []
        self._descriptor: int | None = None
        self._dropped = 0
        self.size = 0

    def write(self, data: bytes) -> None:
        """Append the data. What a full disk refuses is dropped, since the job must carry on."""
        self._dropped += len(data)
        with suppress(OSError):
            if self._descriptor is None or self.size - self._starts[-1] >= self._file_bytes:
                self._descriptor = self._next_file()
            if lost := self._dropped - len(data):
                note = f"\nmlsched: {lost} bytes are missing here, since the disk was full\n"
                self.size += os.write(self._descriptor, note.encode())
                self._dropped -= lost
            written = os.write(self._descriptor, data)
            self.size, self._dropped = self.size + written, self._dropped - written

    def _next_file(self) -> int:
        descriptor = os.open(f"{self._prefix}{self.size}", os.O_WRONLY | os.O_CREAT, 0o600)
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._starts.append(self.size)
        if len(self._starts) > _KEPT_FILES:
            with suppress(OSError):
                os.unlink(f"{self._prefix}{self._starts.pop(1)}")
        return descriptor


def _starts(folder: str, kind: str) -> list[int]:
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return sorted(int(name[len(kind) + 1 :]) for name in names if name.startswith(kind + "."))


def size(folder: str, kind: str) -> int:
    """The offset of the end, dropped bytes included."""
    for start in reversed(_starts(folder, kind)):
        with suppress(FileNotFoundError):
            return start + os.path.getsize(f"{folder}/{kind}.{start}")
    return 0


def read(folder: str, kind: str, offset: int, limit: int) -> tuple[int, bytes]:
    """Up to `limit` unbroken bytes, from the first offset still kept at or after `offset`."""
    data = b""
    for start in _starts(folder, kind):
        if start > offset + len(data):
            if data:
                break
            offset = start
        with suppress(FileNotFoundError), open(f"{folder}/{kind}.{start}", "rb") as file:
            file.seek(offset + len(data) - start)
            data += file.read(limit - len(data))
    return offset, data
