"""The socket in a task's control folder. Its supervisor hands each connection to the node."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

NAME = "node"
#: A connection's first frame is this, for calls to the cluster, or else an attachment's token.
CALLS = b"calls"
MAX_CALL_BYTES = 16 << 20


class Frames:
    """Messages over a stream socket. Any thread may send."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._sending = connected, threading.Lock()
        self._reader = connected.makefile("rb")

    def send(self, frame: bytes) -> None:
        with self._sending:
            self._socket.sendall(len(frame).to_bytes(4) + frame, socket.MSG_NOSIGNAL)

    def receive(self, max_bytes: int = 1 << 32) -> bytes:
        size = int.from_bytes(head := self._reader.read(4))
        if len(head) < 4 or size > max_bytes or len(frame := self._reader.read(size)) < size:
            raise EOFError
        return frame

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.close()
        self._socket.close()


@contextmanager
def short(path: str) -> Iterator[str]:
    """Another name for the path, within the 107 bytes that a socket's may have."""
    folder = os.open(os.path.dirname(path), os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)


def connect(control: str, greeting: bytes) -> Frames:
    with socket.socket(socket.AF_UNIX) as plain, short(f"{control}/{NAME}") as path:
        plain.connect(path)
        link = Frames(plain.dup())
    link.send(greeting)
    return link
