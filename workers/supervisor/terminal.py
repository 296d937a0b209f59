"""The pseudo-terminal of a job that was started with `run --pty`."""

import fcntl
import os
import struct
import termios
from contextlib import suppress

_MAX_PENDING_BYTES = 16 * 1024 * 1024


class Terminal:
    def __init__(self, size: str) -> None:
        #: The supervisor's end, and the job's.
        self.ends = os.openpty()
        self._pending = b""
        self.resize(size)

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    def resize(self, size: str) -> None:
        with suppress(ValueError, struct.error):
            rows, columns = map(int, size.split())
            fcntl.ioctl(self.ends[0], termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys: bytes = b"") -> None:
        """Send keys to the job. What it is not ready to read waits for the next call."""
        self._pending = (self._pending + keys)[:_MAX_PENDING_BYTES]
        with suppress(OSError):
            while self._pending:
                self._pending = self._pending[os.write(self.ends[0], self._pending) :]


def take_control() -> None:
    """Make stdin the controlling terminal, so that Ctrl-C and a shell's job control work."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
