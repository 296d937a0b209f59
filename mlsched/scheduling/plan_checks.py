"""Checking a policy's plan before it is carried out, and the plan to use if it fails."""

from mlsched.model import ids
from mlsched.model.job import Allocation, Job
from mlsched.model.plan import Plan, Start, Wait
from mlsched.scheduling.lifecycle import eviction
from mlsched.scheduling.resources.fit import (
    fit,
    has_peer,
    has_peer_on_node,
    permanent_obstacle,
    suitable_gpus,
)
from mlsched.scheduling.resources.node_info import NodeInfo, type_of
from mlsched.scheduling.resources.placing import first_fit, obstacles, place, within_quota
from mlsched.scheduling.state import ClusterState
from mlsched.scheduling.view import View


class InvalidPlan(Exception):
    pass


def check_plan(state: ClusterState, plan: Plan, now: float) -> None:
    for job_id in plan.preemptions:
        job = state.jobs.get(job_id)
        if job is None or not eviction.may_restart(job, state.settings, now):
            raise InvalidPlan(f"preempts {job_id}, which does not allow it now")
    for job_id in plan.suspensions:
        job = state.jobs.get(job_id)
        if job is None or not eviction.may_preempt(job, state.settings, state.node_infos, now):
            raise InvalidPlan(f"suspends {job_id}, which does not allow it now")
    for job_id in plan.resizes:
        job = state.jobs.get(job_id)
        if job is None or not eviction.may_resize(job, state.settings, now):
            raise InvalidPlan(f"resizes {job_id}, which does not allow it now")
    for job_id, batch in plan.batches.items():
        job = state.active.get(job_id)
        if job is None or not job.spec.allows(job.spec.shape._replace(batch=batch)):
            raise InvalidPlan(f"gives {job_id} a batch size that it does not allow")
    drafts: dict[str, NodeInfo] = {}
    started = set()
    for start in plan.starts:
        if start.job not in state.queue or start.job in started:
            raise InvalidPlan(f"starts {start.job}, which is not queued")
        started.add(start.job)
        job = state.jobs[start.job]
        if start.shape:
            if not (job.spec.allows(start.shape) and job.spec.takes_workers(start.shape.workers)):
                raise InvalidPlan(f"gives {start.job} a size that it does not allow")
            job = job.shaped(start.shape)
        if (given := len(start.allocations)) != (count := job.spec.task_count):
            raise InvalidPlan(f"gives {start.job} {given} tasks in place of {count}")
        if (gpu_type := type_of(start.allocations, state.node_infos)) is not None:
            job = job if job.spec.mix_gpus or job.spec.exclusive else job.on_gpu_type(gpu_type)
        for index, allocation in enumerate(start.allocations):
            if job.attempt and job.attempt.tasks[index].outcome:
                continue
            node_info = state.node_infos.get(allocation.node)
            if node_info is None or not state.takes_jobs(node_info.node, now):
                raise InvalidPlan(f"puts {start.job} on {allocation.node}, which is not up")
            if allocation.node not in drafts:
                drafts[allocation.node] = node_info.copy()
            draft = drafts[allocation.node]
            if problem := _shortfall(job, index, allocation, draft):
                raise InvalidPlan(f"{start.job} on {allocation.node} {problem}")
            draft.book(ids.task_key(start.job, 0, index), allocation)


def _shortfall(job: Job, task: int, given: Allocation, node_info: NodeInfo) -> str | None:
    spec = job.spec
    if obstacle := permanent_obstacle(job, node_info, task):
        return f"is ruled out ({obstacle})"
    if job.attempt:
        is_as_before = given.cpu_slots and fit(job, node_info, task, [*given.cpu_slots]) == given
        return node_info.conflict(given) if is_as_before else "does not get what it had"
    if has_peer_on_node(job, node_info):
        return "has two workers on one node"
    if spec.exclusive:
        return None if fit(job, node_info, task) == given else "does not get the whole node"
    asked = (
        spec.cpus or max(1, len(given.cpu_slots)),
        spec.gpus_of(task),
        spec.gpu_mem_mib if spec.gpus_of(task) else None,
        spec.mem_mib or 0,
    )
    if asked != (len(given.cpu_slots), len(given.gpu_slots), given.gpu_mem_mib, given.mem_mib):
        return "does not get what it asked for"
    if given.gpu_slots and not set(given.gpu_slots) <= set(
        suitable_gpus(spec, node_info.node.spec)
    ):
        return "takes a GPU that does not suit it"
    if any(has_peer(job, node_info, slot) for slot in given.gpu_slots):
        return "has two ranks on one GPU"
    return node_info.conflict(given)


def plain_plan(view: View) -> Plan:
    """Give each queued job in turn the first nodes that have room."""
    plan, capacity = Plan(), view.capacity()
    closed: set[str] = set()
    for job_class, job in view.queued(closed):
        if allocations := place(job, capacity, first_fit):
            plan.starts.append(Start(job.id, allocations))
        else:
            plan.waits[job_class] = Wait(
                job.id, obstacles(job, capacity), over_quota=not within_quota(job, capacity)
            )
            closed.add(job_class)
    return plan
