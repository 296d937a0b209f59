"""Migration, from MLF-H: move jobs off overloaded and drained nodes.

The job to move is the one nearest to an ideal: the highest use of what the node is short of, and
the lowest of all else. Its tasks stop together, so it leaves no traffic behind. One job leaves at a
time, and the node's next reading says whether another must follow.
"""

import math
from collections import defaultdict
from collections.abc import Callable

from mlsched.model.job import Job, State
from mlsched.model.plan import Plan
from mlsched.scheduling.passes.turns import turn_end
from mlsched.scheduling.placements.use import RESOURCES, task_use
from mlsched.scheduling.resources import placing
from mlsched.scheduling.resources.capacity import Capacity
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
    to_queue: bool,
    reorder: Callable[[NodeInfo, list[Job]], list[Job]] = lambda node_info, jobs: jobs,
) -> Plan:
    """Add migrations to the plan. With `to_queue`, a job with nowhere to go is requeued."""
    if not (view.settings.migration and (troubled := view.troubled())):
        return plan
    capacity, jobs = view.capacity(), view.unfinished()
    for start in (*plan.starts, *plan.claims):
        placing.book(jobs[start.job], start.allocations, capacity)
    for node_info in troubled:
        holders = {key: job for key, job in view.holders(node_info).items() if job}
        on_it = {job.id: job for job in holders.values()}
        going = {*plan.preemptions, *plan.resizes}
        if node_info.node.drained:
            for job in on_it.values():
                allowed = view.may_preempt(job) or view.may_resize(job)
                if allowed and job.id not in going and _moves(job, view, capacity, placement):
                    (plan.preemptions if job.spec.preemptible else plan.resizes).append(job.id)
        elif not any(job.state is State.STOPPING or job.id in going for job in on_it.values()):
            for job in reorder(node_info, _nearest_first(node_info, holders, view)):
                if _moves(job, view, capacity, placement) or (to_queue and len(on_it) > 1):
                    plan.preemptions.append(job.id)
                    break
    return plan


def _nearest_first(node_info: NodeInfo, holders: dict[str, Job], view: View) -> list[Job]:
    short, settled = node_info.node.reading.contended, view.settings.overload_after_seconds
    jobs = {
        j.id: j
        for j in holders.values()
        if view.may_preempt(j) and view.now >= turn_end(j, settled)
    }
    if "gpu" in short:
        on_gpus = sorted((j for j in jobs.values() if j.spec.gpus), key=lambda j: j.priority.value)
        jobs = {job.id: job for job in on_gpus[: math.ceil(_LOWEST_SHARE * len(on_gpus))]}
    if not jobs:
        return []
    tasks = defaultdict(list)
    for key, job in holders.items():
        tasks[job.id].append(task_use(node_info, key))
    uses = {name: [sum(each) for each in zip(*tasks[name], strict=True)] for name in jobs}
    columns = zip(RESOURCES, zip(*uses.values(), strict=True), strict=True)
    ideal = [max(column) if resource in short else min(column) for resource, column in columns]
    return sorted(jobs.values(), key=lambda job: math.dist(uses[job.id], ideal))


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
