"""What the nodes of a job's tasks are told to run."""

from collections.abc import Iterable

from msgspec.structs import replace

from mlsched.model import ids, ports
from mlsched.model.assignment import Assignment
from mlsched.model.job import EARLY_STOPS, Attempt, Job, Reason, Task
from mlsched.model.messages import Announcement
from mlsched.scheduling.lifecycle import eviction
from mlsched.scheduling.state import ClusterState

#: Whoever cancels has no use for a checkpoint, unless the job's own `--grace` says otherwise.
CANCEL_GRACE_SECONDS = 5.0


def assignment(state: ClusterState, job: Job, attempt: Attempt, task: Task) -> Assignment:
    grace = job.spec.grace_seconds
    if grace is None:
        grace = state.settings.grace_seconds
        if attempt.stop in (Reason.CANCELLED, Reason.PEER_FAILED):
            grace = min(grace, CANCEL_GRACE_SECONDS)
    peers = _addresses(state, attempt) if job.spec.worker_range else []
    addresses = tuple(dict.fromkeys(peers))[:2]
    early_order = attempt.early_order if attempt.stop in EARLY_STOPS else None
    if early_order and task is not attempt.tasks[attempt.reporter or 0]:
        early_order = replace(early_order, segment=None)
    return Assignment(
        key=task.key,
        spec=job.spec,
        cpus=task.cpus,
        gpu_uuids=task.gpu_uuids,
        grace_seconds=grace,
        attempt=len(job.attempts),
        submitted_at=job.submitted_at,
        account=task.account,
        on_root_node=task.on_root_node,
        last_step=job.progress.step or 0,
        started=task.site is not None,
        stop=attempt.stop,
        early_order=early_order,
        suspension=attempt.suspension,
        may_save_instead=attempt.is_frozen and not (job.held or eviction.loses_work(job)),
        notes=task.notes,
        slurm_ids=job.slurm_ids,
        replaces=() if task.site else _abandoned_placements(state, job, task),
        at_barrier=attempt.at_barrier,
        ready=task.ready,
        port=attempt.port,
        addresses=addresses,
        peers=tuple(peers) if len(addresses) > 1 and len(peers) <= ports.MOST else (),
        caches=task.allocation.caches,
        profile=bool(task.allocation.trial),
        granted_cpus=_granted_cpus(state, task) if job.spec.persistent else (),
        signals=attempt.signals if task is attempt.tasks[0] or not job.spec.script else {},
        hosts=_hosts(state, attempt) if job.spec.script else (),
        announced=Announcement(job.port, 0, job.details) if job.spec.persistent else None,
    )


def _abandoned_placements(
    state: ClusterState, job: Job, task: Task
) -> tuple[tuple[int, bool], ...]:
    """The job's abandoned placements that may still run, as no node has confirmed their end."""
    found = set()
    for earlier in (each for attempt in job.attempts[:-1] for each in attempt.tasks):
        if earlier.outcome and earlier.outcome.reason is Reason.NODE_LOST:
            there = state.node_infos.get(earlier.allocation.node)
            placement = ids.split_task_key(earlier.key)[1]
            if not there or earlier.key in there.node.stale:
                here = state.node_infos[task.allocation.node].node.spec.storage
                found.add((placement, bool(there and there.node.spec.storage == here)))
    return tuple(sorted(found))


def _granted_cpus(state: ClusterState, task: Task) -> tuple[int, ...]:
    cpus = state.node_infos[task.allocation.node].node.spec.cpus
    return tuple(cpus[slot].cpu for slot in task.allocation.cpu_slots)


def _addresses(state: ClusterState, attempt: Attempt) -> list[str]:
    node_infos = (state.node_infos.get(task.allocation.node) for task in attempt.tasks)
    return [node_info.node.spec.address for node_info in node_infos if node_info]


def _hosts(state: ClusterState, attempt: Attempt) -> tuple[tuple[str, str, int], ...]:
    held = (task.allocation.resumes_as or task.allocation for task in attempt.tasks)
    return tuple(
        (each.node, info.node.spec.address, len(each.cpu_slots))
        for each in held
        if (info := state.node_infos.get(each.node))
    )


def assign(state: ClusterState, job: Job, tasks: Iterable[Task]) -> None:
    """Bring up to date what the nodes of these tasks are told to run."""
    attempt = job.attempts[-1]
    for task in tasks:
        if task.outcome is None:
            state.changes.assignments[task.allocation.node, task.key] = assignment(
                state, job, attempt, task
            )
