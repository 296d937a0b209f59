"""The points of a job's curves, and the traces that its family and its sweep keep of them.

Only the owner may read these, so they are stored separately.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from mlsched.errors import NotAllowed
from mlsched.model import ids
from mlsched.model.arrays import ArrayRecord
from mlsched.model.family import Family
from mlsched.model.job import Job
from mlsched.model.progress import Trace
from mlsched.store import keys
from mlsched.store.connection import Command, Connection
from mlsched.store.migrations import decode_job

_POINTS = msgspec.json.Decoder(tuple[list[float], list[float]])
_FAMILY_TRACES = msgspec.json.Decoder(tuple[Trace, ...])
_ARRAY_TRACES = msgspec.json.Decoder(dict[str, Trace])
_AT_ONCE = 200


def write(job: Job) -> Iterator[Command]:
    """The commands that store the job's record and, separately, its points."""
    progress = job.progress
    training, validation = progress.training, progress.validation
    if _has_values(job):
        points = msgspec.json.encode((training.points, validation.points))
        yield ("HSET", keys.curves(job.user), job.id, points)
        training, validation = (
            replace(each, points=[], chances=[]) for each in (training, validation)
        )
        job = replace(job, progress=replace(progress, training=training, validation=validation))
    yield ("HSET", keys.JOBS, job.id, msgspec.json.encode(job))


def _has_values(job: Job) -> bool:
    return job.progress.training.last is not None or job.progress.validation.last is not None


def fill(connection: Connection, jobs: Sequence[Job]) -> None:
    """Load the jobs' points, where the credential may read them."""
    by_user = defaultdict(list)
    for job in filter(_has_values, jobs):
        by_user[job.user].append(job)
    for user, own in by_user.items():
        with suppress(NotAllowed):
            stored = connection.call("HMGET", keys.curves(user), *(job.id for job in own))
            for job, raw in zip(own, stored, strict=True):
                if raw:
                    job.progress.training.points, job.progress.validation.points = _POINTS.decode(
                        raw
                    )


def write_family(name: str, family: Family | None) -> Iterator[Command]:
    yield _put_traces(_family_place(name), family and family.traces)
    if family is None:
        yield ("HDEL", keys.FAMILIES, name)
    else:
        yield ("HSET", keys.FAMILIES, name, msgspec.json.encode(replace(family, traces=())))


def write_array(name: str, array: ArrayRecord) -> Iterator[Command]:
    yield _put_traces(_array_place(name), array.traces)
    yield ("HSET", keys.ARRAYS, name, msgspec.json.encode(replace(array, traces={})))


def _family_place(name: str) -> tuple[str, str]:
    return keys.curves(name.partition("/")[0]), f"family {name}"


def _array_place(name: str) -> tuple[str, str]:
    return keys.curves(ids.owner(name)), f"array {name}"


def _put_traces(place: tuple[str, str], traces: object) -> Command:
    return ("HSET", *place, msgspec.json.encode(traces)) if traces else ("HDEL", *place)


def _read_traces(connection: Connection, places: list[tuple[str, str]]) -> list[bytes | None]:
    replies = connection.atomically([("HMGET", *place) for place in places]) if places else []
    return [raw for (raw,) in replies]


def with_traces(connection: Connection, families: Mapping[str, Family]) -> dict[str, Family]:
    stored = _read_traces(connection, list(map(_family_place, families)))
    return {
        name: replace(family, traces=_FAMILY_TRACES.decode(raw)) if raw else family
        for (name, family), raw in zip(families.items(), stored, strict=True)
    }


def fill_arrays(connection: Connection, arrays: dict[str, ArrayRecord]) -> dict[str, ArrayRecord]:
    stored = _read_traces(connection, list(map(_array_place, arrays)))
    for array, raw in zip(arrays.values(), stored, strict=True):
        array.traces = _ARRAY_TRACES.decode(raw or b"{}")
    return arrays


def move_out(connection: Connection) -> list[Command]:
    """Commands that move the points out of a few more older records. Empty once all are done."""
    if (cursor := connection.call("HGET", keys.CLUSTER, "curves_cursor") or b"0") == b"done":
        return []
    cursor, flat = connection.call("HSCAN", keys.JOBS, cursor, "COUNT", _AT_ONCE)
    jobs = (decode_job(raw) for raw in flat[1::2] if b'"points"' in raw)
    whole = (job for job in jobs if job.progress.training.points or job.progress.validation.points)
    onward = ("HSET", keys.CLUSTER, "curves_cursor", "done" if cursor == b"0" else cursor)
    return [*(command for job in whole for command in write(job)), onward]
