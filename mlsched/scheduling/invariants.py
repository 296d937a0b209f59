"""What must hold after every event and every pass."""

from collections import Counter
from collections.abc import Iterator

from mlsched.model import ids
from mlsched.model.job import State
from mlsched.scheduling.state import ClusterState


def violations(state: ClusterState) -> Iterator[str]:
    expected = {k: held for one in state.node_infos.values() for k, held in one.node.stale.items()}
    delayed = {job_id for _, job_id in state.delayed}
    unfinished = Counter(job.user for job in state.jobs.values())
    if unfinished != Counter(
        {user: counter.unfinished for user, counter in state.counters.items()}
    ):
        yield f"the job counters {state.counters} differ from the jobs {unfinished}"
    for job in state.jobs.values():
        queued, array = job.state is State.QUEUED, state.array_of(job)
        if job.state.finished:
            yield f"{job.id} has finished and is still tracked"
        places = (
            job.id in state.queue,
            job.id in delayed
            or bool(job.awaits or (array and array.is_parked(job)))
            or (job.held and job.state.is_waiting),
            job.id in state.active,
        )
        is_ending_suspended = job.state is State.STOPPING and not job.holds_devices
        if sum(places) != (not is_ending_suspended) or job.holds_devices != places[-1]:
            yield f"{job.id} is {job.state}, and (queued, delayed, active) is {places}"
        if queued != (job.attempt is None) or any(a.finished_at is None for a in job.attempts[:-1]):
            yield f"{job.id} is {job.state} with attempts {job.attempts}"
        unbounded = job.spec.is_restartable or job.spec.persistent or job.spec.script
        if not unbounded and len(job.attempts) + queued > 1 + job.spec.retries:
            yield f"{job.id} runs more often than it allows"
        if job.attempt and len(job.attempt.tasks) != job.spec.task_count:
            yield f"{job.id} runs with {len(job.attempt.tasks)} of {job.spec.task_count} tasks"
        for task in job.attempt.tasks if job.attempt else ():
            if task.outcome is None:
                expected[task.key] = task.allocation
                if job.state is State.SUSPENDED and task.allocation.cpu_slots:
                    yield f"{job.id} is suspended, and holds {task.allocation}"
    holders = Counter(job.user for job in state.active.values())
    if holders != {user: held.jobs for user, held in state.accounts.held.items()}:
        yield f"the accounts {state.accounts.held} differ from the jobs {holders}"
    running = Counter(ids.array_of(job_id) for job_id in state.active)
    for job in state.active.values():
        limit = job.spec.element and job.spec.element.limit
        if limit and running[ids.array_of(job.id)] > limit:
            yield f"more than {limit} jobs of the array of {job.id} run"
    booked = {
        key: held for one in state.node_infos.values() for key, held in one.allocations.items()
    }
    if booked != expected:
        yield f"the nodes hold {sorted(booked)}, and the jobs {sorted(expected)}"
    for name, node_info in state.node_infos.items():
        cpus = Counter(slot for held in node_info.allocations.values() for slot in held.cpu_slots)
        if any(holders > 1 for holders in cpus.values()):
            yield f"a core of {name} is booked twice"
        if node_info.free_mem_mib() < 0:
            yield f"the memory of {name} is overbooked"
        shares = [share for held in node_info.allocations.values() for share in held.caches]
        for domain in node_info.node.spec.caches:
            if sum(share.ways for share in shares if share.domain == domain.id) > domain.bookable:
                yield f"cache {domain.id} of {name} is overbooked"
        for slot, gpu in enumerate(node_info.node.spec.gpus):
            parts = [held.gpu_mem_mib for held in node_info.gpu_holders(slot).values()]
            if len(parts) > 1 and (None in parts or sum(p or 0 for p in parts) > gpu.mem_mib):
                yield f"GPU {gpu.index} of {name} is overbooked"
