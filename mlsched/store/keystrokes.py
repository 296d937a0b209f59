"""What is typed into `run --pty`, on its way from the client to the node.

It goes through a channel, since Redis would write a key to disk, passwords and all.
"""

from collections.abc import Iterator
from contextlib import suppress

import msgspec

from mlsched.model.messages import MAX_KEYS, Input
from mlsched.store import keys
from mlsched.store.connection import Connection, Subscription

#: A client that has been silent for this long has gone.
SILENCE_SECONDS = 60


def send(connection: Connection, node: str, task: str, given: Input) -> bool:
    """Publish input for a task. Returns False if its node is not listening."""
    return bool(connection.call("PUBLISH", keys.keystrokes(node, task), msgspec.json.encode(given)))


def listen(connection: Connection, node: str, task: str) -> Subscription:
    return connection.subscribe(keys.keystrokes(node, task))


def receive(subscription: Subscription) -> Iterator[Input]:
    """Yield the input that arrives, waiting up to a second for it."""
    for message in subscription.messages(1):
        with suppress(ValueError):
            given: Input = msgspec.json.decode(message, type=Input)
            yield given[0], given[1][:MAX_KEYS]
