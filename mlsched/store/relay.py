"""The store as a job reaches it: through its node, which has the credential.

A job may read what every user may. What it asks to change goes to the scheduler as `Relayed`.
"""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from mlsched.attach import node_socket
from mlsched.errors import BadInput, NotAllowed, Refused, Unreachable
from mlsched.model import events, ids, urls
from mlsched.store import acl, keys, streams
from mlsched.store.connection import Command, Connection

#: How long a job's command sits out a restart of its node or of Redis, and waits for the scheduler.
_OUTAGE_SECONDS, _SCHEDULER_SECONDS = 120.0, 900.0
_READS = acl.PUBLIC_READS.upper().split()


class _Read(msgspec.Struct, tag=True):
    commands: list[list[Any]]


class _Collect(msgspec.Struct, tag=True):
    """Fetch the scheduler's answer, if it has come."""

    token: events.Token


class _Reply(msgspec.Struct):
    results: list[Any] = []
    #: Why Redis could not be asked, and why the request is not allowed.
    outage: str | None = None
    refusal: str | None = None


_CALLS = msgspec.msgpack.Decoder(_Read | _Collect | events.Relayed)


def _is_public(command: list[Any]) -> bool:
    match command:
        case ["TIME"]:
            return True
        case [name, str(key), *words] if name in _READS:
            is_cancels = key == keys.cancels(key.split(":")[-2] if ":" in key else "")
            is_plain = all(type(word) in (str, bytes, int, float) for word in words)
            is_one_key = name != "EXISTS" or not words
            return is_plain and is_one_key and (is_cancels or key.startswith("mlsched:public:"))
    return False


class Relay:
    """On the node: carries out its tasks' calls."""

    def __init__(self, connection: Connection, node: str) -> None:
        self._connection, self._node = connection, node
        #: The node's own credential will do only if it is an admin's.
        self._reader, self._password = connection, os.urandom(24).hex()

    def serve(self, task: str, call: bytes) -> bytes:
        reply = _Reply()
        try:
            match _CALLS.decode(call):
                case _Read(commands):
                    reply.results = self._read(task, commands)
                case _Collect(token):
                    reply.results = [self._collect(token)]
                case events.Relayed() as event:
                    self._send(msgspec.structs.replace(event, task=task))
        except Unreachable as error:
            reply.outage = str(error)
        except (ValueError, RecursionError) as error:
            reply.refusal = str(error)
        return msgspec.msgpack.encode(reply)

    def _send(self, event: events.Relayed | events.ReaderRequested) -> None:
        self._connection.durably(streams.append(keys.node_events(self._node), event))

    def _collect(self, token: str) -> bytes | None:
        answer: bytes | None = self._connection.call("GET", keys.answer(self._node, token))
        return answer

    def _read(self, task: str, commands: list[list[Any]]) -> list[Any]:
        """A job sees no submission that the scheduler has yet to read."""
        asked = [each for each in commands if each[:1] != ["XRANGE"]]
        if not all(map(_is_public, asked)):
            raise NotAllowed("a job may read only the queue and the nodes")
        try:
            results = iter(self._reader.atomically(list(map(tuple, asked))))
        except (NotAllowed, Refused):
            self._borrow_reader(task)
            results = iter(self._reader.atomically(list(map(tuple, asked))))
        return [[] if each[:1] == ["XRANGE"] else next(results) for each in commands]

    def _borrow_reader(self, task: str) -> None:
        token = os.urandom(8).hex()
        self._send(events.ReaderRequested(task, token, acl.password_hash(self._password)))
        _await_answer(partial(self._collect, token), "nothing was done")
        name = acl.reader_name(self._node)
        self._reader = Connection(urls.with_credentials(self._connection.url, name, self._password))


def _await_answer(collect: Callable[[], bytes | None], outlook: str) -> events.Answer:
    began = time.monotonic()
    while not (raw := collect()):
        if (waited := time.monotonic() - began) > _SCHEDULER_SECONDS:
            raise Unreachable(f"the scheduler does not answer; {outlook}")
        time.sleep(min(1.0, 0.005 + waited / 10))
    if (answer := msgspec.json.decode(raw, type=events.Answer)).error:
        raise BadInput(answer.error)
    return answer


class NodeConnection(Connection):
    """In a job: takes the place of a connection to Redis."""

    def __init__(self, control: str, job_id: str) -> None:
        super().__init__(f"redis://{ids.owner(job_id)}@node")
        self._control = control
        self._link: node_socket.Frames | None = None

    def call(self, *command: str | bytes | int | float) -> Any:
        return self.atomically([command])[0]

    def atomically(self, commands: Sequence[Command]) -> list[Any]:
        return self._call(_Read([list(each) for each in commands]))

    def ask(self, **request: Any) -> events.Answer:
        """Have the scheduler act in the owner's name. `request` has fields of `Relayed`."""
        self._call(event := events.Relayed("", os.urandom(8).hex(), **request))
        return _await_answer(lambda: self._call(_Collect(event.token))[0], "it may act later")

    def _call(self, call: object) -> list[Any]:
        if len(encoded := msgspec.msgpack.encode(call)) > node_socket.MAX_CALL_BYTES:
            raise BadInput(f"a job may submit at most {node_socket.MAX_CALL_BYTES >> 20}M at once")
        give_up = time.monotonic() + _OUTAGE_SECONDS
        while True:
            try:
                self._link = self._link or node_socket.connect(self._control, node_socket.CALLS)
                self._link.send(encoded)
                reply = msgspec.msgpack.decode(self._link.receive(), type=_Reply)
            except (FileNotFoundError, ConnectionRefusedError):
                raise Unreachable("the job that this command was started in has ended") from None
            except (OSError, EOFError):
                self._link, reply = None, _Reply(outage="this job's node does not answer")
            if reply.refusal:
                raise NotAllowed(reply.refusal)
            if not reply.outage:
                return reply.results
            if time.monotonic() > give_up:
                raise Unreachable(reply.outage)
            time.sleep(0.5)


def is_answered(connection: Connection, node: str, token: str) -> bool:
    return bool(connection.call("EXISTS", keys.answer(node, token)))
