"""Suspending a job in place, and letting it go on.

A job is `stopping` until all its supervisors have frozen it, and `starting` until they have woken
it. In between it waits in the queue for the GPUs that it had, unless its owner has paused it.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from mlsched.model.job import Allocation, Job, Reason, State, Task
from mlsched.scheduling.lifecycle import assignments, eviction, transitions
from mlsched.scheduling.resources import placing, suspended
from mlsched.scheduling.resources.capacity import Capacity
from mlsched.scheduling.state import ClusterState


def _live(job: Job) -> list[Task]:
    return [task for task in job.attempts[-1].tasks if task.outcome is None]


def preempt(state: ClusterState, job: Job, now: float) -> None:
    if eviction.would_be_suspended(job, now):
        suspend(state, job, now)
    else:
        transitions.request_stop(state, job, Reason.PREEMPTED)


def suspend(state: ClusterState, job: Job, now: float) -> None:
    """Book the memory that the job will need, and order its suspension."""
    if problem := eviction.unsuspendable(job):
        _refuse(state, job, problem, now)
        return
    for task in _live(job):
        node_info = state.node_infos[task.allocation.node]
        if not suspended.has_room(task, node_info):
            _refuse(state, job, f"node {node_info.name} has too little memory to keep it", now)
            return
        mem_mib = suspended.booking(task, node_info).mem_mib
        held = replace(task.allocation, mem_mib=mem_mib, resumes_as=task.allocation)
        transitions.rebook(state, task, held)
    _order(state, job, State.STOPPING)


def _order(state: ClusterState, job: Job, to: State) -> None:
    job.attempts[-1].suspension += 1
    transitions.move(state, job, to)
    assignments.assign(state, job, job.attempts[-1].tasks)


def _refuse(state: ClusterState, job: Job, problem: str, now: float) -> None:
    attempt = job.attempts[-1]
    attempt.refusal = (now, problem[:500])
    job.held = job.is_set_aside = job.is_dormant = False
    for task in _live(job):
        if task.allocation.resumes_as:
            transitions.rebook(state, task, task.allocation.resumes_as)
    if attempt.is_frozen:
        _order(state, job, State.RUNNING)  # the rest of a gang may have obeyed
    state.touch_job(job)


def follow(state: ClusterState, job: Job, now: float) -> None:
    """Take the next step, after news from a supervisor or a request of the owner's."""
    if not (attempt := job.attempt) or attempt.stop or not (attempt.suspension or job.held):
        return
    tasks = _live(job)
    answers = [task.notes for task in tasks if task.notes.suspension == attempt.suspension]
    if job.state is State.STOPPING:
        if problems := [each.suspension_problem for each in answers if each.suspension_problem]:
            _refuse(state, job, problems[0], now)
        elif len(answers) == len(tasks):
            _release_devices(state, job, now)
    elif job.state is State.STARTING and attempt.suspension and len(answers) == len(tasks):
        transitions.move(state, job, State.RUNNING)
    if job.state is State.RUNNING and job.held:
        suspend(state, job, now)


def _release_devices(state: ClusterState, job: Job, now: float) -> None:
    state.deactivate(job, now)
    job.attempts[-1].suspended_at = now
    for task in _live(job):
        node_info = state.node_infos[task.allocation.node]
        transitions.rebook(state, task, suspended.booking(task, node_info))
    transitions.move(state, job, State.SUSPENDED)
    assignments.assign(state, job, _live(job))


def resume(
    state: ClusterState, job: Job, allocations: Sequence[Allocation], backfilled: bool, now: float
) -> None:
    attempt = job.attempts[-1]
    attempt.suspended_before, attempt.suspended_at = attempt.suspended_seconds(now), None
    attempt.resumptions, attempt.rebooked_at = attempt.resumptions + 1, now
    attempt.backfilled, attempt.cores = backfilled, sum(len(a.cpu_slots) for a in allocations)
    for task, given in zip(attempt.tasks, allocations, strict=True):
        if task.outcome is None and (before := task.allocation.resumes_as):
            cpus = state.node_infos[given.node].node.spec.cpus
            task.cpus = tuple(sorted({cpus[slot].cpu for slot in given.cpu_slots}))
            transitions.rebook(state, task, replace(given, mem_mib=before.mem_mib))
    state.activate(job)
    state.rankings.ask(job.id)
    _order(state, job, State.STARTING)


def resume_on_closed_nodes(state: ClusterState, now: float) -> None:
    """Policies see no drained or faulty node, but the jobs that are on one may still finish."""
    for job in list(state.suspended.values()):
        node_infos = {t.allocation.node: state.node_infos[t.allocation.node] for t in _live(job)}
        nodes = [each.node for each in node_infos.values()]
        if job.held or all(state.takes_jobs(node, now) for node in nodes):
            continue
        capacity = Capacity(
            (one for one in node_infos.values() if state.is_up(one.node, now)), state.gpu_types
        )
        (capacity := capacity.copy()).allowances = state.accounts.allowances(
            state.roster.quotas.items()
        )
        if found := placing.place(job, capacity, placing.first_fit):
            resume(state, job, found, False, now)


def rescue_stranded(state: ClusterState, now: float) -> None:
    """Give up on suspended jobs that are not going to get their devices back."""
    for job in list(state.suspended.values()):
        needs = [
            (index, task.allocation.resumes_as)
            for index, task in enumerate(job.attempts[-1].tasks)
            if task.allocation.resumes_as and not task.outcome
        ]
        if any(len(need.gpu_slots) < job.spec.gpus_of(index) for index, need in needs):
            transitions.request_stop(state, job, Reason.NODE_LOST)  # a GPU of its own is gone
            continue
        attempt = job.attempts[-1]
        has_waited = now - (attempt.suspended_at or now) >= state.settings.long_wait_seconds
        may_restart = job.spec.preemptible and not job.held
        if not (may_restart and (has_waited or eviction.has_little_to_lose(job, now))):
            continue
        if any(_is_out_of_reach(state, job, need) for _, need in needs):
            afresh = replace(job, state=State.QUEUED)
            if placing.place(afresh, state.capacity(now).copy(), placing.first_fit):
                transitions.request_stop(state, job, Reason.PREEMPTED)


def _is_out_of_reach(state: ClusterState, job: Job, need: Allocation) -> bool:
    """Whether a task's devices are faulty, or held by jobs that never end."""
    node_info = state.node_infos[need.node]
    found = filter(None, (state.live_task(key, need.node) for key in node_info.allocations))
    kept = [task.allocation for holder, task in found if holder.spec.persistent]
    cores = len(node_info.node.spec.cpus) - sum(len(each.cpu_slots) for each in kept)
    return (
        cores < (job.spec.cpus or 1)
        or any(slot in each.gpu_slots for each in kept for slot in need.gpu_slots)
        or not all(map(node_info.gpu_usable, need.gpu_slots))
    )
