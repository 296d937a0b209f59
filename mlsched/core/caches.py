"""Cache and bandwidth that a running job has booked: they shrink once it has been profiled."""

import math
from collections import Counter

from msgspec.structs import replace

from mlsched.core import history
from mlsched.core.state import ClusterState
from mlsched.model.cache import CacheShare, Sweep
from mlsched.model.family import Family
from mlsched.model.job import Job, Task
from mlsched.predict import cache

SWEEPS_KEPT = 12


def _rebook(state: ClusterState, task: Task, shares: tuple[CacheShare, ...]) -> None:
    ledger = state.ledgers[task.allocation.node]
    task.allocation = replace(task.allocation, caches=shares, trial=0)
    ledger.release(task.key)
    ledger.book(task.key, task.allocation)
    state.touch_node(ledger)


def _is_sound(sweep: Sweep) -> bool:
    sizes = [point.mib for point in sweep.points]
    numbers = [sweep.noise, sweep.takes_mib, *(n for point in sweep.points for n in point)]
    return (
        len(sizes) <= 64
        and sizes == sorted(set(sizes))
        and all(0 <= number < math.inf for number in numbers)
        and all(point.speed for point in sweep.points)
    )


def _remember(state: ClusterState, job: Job, spread: int, sweep: Sweep, at: float) -> Family:
    sweep = sweep if _is_sound(sweep) else Sweep()
    sweep = replace(sweep, size=cache.size_of(job.spec), spread=spread, at=at)
    family = state.families.get(job.family, Family())
    others = [s for s in family.sweeps if (s.size, s.spread) != (sweep.size, spread)]
    history.store(state, job.family, replace(family, sweeps=(*others, sweep)[-SWEEPS_KEPT:]))
    return state.families[job.family]


def profiled(state: ClusterState, job: Job, sweep: Sweep, at: float) -> list[Task]:
    """End the job's trial. Returns the tasks whose bookings have changed."""
    tasks = [task for task in job.attempts[-1].tasks if task.outcome is None]
    spread = job.attempts[-1].tasks[0].allocation.trial
    family = _remember(state, job, spread, sweep, at)
    needs = cache.needs(cache.sweeps_of(job.spec, family), job.spec.tolerance)
    # At a spread that has turned out too slow, it keeps what it has.
    need = needs.get(spread, cache.ALONE if needs else cache.UNKNOWN)
    cores = Counter(
        (task.allocation.node, state.ledgers[task.allocation.node].node.spec.cpus[slot].cache)
        for task in tasks
        for slot in task.allocation.cpu_slots
    )
    changed = [task for task in tasks if task.allocation.caches or task.allocation.trial]
    for task in changed:
        node = state.ledgers[task.allocation.node].node.spec
        held = {share.domain for share in task.allocation.caches}
        shares = tuple(
            need.share(domain, cores[node.name, domain.id], node.cores_of(domain.id))
            for domain in node.caches
            if domain.id in held
        )
        _rebook(state, task, shares)
    state.touch_job(job)
    return changed


def hand_over(state: ClusterState, job: Job, ended: Task) -> list[Task]:
    """Pass the shares of a task that has ended to one that goes on beside it, and return that."""
    for task in job.attempts[-1].tasks if ended.allocation.caches else ():
        if task.outcome is None and task.allocation.node == ended.allocation.node:
            _rebook(state, task, task.allocation.caches + ended.allocation.caches)
            ended.allocation = replace(ended.allocation, caches=())
            return [task]
    return []
