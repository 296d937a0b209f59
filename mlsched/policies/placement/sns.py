"""Spread-n-Share (Tang et al., SC 2019), and its two baselines.

ce:  compact and exclusive. The fewest nodes, and nobody else on them.
cs:  compact and shared. The fewest nodes that have the cores, whoever else is there.
sns: the fastest spread at which the cache and bandwidth that the job needs are free.
"""

from collections.abc import Iterator
from functools import partial

from mlsched.core.ledger import Ledger
from mlsched.core.placing import Admits, Placement
from mlsched.core.room import Room
from mlsched.core.view import View
from mlsched.model.cache import Sweep
from mlsched.model.job import Job
from mlsched.policies.placement import pack
from mlsched.policies.placement.layout import SPREADS, Found, Layout, layouts, ranked
from mlsched.predict import cache


def _load(ledger: Ledger) -> float:
    """The booked shares of its cores, ways and bandwidth, added up."""
    node, booked = ledger.node.spec, ledger.totals()
    return (
        booked.cpus / len(node.cpus)
        + booked.ways / (sum(domain.bookable for domain in node.caches) or 1)
        + booked.bandwidth / (sum(domain.bandwidth for domain in node.caches) or 1)
    )


def _exclusive(job: Job, room: Room, admits: Admits | None) -> Found:
    sizes = ranked(room, lambda ledger: sum(ledger.spare()))
    empty = [name for name in sizes if not room[name].holdings]
    counts = layouts(job, room).get(1) if empty else None
    return Layout(job, room, admits, cache.ALONE).place(counts, empty) if counts else None


def _shared(job: Job, room: Room, admits: Admits | None) -> Found:
    nodes = ranked(room, _load)
    tries = (Layout(job, room, admits, None).place(c, nodes) for c in layouts(job, room).values())
    return next(filter(None, tries), None)


def _untried(job: Job, sweeps: dict[int, Sweep], view: View) -> int | None:
    """The next spread to profile. GPU jobs stay compact, and nothing follows a slow spread."""
    held = cache.needs(sweeps, job.spec.tolerance)
    for spread in SPREADS[: 1 if job.spec.gpus else None]:
        if spread not in sweeps or cache.is_stale(sweeps[spread], view.settings, view.now):
            return spread
        if spread not in held:
            break
    return None


def _choices(job: Job, view: View) -> Iterator[tuple[int, cache.Need, int]]:
    """Spreads and needs, the best first, each with its trial."""
    sweeps = cache.sweeps_of(job.spec, view.family(job))
    if job.spec.tolerance == 1:
        yield 1, cache.ALONE, 0
        return
    if untried := _untried(job, sweeps, view):
        yield untried, cache.ALONE, untried
    needs = cache.needs(sweeps, job.spec.tolerance)
    # Speeds within 2% count as equal, and then the fewer nodes the better.
    for spread in sorted(needs, key=lambda k: -needs[k].speed + 0.02 * SPREADS.index(k)):
        yield spread, needs[spread], 0
    if not needs:
        yield from ((spread, cache.UNKNOWN, 0) for spread in SPREADS)


def _spread_and_share(view: View, job: Job, room: Room, admits: Admits | None) -> Found:
    nodes, counts = ranked(room, _load), layouts(job, room)
    for spread, need, trial in _choices(job, view):
        layout = Layout(job, room, admits, need)
        if spread in counts and (found := layout.place(counts[spread], nodes, trial)):
            return found
    return None


def ce(view: View) -> Placement:
    return Placement(pack.nodes, whole=_exclusive)


def cs(view: View) -> Placement:
    return Placement(pack.nodes, whole=_shared)


def sns(view: View) -> Placement:
    return Placement(pack.nodes, whole=partial(_spread_and_share, view))
