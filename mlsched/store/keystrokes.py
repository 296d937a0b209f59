"""What is typed into `run --pty`, on its way from the client to the node."""

from typing import Literal

import msgspec

from mlsched.store import keys
from mlsched.store.connection import Connection

#: A client that has been silent for this long has gone.
SILENCE_SECONDS = 60
#: Encoded, so many bytes fit a pipe's atomic write.
MAX_KEYS = 600

#: Keys are bytes read as Latin-1, and a size is `ROWS COLUMNS`. Either is also a sign of life.
Input = tuple[Literal["keys", "size"], str]


def send(connection: Connection, node: str, task: str, given: Input) -> None:
    key = keys.keystrokes(node, task)
    connection.atomically(
        [("RPUSH", key, msgspec.json.encode(given)), ("EXPIRE", key, SILENCE_SECONDS)]
    )


def receive(connection: Connection, node: str, task: str) -> Input | None:
    """Waits for up to a second."""
    popped = connection.call("BLPOP", keys.keystrokes(node, task), 1)
    if not popped:
        return None
    try:
        given: Input = msgspec.json.decode(popped[1], type=Input)
    except ValueError:
        return None
    return given[0], given[1][:MAX_KEYS]
