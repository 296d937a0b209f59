"""The datagrams between a client and a process in its job. `attach/channel.py` orders them.

They go through Redis's channels, since a key would be written to disk, passwords and all.
"""

from mlsched.model import events, ids
from mlsched.store import keys, streams
from mlsched.store.connection import Connection, Subscription


class Line:
    """One end of an attachment. After Unreachable, `listen` again."""

    def __init__(self, connection: Connection, outgoing: str, incoming: str) -> None:
        self._connection, self._outgoing, self._incoming = connection, outgoing, incoming

    def send(self, datagram: bytes) -> bool:
        """Returns False if the other end is not listening."""
        return bool(self._connection.call("PUBLISH", self._outgoing, datagram))

    def listen(self) -> Subscription:
        return self._connection.subscribe(self._incoming)


def client_end(connection: Connection, node: str, task: str, token: str) -> Line:
    names = (node, task, token)
    return Line(connection, keys.attachment_input(*names), keys.attachment_output(*names))


def node_end(connection: Connection, node: str, task: str, token: str) -> Line:
    names = (node, task, token)
    return Line(connection, keys.attachment_output(*names), keys.attachment_input(*names))


def request(connection: Connection, event: events.AttachRequested) -> None:
    owner = ids.owner(ids.split_task_key(event.task)[0])
    connection.atomically(streams.append(keys.user_events(owner), event))
