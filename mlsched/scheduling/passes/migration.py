"""Migration, from MLF-H: move tasks off overloaded nodes, and jobs off drained ones.

What moves is nearest to an ideal: the highest use of what the node is short of, the lowest of all
else, and no traffic with the tasks that stay. One leaves at a time, and the node's next reading
says whether another must follow. A job's tasks restart together, even if only one of them moves.
"""

import math
from collections.abc import Callable

from mlsched.model import ids
from mlsched.model.job import Allocation, Job, State
from mlsched.model.plan import Plan
from mlsched.scheduling.passes.turns import turn_end
from mlsched.scheduling.placements.ideal_point import peer_traffic
from mlsched.scheduling.placements.use import RESOURCES, task_use
from mlsched.scheduling.resources import placing
from mlsched.scheduling.resources.capacity import Capacity
from mlsched.scheduling.resources.fit import fit
from mlsched.scheduling.resources.node_info import NodeInfo
from mlsched.scheduling.resources.placing import Placement
from mlsched.scheduling.view import View

#: From an overloaded GPU only this share of its jobs may go, those of the lowest priority.
_LOWEST_SHARE = 0.1


def migrate(
    view: View,
    plan: Plan,
    placement: Placement,
    *,
    by_task: bool = False,
    reorder: Callable[[NodeInfo, list[Job]], list[Job]] = lambda node_info, jobs: jobs,
) -> Plan:
    """Add migrations to the plan. Whole jobs move, and only if they have somewhere to go.

    With `by_task`, as in the paper, a single task moves, or else its job goes back to the queue.
    """
    if not (view.settings.migration and (troubled := view.troubled())):
        return plan
    capacity, jobs = view.capacity(), view.unfinished()
    for start in (*plan.starts, *plan.claims):
        placing.book(jobs[start.job], start.allocations, capacity)
    for node_info in troubled:
        holders = {key: job for key, job in view.holders(node_info).items() if job}
        on_it = {job.id: job for job in holders.values()}
        going = {*plan.preemptions, *plan.suspensions, *plan.resizes}
        if node_info.node.drained:
            for job in on_it.values():
                allowed = view.may_restart(job) or view.may_resize(job)
                if allowed and job.id not in going and _moves(job, view, capacity, placement):
                    (plan.preemptions if job.spec.preemptible else plan.resizes).append(job.id)
        elif not any(job.state is State.STOPPING or job.id in going for job in on_it.values()):
            nearest = _nearest_first(node_info, holders, view, by_task)
            for job in reorder(node_info, [jobs[job_id] for job_id in nearest]):
                if not by_task:
                    leaves = _moves(job, view, capacity, placement)
                elif nodes := _with_task_moved(job, nearest[job.id], view, capacity, placement):
                    leaves, plan.destinations[job.id] = True, nodes
                else:
                    leaves = len(on_it) > 1
                if leaves:
                    plan.preemptions.append(job.id)
                    break
    return plan


def _nearest_first(
    node_info: NodeInfo, holders: dict[str, Job], view: View, by_task: bool
) -> dict[str, int]:
    """The ids of the jobs that may move, each with its task that is nearest to the ideal."""
    short, settled = node_info.node.reading.contended, view.settings.overload_after_seconds
    jobs = {
        j.id: j
        for j in holders.values()
        if view.may_restart(j) and view.now >= turn_end(j, settled)
    }
    if "gpu" in short:
        on_gpus = sorted((j for j in jobs.values() if j.spec.gpus), key=lambda j: j.priority.value)
        jobs = {job.id: job for job in on_gpus[: math.ceil(_LOWEST_SHARE * len(on_gpus))]}
    uses: dict[tuple[str, int], list[float]] = {}
    for key, job in holders.items():
        if job.id in jobs:
            task = ids.split_task_key(key)[2] if by_task else 0
            traffic = peer_traffic(job.spec, task, _others(job, task)) if by_task else {}
            staying = traffic.get(node_info.name, 0.0) / (sum(traffic.values()) or 1.0)
            use = (*task_use(node_info, key), staying)
            before = uses.get((job.id, task), [0.0] * len(use))
            uses[job.id, task] = [a + b for a, b in zip(before, use, strict=True)]
    columns = zip((*RESOURCES, "traffic"), zip(*uses.values(), strict=True), strict=False)
    ideal = [max(column) if resource in short else min(column) for resource, column in columns]
    nearest: dict[str, int] = {}
    for job_id, task in sorted(uses, key=lambda each: math.dist(uses[each], ideal)):
        nearest.setdefault(job_id, task)
    return nearest


def _others(job: Job, task: int) -> dict[int, str]:
    tasks = enumerate(job.attempts[-1].tasks)
    return {index: each.allocation.node for index, each in tasks if index != task}


def _with_task_moved(
    job: Job, task: int, view: View, capacity: Capacity, placement: Placement
) -> tuple[str, ...] | None:
    """Book the task on a node that is not overloaded, and return the nodes of all the tasks."""
    later, nodes = view.after_saving(job, job.spec.shape), _others(job, task)
    if job.spec.gpus and not job.spec.mix_gpus:
        later = later.on_gpu_type(job.attempts[-1].gpu_type)
    for node_info in placement.nodes(later, task, nodes, capacity):
        found = None if node_info.node.reading.contended else fit(later, node_info, task)
        if isinstance(found, Allocation):
            capacity.book(placing.draft_key(job, task), found)
            return tuple(nodes.get(index, found.node) for index in range(job.spec.task_count))
    return None


def _moves(job: Job, view: View, capacity: Capacity, placement: Placement) -> bool:
    """Try to book the job on nodes that are not overloaded. Only a drain may spread it wider."""
    now_on = {task.allocation.node for task in job.attempts[-1].tasks}
    placing.vacate(job, trial := capacity.copy())
    drained = any(name not in capacity for name in now_on)
    later = view.after_saving(job, job.spec.least if drained else job.spec.shape)
    found = placing.place(
        later, trial, placement, lambda a: not capacity[a.node].node.reading.contended
    )
    if not found or (not drained and len({each.node for each in found}) > len(now_on)):
        return False
    placing.book(job, found, capacity)
    return True
