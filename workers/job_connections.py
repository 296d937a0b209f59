"""What jobs connect to their node for: calls to the cluster, and attachments to their clients."""

import os
import re
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from mlsched.attach import channel, node_socket
from mlsched.errors import MlschedError
from mlsched.store import attachments, relay
from mlsched.store.connection import Subscription
from mlsched.store.node import NodeStore

#: Each takes a thread. A task that has more must try again.
_MOST_CONNECTIONS = 64
#: A client that has not listened for this long, while Redis was up, has gone.
GONE_SECONDS = 30.0


class JobConnections:
    def __init__(self, path: str, store: NodeStore) -> None:
        self._store, self._open = store, Counter[str]()
        self._relay, self._counting = relay.Relay(store.connection, store.name), threading.Lock()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        with suppress(FileNotFoundError):
            os.unlink(path)
        with node_socket.short(path) as short:
            self._socket.bind(short)
        os.chmod(path, 0o600)

    def run(self) -> None:
        """Take the connections that supervisors hand over, each with the key of its task."""
        while True:
            key, descriptors, *_ = socket.recv_fds(self._socket, 1000, 1)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
                task, connected = key.decode(errors="replace"), socket.socket(fileno=descriptor)
                with self._counting:
                    if self._open[task] >= _MOST_CONNECTIONS:
                        connected.close()
                        continue
                    self._open[task] += 1
                threading.Thread(target=self._serve, args=(task, connected), daemon=True).start()

    def _serve(self, task: str, connected: socket.socket) -> None:
        connection, node = self._store.connection, self._store.name
        try:
            link = node_socket.Frames(connected)
            with suppress(OSError, EOFError, MlschedError), closing(link):
                greeting = link.receive(100)
                while greeting == node_socket.CALLS:
                    call = link.receive(node_socket.MAX_CALL_BYTES)
                    link.send(self._relay.serve(task, call))
                if re.fullmatch(b"[0-9a-f]{16}", greeting):
                    line = attachments.node_end(connection, node, task, greeting.decode())
                    _join(link, line, partial(self._has_started, task))
        finally:
            with self._counting:
                self._open -= Counter([task])

    def _has_started(self, task: str) -> bool:
        """Whether the scheduler has recorded the start, before which no client can listen."""
        assignment = self._store.desired_state([task]).wanted.get(task)
        return not assignment or assignment.started


def _join(
    link: node_socket.Frames, line: attachments.Line, has_started: Callable[[], bool]
) -> None:
    """Pass datagrams both ways, until the job's process or Redis goes away."""
    is_over, heard_at = threading.Event(), time.monotonic()

    def to_job(subscription: Subscription) -> None:
        with suppress(OSError, MlschedError), closing(subscription):
            while not is_over.is_set():
                for datagram in subscription.messages(1):
                    link.send(datagram)
        is_over.set()

    threading.Thread(target=to_job, args=(line.listen(),), daemon=True).start()
    try:
        while not is_over.is_set():
            if line.send(link.receive(2 * channel.CHUNK_BYTES)) or not has_started():
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > GONE_SECONDS:
                link.send(channel.GONE)
    except (EOFError, ConnectionResetError):
        line.send(channel.GONE)
    finally:
        is_over.set()
