"""Finding jobs by `slurm_id`, owner or time, and reading no others. Their progress is left out."""

from collections.abc import Callable, Collection, Iterable

from mlsched.model import ids, submission
from mlsched.model.job import Job
from mlsched.store import keys, records
from mlsched.store.connection import Connection


def _unread(connection: Connection, user: str) -> tuple[list[Job], list[bytes]]:
    """The user's unread submissions and cancels. Read them first, or a job could slip between."""
    entries, cancels = connection.atomically(
        [("XRANGE", keys.user_events(user), "-", "+"), ("SMEMBERS", keys.cancels(user))]
    )
    return records.pending(user, entries), cancels


def select(
    connection: Connection,
    user: str,
    ended_since: float | None,
    is_wanted: Callable[[str], bool] | None = None,
) -> list[Job]:
    """The unfinished jobs, and those that have ended since then, of the owners that are wanted."""
    pending, cancels = _unread(connection, user)
    since = "+inf" if ended_since is None else ended_since
    unfinished, finished = connection.atomically(
        [("SMEMBERS", keys.UNFINISHED), ("ZRANGE", keys.FINISHED, since, "+inf", "BYSCORE")]
    )
    names = unfinished + finished
    if is_wanted:
        names = [name for name in names if is_wanted(ids.owner(name.decode()))]
        pending = [job for job in pending if is_wanted(job.user)]
    jobs = {job.id: job for whole in pending for job in submission.expand(whole)}
    jobs |= {job.id: job for job in records.load_records(connection, names)}
    return records.with_cancels(jobs.values(), cancels)


def find(connection: Connection, user: str, numbers: Collection[int]) -> dict[int, list[Job]]:
    """For each number that is known: its job, or all the jobs of its array."""
    pending, cancels = _unread(connection, user)
    below = [
        ("ZRANGE", keys.SLURM_IDS, number, "-inf", "BYSCORE", "REV", "LIMIT", 0, 1)
        for number in numbers
    ]
    names = {name.decode() for found in connection.atomically(below) for name in found}
    arrays = records.array_records(connection, names)
    stored = [ids.element_id(name, i) for name, array in arrays.items() for i in array.indices]
    jobs = {job.id: job for whole in pending for job in submission.expand(whole)}
    jobs |= {job.id: job for job in records.load_records(connection, [*stored, *names])}
    found = _by_number(records.with_cancels(jobs.values(), cancels), numbers)
    if missing := [number for number in numbers if number not in found]:
        found |= _find_unlisted(connection, user, missing)
    return found


def _find_unlisted(connection: Connection, user: str, numbers: list[int]) -> dict[int, list[Job]]:
    """The first release gave no `slurm_id`. Those of its jobs follow from their own numbers."""
    users = connection.call("HGETALL", keys.COUNTERS)[::2]
    own_first = sorted(map(bytes.decode, users), key=lambda name: name != user)
    wholes = {n for number in numbers for n in (number, number // 1_000_000) if n}
    names = [ids.job_id(name, number) for name in own_first for number in wholes]
    arrays = records.array_records(connection, names)
    names += (ids.element_id(name, i) for name, array in arrays.items() for i in array.indices)
    found: dict[int, list[Job]] = {}
    jobs = records.load_records(connection, names)
    for name in reversed(own_first):
        found |= _by_number((job for job in jobs if job.user == name), numbers)
    return found


def _by_number(jobs: Iterable[Job], numbers: Collection[int]) -> dict[int, list[Job]]:
    found: dict[int, list[Job]] = {}
    for job in jobs:
        for number in set(job.slurm_numbers).intersection(numbers):
            found.setdefault(number, []).append(job)
    return found
