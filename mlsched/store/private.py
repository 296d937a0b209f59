"""The parts of a spec that stay out of the public record: the names of its blobs, and its webhook.

Whoever knows a blob's name and has a node can read the blob, and a webhook's URL is a credential.
"""

import sys
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from mlsched.model.job import Job
from mlsched.model.spec import JobSpec
from mlsched.store import curves, keys, records
from mlsched.store.connection import Connection
from mlsched.store.migrations import decode_job


class _Parts(msgspec.Struct, array_like=True):
    environment: str = ""
    tree: str = ""
    webhook: str | None = None


def encode(spec: JobSpec) -> bytes:
    parts = _Parts(spec.environment_blob, spec.tree.blob if spec.tree else "", spec.webhook)
    return msgspec.json.encode(parts)


def without_webhook(encoded: bytes) -> bytes:
    return msgspec.json.encode(replace(msgspec.json.decode(encoded, type=_Parts), webhook=None))


def restore(spec: JobSpec, encoded: bytes | None) -> JobSpec:
    """The spec with its private parts put back. With None, the spec as the public sees it."""
    parts = msgspec.json.decode(encoded, type=_Parts) if encoded else _Parts()
    return replace(
        spec,
        environment_blob=parts.environment,
        tree=spec.tree and replace(spec.tree, blob=parts.tree),
        webhook=parts.webhook,
    )


def whole_spec(connection: Connection, job: Job) -> JobSpec | None:
    """A finished or a snapshot job's full spec, for its owner. None if it is not stored."""
    encoded = connection.call("HGET", keys.finished_private(job.user), job.id)
    return restore(job.spec, encoded) if encoded else None


def whole_unfinished_jobs(connection: Connection) -> Iterator[Job]:
    """Yield the unfinished jobs with full specs. An array's jobs share objects, to save memory."""
    job_ids = sorted(connection.call("SMEMBERS", keys.UNFINISHED))
    before: tuple[JobSpec, bytes | None, Job] | None = None
    for start in range(0, len(job_ids), records.PAGE):
        page = job_ids[start : start + records.PAGE]
        stored = connection.atomically([("HMGET", key, *page) for key in (keys.JOBS, keys.PRIVATE)])
        jobs = []
        for raw, parts in zip(*stored, strict=True):
            if raw is None:
                continue
            job = decode_job(raw)
            public = replace(job.spec, element=None)
            if before and before[:2] == (public, parts):
                job.spec = replace(before[2].spec, element=job.spec.element)
            else:
                job.spec = restore(job.spec, parts)
            if before and before[2].priority == job.priority:
                job.priority = before[2].priority
            job.user, before = sys.intern(job.user), (public, parts, job)
            jobs.append(job)
        curves.fill(connection, jobs)
        yield from jobs
