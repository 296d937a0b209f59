"""Every key. The prefixes are drawn so that one Redis ACL pattern covers one kind of access.

public:       anyone reads, the scheduler writes
core:         the scheduler and admins
user:U:       user U writes; nodes read blobs and cancels
node:N:       node N writes
assigned:N    node N reads, the scheduler writes
out:U@N/      node N writes, user U reads; also channels
in:U@N/       channels on which user U sends, and node N listens
"""

from mlsched.model import ids

FORMAT = 1

CLUSTER = "mlsched:public:cluster"
LEASE = "mlsched:public:lease"
JOBS = "mlsched:public:jobs"
UNFINISHED = "mlsched:public:unfinished"
#: The summary of each unfinished job. The first release kept none; see `summarised` in CLUSTER.
SUMMARIES = "mlsched:public:summaries"
FINISHED = "mlsched:public:finished"
NODES = "mlsched:public:nodes"
WAITS = "mlsched:public:waits"
STREAMS = "mlsched:public:streams"
MEMBERS = "mlsched:public:members"
COUNTERS = "mlsched:public:tallies"
FAMILIES = "mlsched:public:families"
ARRAYS = "mlsched:public:arrays"
QUOTAS = "mlsched:public:quotas"
USE = "mlsched:public:use"
#: The last `slurm_id` that was given out. Users may only raise it.
SLURM_ID = "mlsched:public:slurm-id"
#: The ids of jobs and arrays, each scored by its `slurm_id`.
SLURM_IDS = "mlsched:public:slurm-ids"
SET_ASIDE = "mlsched:public:set-aside"

LEADER = "mlsched:core:leader"
ADMIN_EVENTS = "mlsched:core:events"
WEIGHTS = "mlsched:core:weights"
CREDENTIALS = "mlsched:core:credentials"
#: What each unfinished job's public record leaves out.
PRIVATE = "mlsched:core:private"
WEBHOOKS = "mlsched:core:webhooks"
#: The list of ended tasks' output tails, oldest first, and their total size.
TAILS = "mlsched:core:tails"
TAIL_BYTES = "mlsched:core:tail-bytes"

JOIN_EVENTS = "mlsched:join:nodes:events"

#: A channel. Each message names a stream that has a new entry.
NOTIFY = "mlsched:bell"

SCHEDULER_QUEUE = "mlsched.scheduler"


def table(name: str) -> str:
    """The key under which a controller keeps its records."""
    return f"mlsched:public:{name}"


def user_events(user: str) -> str:
    return f"mlsched:user:{user}:events"


def job_counter(user: str) -> str:
    return f"mlsched:user:{user}:counter"


def submission_token(user: str, token: str) -> str:
    return f"mlsched:user:{user}:token:{token}"


def submission_key(user: str, key: str) -> str:
    import hashlib  # slow to load, and `status` has no need of it

    return f"mlsched:user:{user}:key:{hashlib.sha256(key.encode()).hexdigest()}"


def blob_bytes(user: str) -> str:
    return f"mlsched:user:{user}:blob-bytes"


def unused_blobs(user: str) -> str:
    return f"mlsched:core:unused-blobs:{user}"


def finished_private(user: str) -> str:
    return f"mlsched:user:{user}:private"


def curves(user: str) -> str:
    return f"mlsched:user:{user}:curves"


def cancels(user: str) -> str:
    return f"mlsched:user:{user}:cancels"


def blob(user: str, digest: str) -> str:
    return f"mlsched:user:{user}:blob:{digest}"


def node_events(node: str) -> str:
    return f"mlsched:node:{node}:events"


def node_reports(node: str) -> str:
    return f"mlsched:node:{node}:reports"


def holds_reports(stream: str) -> bool:
    return stream.endswith(":reports")


def twin(stream: str) -> str | None:
    """For one of a node's two streams, the other."""
    role, sender = role_and_sender(stream)
    if role != "node":
        return None
    return node_events(sender) if holds_reports(stream) else node_reports(sender)


def node_claim(node: str) -> str:
    return f"mlsched:node:{node}:claim"


def answer(node: str, token: str) -> str:
    return f"mlsched:node:{node}:answer:{token}"


def assigned(node: str) -> str:
    return f"mlsched:assigned:{node}"


def node_queue(node: str) -> str:
    return f"mlsched.node.{node}/"


def output(node: str, task: str, kind: str) -> str:
    return f"mlsched:out:{ids.owner(ids.split_task_key(task)[0])}@{node}/{task}/{kind}"


def attachment_input(node: str, task: str, token: str) -> str:
    return f"mlsched:in:{ids.owner(ids.split_task_key(task)[0])}@{node}/{task}/{token}"


def attachment_output(node: str, task: str, token: str) -> str:
    return output(node, task, f"attached/{token}")


def output_chunk(node: str, task: str, kind: str, offset: int) -> str:
    return f"{output(node, task, kind)}/{offset}"


def folder_answers(user: str, node: str, token: str) -> str:
    return f"mlsched:out:{user}@{node}/folders/{token}"


def role_and_sender(key: str) -> tuple[str, str]:
    """The role (`user`, `node`, `join` or `core`) and the owner in a stream's or blob's key."""
    _, role, sender, *_ = key.split(":")
    return role, sender
