"""Bringing stored data up to this release's format.

To change the format: raise `keys.FORMAT`, add a step here under the old number, and keep the old
format's fixture in tests/fixtures. Unread events are data too, so a step must rewrite those.
"""

from collections.abc import Callable, Iterable

from mlsched.store import keys
from mlsched.store.connection import Command, Connection, check_format

#: By the format that it reads: a function that gives the commands which make the next one.
STEPS: dict[int, Callable[[Connection], Iterable[Command]]] = {}


def upgrade(connection: Connection) -> None:
    """For the scheduler that holds the lease. Each step happens whole or not at all."""
    while True:
        stored = connection.call("HGET", keys.CLUSTER, "format")
        check_format(
            stored, older_too=stored is not None and stored.isdigit() and int(stored) in STEPS
        )
        if stored is None or (version := int(stored)) == keys.FORMAT:
            return
        commands = STEPS[version](connection)
        connection.atomically([*commands, ("HSET", keys.CLUSTER, "format", version + 1)])
