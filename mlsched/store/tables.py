"""The records of controllers. Anyone may read them, and only the leader writes them."""

from typing import TypeVar

import msgspec

from mlsched.store import keys
from mlsched.store.connection import Connection, LeadersWrite

T = TypeVar("T")


def read(connection: Connection, table: str, name: str, kind: type[T]) -> T:
    """A record that is missing reads as its type's defaults."""
    return msgspec.json.decode(connection.call("HGET", keys.table(table), name) or b"{}", type=kind)


def write(as_leader: LeadersWrite, table: str, name: str, record: object) -> None:
    as_leader(("HSET", keys.table(table), name, msgspec.json.encode(record)))


def keep_only(connection: Connection, as_leader: LeadersWrite, table: str, kept: set[str]) -> None:
    if gone := {raw.decode() for raw in connection.call("HKEYS", keys.table(table))} - kept:
        as_leader(("HDEL", keys.table(table), *gone))
