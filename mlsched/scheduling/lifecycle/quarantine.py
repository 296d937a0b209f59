"""Quarantining a broken GPU. It is always free, and would otherwise be given the whole queue."""

from mlsched.model import ids
from mlsched.model.job import Job, Outcome, Reason, Task
from mlsched.model.node import GpuHealth, Node, Reading
from mlsched.scheduling.resources.node_info import NodeInfo
from mlsched.scheduling.state import ClusterState

#: A GPU is suspect after this many consecutive jobs fail on it within this time.
FAILURES, QUICK_SECONDS = 3, 60.0
#: The length of a quarantine, as the jobs may be to blame. Each further failure doubles it.
REST_SECONDS = 300.0
#: A user who submits this long after a failure has seen it, and is debugging the script.
_EDITING_SECONDS = 5.0


def note_reading(node: Node, reading: Reading, at: float) -> None:
    """Start and end quarantines for a new reading. Call it before the reading is stored."""
    for uuid, gpu in reading.gpus.items():
        if gpu.fault and gpu.fault != getattr(node.reading.gpus.get(uuid), "fault", None):
            node.gpu_health[uuid] = GpuHealth(closed_for=gpu.fault)
    for health in node.gpu_health.values():
        if health.opens_at and at >= health.opens_at:
            health.closed_for = health.opens_at = None


def note_end(
    state: ClusterState, node_info: NodeInfo, job: Job, task: Task, outcome: Outcome, at: float
) -> None:
    if not task.gpu_uuids or (seconds := outcome.run_seconds) is None:
        return
    healths = node_info.node.gpu_health
    if outcome.reason is None or seconds > QUICK_SECONDS:
        for uuid in task.gpu_uuids:
            if uuid in healths and not healths[uuid].closed_for:
                del healths[uuid]
        for health in healths.values():
            health.works_elsewhere |= job.family in health.failed.values()
    elif outcome.reason is Reason.EXIT_CODE:
        for uuid in task.gpu_uuids:
            health = healths.setdefault(uuid, GpuHealth())
            is_same_person = job.user in map(ids.owner, list(health.failed)[-1:])
            if (
                is_same_person
                and job.submitted_at > health.failed_at + _EDITING_SECONDS
                and not health.rests
            ):
                health = healths[uuid] = GpuHealth(closed_for=health.closed_for)
            health.failed_at = at
            health.failed = dict([*health.failed.items(), (job.id, job.family)][-FAILURES:])
            if not health.closed_for and _is_to_blame(state, node_info, uuid, at - 2 * seconds):
                health.closed_for = f"{', '.join(health.failed)} each failed on it at once"
                health.opens_at = at + REST_SECONDS * 2 ** min(health.rests, 10)
                health.rests += 1


def _is_to_blame(state: ClusterState, node_info: NodeInfo, uuid: str, before: float) -> bool:
    """Whether the GPU caused the failures. One user's broken script must not quarantine any GPU."""
    health = node_info.node.gpu_health[uuid]
    if len(health.failed) < FAILURES:
        return False
    if health.works_elsewhere or len(set(map(ids.owner, health.failed))) == FAILURES:
        return True
    families = set(health.failed.values())
    return any(
        (job.family in families or len(families) == FAILURES)
        and (job.attempts[-1].started_at or before) < before
        and any(task.gpu_uuids and uuid not in task.gpu_uuids for task in job.attempts[-1].tasks)
        for job in state.active.values()
    )
