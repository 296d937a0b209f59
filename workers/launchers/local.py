"""What the processes of a launcher share on one machine: sockets, children and their statuses."""

import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

#: Runs another role of this package.
PROGRAM = [sys.executable, "-I", "-S", os.path.dirname(os.path.abspath(__file__))]


class Terminated(Exception):
    pass


def raise_on_sigterm() -> None:
    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise Terminated

    signal.signal(signal.SIGTERM, stop)


def spawn(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, **options)
    except FileNotFoundError:
        raise FileNotFoundError(f"command not found: {command[0]}") from None


def status_of(process: subprocess.Popen[bytes]) -> int:
    """As a shell gives it."""
    return status if (status := process.wait()) >= 0 else 128 - status


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _is_own(connected: socket.socket) -> bool:
    credentials = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def listen(name: str) -> socket.socket:
    """In the abstract namespace, so that it leaves nothing behind."""
    server = socket.socket(socket.AF_UNIX)
    server.bind(f"\0{name}")
    server.listen(128)
    return server


def accept(server: socket.socket) -> socket.socket:
    """The next connection from this account."""
    while not _is_own(connected := server.accept()[0]):
        connected.close()
    return connected


def connect(name: str) -> socket.socket:
    connected = socket.socket(socket.AF_UNIX)
    connected.connect(f"\0{name}")
    if not _is_own(connected):
        raise OSError("another account has taken the launcher's socket")
    return connected
