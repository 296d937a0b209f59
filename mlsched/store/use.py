"""The record of use: core and GPU seconds by user and UTC day. It outlasts the jobs' records."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from mlsched.model.shares import DAY_SECONDS, Amount, by_day
from mlsched.store import keys
from mlsched.store.connection import Command, Connection, as_dict

#: By day, user and kind: `gpus`, `cpus`, `saved_gpus`, `saved_cpus`, or one of the meter's.
Seconds = dict[tuple[int, str, str], float]


def total(charges: Iterable[tuple[str, Amount, float, float]]) -> Seconds:
    seconds: Seconds = defaultdict(float)
    for user, held, start, end in charges:
        for day, length in by_day(start, end).items():
            for kind, count in ("gpus", held.gpus), ("cpus", held.cpus):
                seconds[day, user, kind] += count * length
    return {entry: round(amount, 3) for entry, amount in seconds.items() if amount}


def saved(savings: Iterable[tuple[str, Amount, float, float]]) -> Seconds:
    """What stop rules saved counts on the day of the stop."""
    seconds: Seconds = defaultdict(float)
    for user, held, at, length in savings:
        for kind, count in ("saved_gpus", held.gpus), ("saved_cpus", held.cpus):
            seconds[int(at // DAY_SECONDS), user, kind] += count * length
    return {entry: round(amount, 3) for entry, amount in seconds.items() if amount}


def add(seconds: Seconds) -> Iterator[Command]:
    for (day, user, kind), amount in seconds.items():
        yield ("HINCRBYFLOAT", keys.USE, f"{day} {user} {kind}", amount)


def read(connection: Connection) -> Seconds:
    """The usage of the attempts that have ended."""
    stored = as_dict(connection.call("HGETALL", keys.USE))
    parts = ((name.split(), float(amount)) for name, amount in stored.items())
    return {(int(day), user, kind): amount for (day, user, kind), amount in parts}
