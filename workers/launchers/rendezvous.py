"""Connecting a gang's tasks to the first one. Both sides prove that they know the job's secret."""

import json
import os
import queue
import socket
import threading
import time
from contextlib import suppress
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, NamedTuple

from mlsched.model.environment import SECRET_VARIABLE

_MEETING_SECONDS = 120.0
_MAX_MESSAGE_BYTES = 1 << 22


class Gang(NamedTuple):
    rank: int
    size: int
    host: str
    port: int
    secret: bytes

    @classmethod
    def take(cls) -> "Gang":
        """Read the gang from the environment, and remove the secret from there."""
        variables = os.environ
        if not (secret := variables.pop(SECRET_VARIABLE, "")):
            raise OSError("the job has no secret for its launcher; submit it again")
        rank, size, port = (int(variables[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
        return cls(rank, size, variables["MASTER_ADDR"], port, f"{secret}:{port}".encode())


class Link:
    def __init__(self, connected: socket.socket, secret: bytes, challenges_first: bool) -> None:
        #: This end's address, which the other end can reach.
        self.address: str = connected.getsockname()[0]
        connected.settimeout(None)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection, self._sending = Connection(connected.detach()), threading.Lock()
        steps = [deliver_challenge, answer_challenge]
        for step in steps if challenges_first else reversed(steps):
            step(self._connection, secret)

    def send(self, message: object) -> None:
        self._connection.send_bytes(json.dumps(message).encode())

    def receive(self) -> Any:
        return json.loads(self._connection.recv_bytes(_MAX_MESSAGE_BYTES))

    def post(self, kind: bytes, data: bytes = b"") -> None:
        """Send a message of `attach.channel`, from any thread. If the link is down it is lost."""
        with self._sending, suppress(OSError):
            self._connection.send_bytes(kind + data)

    def fetch(self) -> tuple[bytes, bytes]:
        message = self._connection.recv_bytes(_MAX_MESSAGE_BYTES)
        return message[:1], message[1:]


def family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def gather(gang: Gang) -> dict[int, tuple[Link, str]]:
    """In the first task, wait for all others. Returns each one's link and node, by rank."""
    listen = partial(socket.create_server, family=family(gang.host), backlog=gang.size)
    try:
        server = listen((gang.host, gang.port))
    except OSError:
        # The address at which others reach it need not be one of its own.
        server = listen(("", gang.port))
    arrivals: queue.Queue[tuple[int, Link, str]] = queue.Queue()

    def greet(connected: socket.socket) -> None:
        with suppress(OSError, EOFError, AuthenticationError, AssertionError):
            link = Link(connected, gang.secret, challenges_first=True)
            rank, node = link.receive()
            arrivals.put((rank, link, node))

    def accept() -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=greet, args=(server.accept()[0],), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    others: dict[int, tuple[Link, str]] = {}
    with server:
        try:
            while len(others) < gang.size - 1:
                rank, link, node = arrivals.get(timeout=_MEETING_SECONDS)
                others[rank] = link, node
        except queue.Empty:
            raise OSError(f"not every task could reach {gang.host}:{gang.port}") from None
        server.shutdown(socket.SHUT_RDWR)
    return dict(sorted(others.items()))


def join(gang: Gang) -> Link:
    give_up = time.monotonic() + _MEETING_SECONDS
    while True:
        try:
            connected = socket.create_connection((gang.host, gang.port), timeout=5)
            link = Link(connected, gang.secret, challenges_first=False)
        except (AuthenticationError, AssertionError):
            raise OSError(f"a stranger listens on {gang.host}:{gang.port}") from None
        except OSError as error:
            if time.monotonic() > give_up:
                raise OSError(f"cannot reach {gang.host}:{gang.port}: {error}") from None
            time.sleep(0.05)
        else:
            link.send([gang.rank, os.environ["MLSCHED_NODE"]])
            return link
