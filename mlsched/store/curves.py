"""The points of a job's curves. Only the owner may read them, so they are stored separately."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from mlsched.errors import NotAllowed
from mlsched.model.job import Job
from mlsched.store import keys
from mlsched.store.connection import Command, Connection
from mlsched.store.migrations import decode_job

_POINTS = msgspec.json.Decoder(tuple[list[float], list[float]])
_AT_ONCE = 200


def write(job: Job) -> Iterator[Command]:
    """The commands that store the job's record and, separately, its points."""
    progress = job.progress
    training, validation = progress.training, progress.validation
    if _has_values(job):
        points = msgspec.json.encode((training.points, validation.points))
        yield ("HSET", keys.curves(job.user), job.id, points)
        training, validation = (replace(each, points=[]) for each in (training, validation))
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


def move_out(connection: Connection) -> list[Command]:
    """Commands that move the points out of a few more older records. Empty once all are done."""
    if (cursor := connection.call("HGET", keys.CLUSTER, "curves_cursor") or b"0") == b"done":
        return []
    cursor, flat = connection.call("HSCAN", keys.JOBS, cursor, "COUNT", _AT_ONCE)
    jobs = (decode_job(raw) for raw in flat[1::2] if b'"points"' in raw)
    whole = (job for job in jobs if job.progress.training.points or job.progress.validation.points)
    onward = ("HSET", keys.CLUSTER, "curves_cursor", "done" if cursor == b"0" else cursor)
    return [*(command for job in whole for command in write(job)), onward]
