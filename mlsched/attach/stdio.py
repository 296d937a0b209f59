"""Pipes and terminals, at either end of an attachment."""

import errno
import fcntl
import os
import select
import struct
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .channel import CHUNK_BYTES

_END_OF_FILE = b"\x04"


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            _await(descriptor, select.POLLOUT)


def _await(descriptor: int, event: int) -> None:
    (poll := select.poll()).register(descriptor, event)
    poll.poll()


def chunks(descriptor: int) -> Iterator[bytes]:
    """Read to the end, and then yield an empty chunk. The caller must ignore SIGTTIN."""
    while True:
        try:
            chunk = os.read(descriptor, CHUNK_BYTES)
        except BlockingIOError:
            _await(descriptor, select.POLLIN)
            continue
        except OSError as error:
            if error.errno == errno.EIO and os.isatty(descriptor):  # we are in the background
                time.sleep(0.2)
                continue
            chunk = b""
        yield chunk
        if not chunk:
            return


class InputSink:
    """A command's standard input: a pipe's writing end, or a terminal's master."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._is_terminal = descriptor, os.isatty(descriptor)
        self._last = b"\n"
        self._is_open = True

    def write(self, data: bytes) -> None:
        """Empty data ends the input. What the command will not read any more is dropped."""
        if not self._is_open:
            return
        if not (data or self._is_terminal):
            self._is_open = False
            os.close(self._descriptor)
            return
        # After half a line, the first Ctrl-D only flushes that line.
        self._last = data or _END_OF_FILE * (1 if self._last.endswith(b"\n") else 2)
        with suppress(OSError):
            write_all(self._descriptor, self._last)

    def unread_bytes(self) -> int:
        if self._is_terminal or not self._is_open:
            return 0
        return int(struct.unpack("i", fcntl.ioctl(self._descriptor, termios.FIONREAD, bytes(4)))[0])

    def resize(self, size: str) -> None:
        with suppress(ValueError, OSError, OverflowError, termios.error):
            rows, columns = map(int, size.split())
            termios.tcsetwinsize(self._descriptor, (rows, columns))


def terminal_size() -> str:
    """The size of this process's terminal, as `ROWS COLUMNS`."""
    for descriptor in (1, 0):
        with suppress(OSError):
            if (size := os.get_terminal_size(descriptor)).lines:
                return f"{size.lines} {size.columns}"
    return "24 80"


@contextmanager
def raw_terminal() -> Iterator[None]:
    """If the input is a terminal, take every key as it comes, Ctrl-C too."""
    before = termios.tcgetattr(0) if os.isatty(0) else None
    try:
        if before:
            tty.setraw(0, termios.TCSANOW)
        yield
    finally:
        if before:
            with suppress(termios.error):  # the terminal may have closed
                termios.tcsetattr(0, termios.TCSADRAIN, before)


def take_terminal() -> None:
    """Make stdin the controlling terminal, so that Ctrl-C and a shell's job control work."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
