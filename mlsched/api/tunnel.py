"""Passing the connections to a local port on to a Unix socket inside a job."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain

from mlsched.api import commands
from mlsched.api.session import Session
from mlsched.attach import channel
from mlsched.errors import MlschedError
from mlsched.model.job import State

#: A node takes 64 from one task.
_MOST_CONNECTIONS = 48
#: It runs inside the job, and so inside its container too.
_PUMP = """
import os, socket, sys, threading
link = socket.socket(socket.AF_UNIX)
link.connect(os.path.expandvars(sys.argv[1]))
def send():
    for data in iter(lambda: os.read(0, 65536), b""):
        link.sendall(data)
    link.shutdown(socket.SHUT_RDWR)
threading.Thread(target=send, daemon=True).start()
for data in iter(lambda: link.recv(65536), b""):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
"""


class Tunnel:
    def __init__(
        self,
        session: Session,
        job_id: str,
        path: str,
        shows_presence: Callable[[bytes], bool],
        tell: Callable[[str], None],
    ) -> None:
        """`path` may name the job's variables. Only data that shows presence wakes the job."""
        self._session, self._job_id, self._path = session, job_id, path
        self._shows_presence, self._tell = shows_presence, tell
        self._slots = threading.Semaphore(_MOST_CONNECTIONS)

    def serve(self, listener: socket.socket) -> None:
        while self._slots.acquire():
            threading.Thread(target=self._join, args=(listener.accept()[0],), daemon=True).start()

    def _join(self, caller: socket.socket) -> None:
        with caller, suppress(OSError, EOFError, MlschedError):
            first = caller.recv(channel.CHUNK_BYTES)
            is_awake = self._session.load(self._job_id).state is State.RUNNING
            if first and (is_awake or self._shows_presence(first)):
                self._relay(caller, first)
        self._slots.release()

    def _relay(self, caller: socket.socket, first: bytes) -> None:
        task = commands.await_task(self._session, self._job_id, 0, self._tell)
        command = ["python3", "-I", "-S", "-c", _PUMP, self._path]
        attachment = commands.start(self._session, task, command, None, self._shows_presence)
        chunks = chain([first], iter(partial(_receive, caller), b""), [b""])
        threading.Thread(target=attachment.send_input, args=(chunks,), daemon=True).start()
        try:
            while (message := attachment.receive())[0] != channel.EXIT:
                with suppress(OSError):  # its end of input follows, which ends the pump
                    if message[0] == channel.OUTPUT:
                        caller.sendall(message[1])
        finally:
            attachment.channel.close()
            with suppress(OSError):
                caller.shutdown(socket.SHUT_RDWR)


def _receive(caller: socket.socket) -> bytes:
    with suppress(OSError):
        return caller.recv(channel.CHUNK_BYTES)
    return b""
