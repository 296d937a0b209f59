"""Spread-n-Share (Tang et al., SC 2019), and its two baselines.

ce:  compact and exclusive. The fewest nodes, and nobody else on them.
cs:  compact and shared. The fewest nodes that have the cores, whoever else is there.
sns: the fastest spread at which the cache and bandwidth that the job needs are free.
"""

from collections.abc import Iterator
from functools import partial

from mlsched.cache import needs
from mlsched.cache.layout import SPREADS, Found, TaskLayout, layouts, ranked
from mlsched.model.cache import CacheProfile
from mlsched.model.job import Job
from mlsched.scheduling.placements import pack
from mlsched.scheduling.resources.capacity import Capacity
from mlsched.scheduling.resources.node_info import NodeInfo
from mlsched.scheduling.resources.placing import Admits, Placement
from mlsched.scheduling.view import View


def _load(node_info: NodeInfo) -> float:
    """The sum of the booked shares of a node's cores, ways and bandwidth."""
    node, booked = node_info.node.spec, node_info.totals()
    return (
        booked.cpus / len(node.cpus)
        + booked.ways / (sum(domain.bookable for domain in node.caches) or 1)
        + booked.bandwidth / (sum(domain.bandwidth for domain in node.caches) or 1)
    )


def _exclusive(job: Job, capacity: Capacity, admits: Admits | None) -> Found:
    sizes = ranked(capacity, lambda node_info: sum(node_info.spare()))
    empty = [name for name in sizes if not capacity[name].allocations]
    counts = layouts(job, capacity).get(1) if empty else None
    return TaskLayout(job, capacity, admits, needs.ALONE).place(counts, empty) if counts else None


def _shared(job: Job, capacity: Capacity, admits: Admits | None) -> Found:
    nodes = ranked(capacity, _load)
    tries = (
        TaskLayout(job, capacity, admits, None).place(c, nodes)
        for c in layouts(job, capacity).values()
    )
    return next(filter(None, tries), None)


def _untried(job: Job, profiles: dict[int, CacheProfile], view: View) -> int | None:
    """The next spread to profile. GPU jobs stay compact, and a slow spread ends the search."""
    held = needs.needs(profiles, job.spec.tolerance)
    for spread in SPREADS[: 1 if job.spec.gpus else None]:
        if spread not in profiles or needs.is_stale(profiles[spread], view.settings, view.now):
            return spread
        if spread not in held:
            break
    return None


def _choices(job: Job, view: View) -> Iterator[tuple[int, needs.Need, int]]:
    """Yield (spread, need, spread to profile or 0) in order of preference."""
    profiles = needs.profiles_of(job.spec, view.family(job))
    if job.spec.tolerance == 1:
        yield 1, needs.ALONE, 0
        return
    if untried := _untried(job, profiles, view):
        yield untried, needs.ALONE, untried
    known = needs.needs(profiles, job.spec.tolerance)
    # Speeds within 2% count as equal, and then fewer nodes win.
    for spread in sorted(known, key=lambda k: -known[k].speed + 0.02 * SPREADS.index(k)):
        yield spread, known[spread], 0
    if not known:
        yield from ((spread, needs.UNKNOWN, 0) for spread in SPREADS)


def _spread_and_share(view: View, job: Job, capacity: Capacity, admits: Admits | None) -> Found:
    nodes, counts = ranked(capacity, _load), layouts(job, capacity)
    for spread, need, trial in _choices(job, view):
        layout = TaskLayout(job, capacity, admits, need)
        if spread in counts and (found := layout.place(counts[spread], nodes, trial)):
            return found
    return None


def ce(view: View) -> Placement:
    return Placement(pack.nodes, whole=_exclusive)


def cs(view: View) -> Placement:
    return Placement(pack.nodes, whole=_shared)


def sns(view: View) -> Placement:
    return Placement(pack.nodes, whole=partial(_spread_and_share, view))
