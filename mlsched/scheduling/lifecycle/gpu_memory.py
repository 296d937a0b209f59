"""Keeping a job off the cards that have too little memory for it."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from mlsched.model import wording
from mlsched.model.family import Family
from mlsched.model.job import Attempt, Job, Reason
from mlsched.scheduling.lifecycle import history
from mlsched.scheduling.reasons import impossible
from mlsched.scheduling.resources import gpu_types
from mlsched.scheduling.resources.node_info import NodeInfo
from mlsched.scheduling.state import ClusterState


def used_mib(attempt: Attempt, node_infos: Mapping[str, NodeInfo]) -> int:
    """The most that the attempt is known to have used on one of its cards."""
    most = 0
    for task in attempt.tasks:
        node_info = node_infos.get(task.allocation.node)
        live = node_info.node.reading.tasks.get(task.key) if node_info else None
        if usage := task.outcome.usage if task.outcome else live:
            most = max(most, max(usage.gpu_mem_mib.values(), default=0))
    return min(most, attempt.card_mib)


def note_end(state: ClusterState, job: Job, attempt: Attempt, reason: Reason | None) -> str | None:
    """Raise the job's least card to what the attempt has shown that it needs.

    If it ran out of memory and no larger card could take it, return a message that says so.
    """
    spec = job.spec
    if not attempt.card_mib or spec.gpu_mem_mib or spec.persistent:
        return None
    family = state.families.get(job.family, Family())
    if not _has_outgrown(state, attempt, reason):
        if reason is None and attempt.card_mib <= family.outgrown_mib:
            history.store(state, job.family, replace(family, outgrown_mib=0))
        # Only the sizes of cards matter, so that jobs of one size stay in one job class.
        used = used_mib(attempt, state.node_infos)
        sizes = [kind.mem_mib for kind in state.gpu_types.values() if 0 < kind.mem_mib < used]
        if sizes and reason is not Reason.OUT_OF_MEMORY:
            job.spec = replace(spec, least_card_mib=max(spec.least_card_mib, max(sizes) + 1))
        return None
    history.store(state, job.family, replace(family, outgrown_mib=attempt.card_mib))
    larger = replace(spec, least_card_mib=math.ceil(gpu_types.LARGER * attempt.card_mib))
    nodes = [node_info.node.spec for node_info in state.node_infos.values()]
    if impossible(larger, job.user, nodes, state.roster, state.settings.gpu_weights):
        return f"no GPU that it may use has more than {wording.size(attempt.card_mib)}"
    job.spec = larger
    return None


def _has_outgrown(state: ClusterState, attempt: Attempt, reason: Reason | None) -> bool:
    """Whether it ran out of memory on a GPU that it had to itself."""
    if not ((task := attempt.culprit) and (outcome := task.outcome)):
        return False
    node_info = state.node_infos.get(task.allocation.node)
    readings = node_info.node.reading.gpus if node_info else {}
    is_shared = any(uuid in readings and readings[uuid].foreign for uuid in task.gpu_uuids)
    return reason is Reason.OUT_OF_MEMORY and outcome.is_gpu_full and not is_shared


def was_moved_too_far(state: ClusterState, job: Job, reason: Reason | None) -> bool:
    """Whether it ran out of memory on a smaller card than one that the scheduler took it from."""
    if not (job.attempts and _has_outgrown(state, last := job.attempts[-1], reason)):
        return False
    taken_from = (each for each in job.attempts if each.stop in (Reason.PREEMPTED, Reason.RESIZED))
    return any(each.card_mib >= job.spec.least_card_mib > last.card_mib for each in taken_from)
