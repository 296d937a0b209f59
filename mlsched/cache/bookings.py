"""Storing a job's new cache profile, and shrinking its bookings to what the profile needs."""

import math
from collections import Counter

from msgspec.structs import replace

from mlsched.cache import needs
from mlsched.model.cache import CacheProfile
from mlsched.model.events import Profiled
from mlsched.model.family import Family
from mlsched.model.job import Job, Task
from mlsched.scheduling.lifecycle import history
from mlsched.scheduling.lifecycle.transitions import rebook
from mlsched.scheduling.state import ClusterState

PROFILES_KEPT = 12


def _is_sound(profile: CacheProfile) -> bool:
    sizes = [point.mib for point in profile.points]
    numbers = [profile.noise, profile.takes_mib, *(n for point in profile.points for n in point)]
    return (
        len(sizes) <= 64
        and sizes == sorted(set(sizes))
        and all(0 <= number < math.inf for number in numbers)
        and all(point.speed for point in profile.points)
    )


def _remember(
    state: ClusterState, job: Job, spread: int, profile: CacheProfile, at: float
) -> Family:
    profile = profile if _is_sound(profile) else CacheProfile()
    profile = replace(profile, size=needs.size_of(job.spec), spread=spread, at=at)
    family = state.families.get(job.family, Family())
    others = [s for s in family.profiles if (s.size, s.spread) != (profile.size, spread)]
    history.store(state, job.family, replace(family, profiles=(*others, profile)[-PROFILES_KEPT:]))
    return state.families[job.family]


def profiled(state: ClusterState, job: Job, event: Profiled, at: float) -> list[Task]:
    """Store the profile and end the job's trial. Returns the tasks whose bookings changed."""
    tasks = [task for task in job.attempts[-1].tasks if task.outcome is None]
    spread = job.attempts[-1].tasks[0].allocation.trial
    family = _remember(state, job, spread, event.profile, at)
    known = needs.needs(needs.profiles_of(job.spec, family), job.spec.tolerance)
    # If this spread turned out too slow, the job keeps its caches to itself.
    need = known.get(spread, needs.ALONE if known else needs.UNKNOWN)
    cores = Counter(
        (task.allocation.node, state.node_infos[task.allocation.node].node.spec.cpus[slot].cache)
        for task in tasks
        for slot in task.allocation.cpu_slots
    )
    changed = [task for task in tasks if task.allocation.caches or task.allocation.trial]
    for task in changed:
        node = state.node_infos[task.allocation.node].node.spec
        held = {share.domain for share in task.allocation.caches}
        shares = tuple(
            need.share(domain, cores[node.name, domain.id], node.cores_of(domain.id))
            for domain in node.caches
            if domain.id in held
        )
        rebook(state, task, replace(task.allocation, caches=shares, trial=0))
    state.touch_job(job)
    return changed
