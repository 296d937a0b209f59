"""The parts of a spec that stay out of the public record: the names of its blobs, and its webhook.

Whoever knows a blob's name and has a node can read the blob, and a webhook's URL is a credential.
"""

import msgspec
from msgspec.structs import replace

from mlsched.model.job import Job
from mlsched.model.spec import JobSpec
from mlsched.store import keys
from mlsched.store.connection import Connection


class _Parts(msgspec.Struct, array_like=True):
    environment: str = ""
    tree: str = ""
    webhook: str | None = None


def encode(spec: JobSpec) -> bytes:
    parts = _Parts(spec.environment_blob, spec.tree.blob if spec.tree else "", spec.webhook)
    return msgspec.json.encode(parts)


def restore(spec: JobSpec, encoded: bytes | None) -> JobSpec:
    """With None, the spec as the public sees it."""
    parts = msgspec.json.decode(encoded, type=_Parts) if encoded else _Parts()
    return replace(
        spec,
        environment_blob=parts.environment,
        tree=spec.tree and replace(spec.tree, blob=parts.tree),
        webhook=parts.webhook,
    )


def whole_spec(connection: Connection, job: Job) -> JobSpec | None:
    """Of a finished job, for its owner. None if only its public record is left."""
    encoded = connection.call("HGET", keys.finished_private(job.user), job.id)
    return restore(job.spec, encoded) if encoded else None
