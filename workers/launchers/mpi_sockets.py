"""The sockets between an MPI job's tasks and its shims, closed to other accounts."""

import os
import socket
import struct


def _is_own(connected: socket.socket) -> bool:
    credentials = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def listen(name: str) -> socket.socket:
    """Listen in the abstract namespace, which leaves no file behind."""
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
