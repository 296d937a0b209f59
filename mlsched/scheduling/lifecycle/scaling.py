"""Resizing in place: a persistent job's cores follow what it announces, with no restart.

A job asks for fewer cores only after it has stopped using the rest, so they are free at once.
"""

from msgspec.structs import replace

from mlsched.model.job import Allocation, Job, State, Task
from mlsched.model.messages import MOST_DETAILS, Announcement
from mlsched.model.plan import Start
from mlsched.scheduling.lifecycle import assignments, eviction, suspension, transitions
from mlsched.scheduling.resources.fit import permanent_obstacle
from mlsched.scheduling.state import ClusterState


def handle_announcement(
    state: ClusterState, job: Job, task: Task, announcement: Announcement
) -> None:
    job.details = dict([*(job.details | announcement.details).items()][-MOST_DETAILS:])
    if announcement.port and announcement.cores:
        least = job.spec.cpus or 1
        job.port = announcement.port
        job.attempts[-1].wanted_cores = max(least, min(announcement.cores, job.spec.max_cpus or 0))
        # Its callers know this machine's address, so it comes back here.
        job.storage = state.node_infos[task.allocation.node].node.spec.storage


def adjust(state: ClusterState, now: float) -> None:
    """Resize persistent jobs before each pass, so that they get the cores freed for them."""
    for job in state.persistent.values():
        if job.spec.books_nothing:
            _start_unbooked(state, job, now)
            continue
        if job.state is not State.RUNNING or not (wants := job.attempts[-1].wanted_cores):
            continue
        held = job.attempts[-1].tasks[0].allocation
        if quota := state.roster.quotas.get(job.user):
            left = state.accounts.allowances([(job.user, quota)])[job.user].cpus
            wants = int(min(wants, len(held.cpu_slots) + max(0, left)))
        node_info = state.node_infos[held.node]
        may_grow = wants > len(held.cpu_slots) and state.takes_jobs(node_info.node, now)
        slots = (*held.cpu_slots, *(node_info.free_cpu_slots() if may_grow else ()))[:wants]
        if slots != held.cpu_slots:
            _rebook(state, job, slots, now)
        if may_grow and len(slots) < wants:
            _clear_a_core(state, held.node, now)


def _start_unbooked(state: ClusterState, job: Job, now: float) -> None:
    quota = state.roster.quotas.get(job.user)
    if not job.job_class or (
        quota and state.accounts.allowances([(job.user, quota)])[job.user].jobs < 1
    ):
        return
    for node_info in state.node_infos.values():
        if state.takes_jobs(node_info.node, now) and not permanent_obstacle(job, node_info):
            transitions.start(state, Start(job.id, (Allocation(node_info.name, ()),)), now, None)
            return


def _rebook(state: ClusterState, job: Job, slots: tuple[int, ...], now: float) -> None:
    attempt, task = job.attempts[-1], job.attempts[-1].tasks[0]
    state.charge(job, now)
    attempt.cores, attempt.rebooked_at = len(slots), now
    state.accounts.add(job, 1)
    node_info = state.node_infos[task.allocation.node]
    task.cpus = tuple(sorted({node_info.node.spec.cpus[slot].cpu for slot in slots}))
    transitions.rebook(state, task, replace(task.allocation, cpu_slots=slots))
    state.touch_job(job)
    assignments.assign(state, job, [task])


def _clear_a_core(state: ClusterState, node: str, now: float) -> None:
    """Preempt one job on the node: the smallest that allows it, and then the lowest in priority."""
    found = (state.live_task(key, node) for key in state.node_infos[node].allocations)
    jobs = [job for job, _ in filter(None, found)]
    allowed = [
        job for job in jobs if eviction.may_preempt(job, state.settings, state.node_infos, now)
    ]
    if allowed and not any(job.state is State.STOPPING for job in jobs):
        victim = min(allowed, key=lambda j: (j.spec.total_gpus, j.spec.workers, j.priority.value))
        suspension.preempt(state, victim, now)
