"""Connections from a task to its node. The supervisor says whose each is, so the job need not."""

import os
import socket
from array import array
from contextlib import suppress

from mlsched.attach import node_socket

from .launch import Launch


def _hand_over(node: str, key: str, connected: socket.socket) -> None:
    passed = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [connected.fileno()]))]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line, node_socket.short(node) as path:
        line.sendmsg([key.encode()], passed, socket.MSG_DONTWAIT, path)


def connect_as(node: str, key: str, greeting: bytes) -> node_socket.Frames:
    """Make a connection in a task's name. This needs the rights of the node's own account."""
    own, theirs = socket.socketpair()
    with own, theirs:
        _hand_over(node, key, theirs)
        link = node_socket.Frames(own.dup())
    link.send(greeting)
    return link


class NodeLink:
    def __init__(self, launch: Launch, key: str) -> None:
        """Call it while the control folder is still the supervisor's own."""
        self._node, self._key = launch.node_socket, key
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        with node_socket.short(f"{launch.control_dir}/{node_socket.NAME}") as path:
            self._listener.bind(path)
            os.chmod(path, 0o600)
            if launch.account:
                os.chown(path, *launch.account[:2])
        self._listener.listen(128)

    def fileno(self) -> int:
        return self._listener.fileno()

    def pass_on(self) -> None:
        """Hand over a waiting connection. If the node is away, the job tries again."""
        with suppress(OSError), self._listener.accept()[0] as connected:
            _hand_over(self._node, self._key, connected)

    def connect(self, greeting: bytes) -> node_socket.Frames:
        return connect_as(self._node, self._key, greeting)

    def close(self) -> None:
        self._listener.close()
