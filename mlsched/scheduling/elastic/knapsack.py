"""How `auto` shares hardware out: the sizes, and types of GPU, whose values add up to the most.

    value = speed-up x the least, over its sizes, of (1 + price x share of the cluster) / speed-up

The second factor is what a unit of the job's work costs in completion time: its own time, and the
delay that its hardware causes to others. The price grows with the number of jobs that have at least
as much work left, as those are the ones that it holds up. So short jobs go first, as in heSRPT
(Berg et al., 2020), and a job that scales badly takes little.

A higher priority raises the value. A job with a deadline first gets a size that meets it, if any.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence

from mlsched.scheduling.elastic.pool import Pool, share_by_merit
from mlsched.scheduling.elastic.sizes import Size, Sizes

#: The price that each such job adds.
_PRICE = 0.8
#: The powers to which a value follows the job's priority, and the inverse of its remaining work.
_BY_PRIORITY, _BY_SHORTNESS = 0.3, 0.05
#: A new size must meet a deadline with this much to spare.
_DEADLINE_MARGIN = 1.15
#: From this many jobs on, their GPUs come in powers of two or whole nodes, which pack without gaps.
_CROWD = 3
#: The largest table of an exact solution. Beyond it single jobs are small, and greed does as well.
_MOST_CELLS = 30_000


def share_by_value(jobs: list[Sizes], pool: Pool, now: float) -> list[Size]:
    choices = [_choices(sizes, is_crowded=len(jobs) >= _CROWD) for sizes in jobs]
    values = _values(jobs, choices, pool, now)
    bonus = sum(map(max, values))
    for sizes, each, worth in zip(jobs, choices, values, strict=True):
        if (deadline := sizes.job.spec.deadline_at) is not None:
            for index, helps in enumerate(_on_time(sizes, each, deadline - now)):
                worth[index] += bonus * helps
    whole = pool.amounts([sizes.smallest for sizes in jobs], spare=True)
    needs = [[pool.needs(size) for size in each] for each in choices]
    # The table needs an axis only for what is short. Jobs turn from one type of GPU to another.
    of_gpus, scarce = list(range(len(whole) - 1)), list[int]()
    while math.prod(whole[index] + 1 for index in scarce) <= _MOST_CELLS:
        costs = [[[need[index] for index in scarce] for need in each] for each in needs]
        picked = _solve(costs, values, [whole[index] for index in scarce])
        chosen = [each[index] for each, index in zip(choices, picked, strict=True)]
        if not (short := [i for i, used in enumerate(pool.amounts(chosen)) if used > whole[i]]):
            return [pool.move(s.smallest, size) for s, size in zip(jobs, chosen, strict=True)]
        scarce += of_gpus if short[0] in of_gpus else short
    worths = {
        sizes: dict(zip(each, worth, strict=True))
        for sizes, each, worth in zip(jobs, choices, values, strict=True)
    }

    def merit(sizes: Sizes, size: Size, faster: Size) -> float:
        gained = worths[sizes].get(faster, -math.inf) - worths[sizes].get(size, 0.0)
        return gained / pool.price(size, faster)

    return share_by_merit(jobs, pool, merit)


def _choices(sizes: Sizes, is_crowded: bool) -> list[Size]:
    spec = sizes.job.spec

    def packs(size: Size) -> bool:
        workers, per_node = size.shape.workers, sizes.per_node(size.gpu_type)
        is_round = workers.bit_count() == 1 if workers < per_node else not workers % per_node
        return is_round or workers in (*(spec.worker_range or ()), *spec.worker_counts)

    options = filter(packs, sizes.options) if is_crowded and spec.gpus else sizes.options
    return [*([sizes.current] if sizes.current else []), *options]


def _values(
    jobs: list[Sizes], choices: list[list[Size]], pool: Pool, now: float
) -> list[list[float]]:
    works = [min(s.seconds_left(size) * pool.share(size) for size in s.options) for s in jobs]
    ordered, values = sorted(works), []
    for sizes, each, work in zip(jobs, choices, works, strict=True):
        price = _PRICE * (len(ordered) - bisect_left(ordered, work))
        cost = min((1 + price * pool.share(size)) / size.rate for size in sizes.options)
        priority = sizes.job.priority
        lead = min(50.0, priority.value - priority.terms.get("remaining", 0.0))
        scale = cost * sizes.unit_rate * math.exp(_BY_PRIORITY * lead) / work**_BY_SHORTNESS
        moved = scale * _share_at_work(sizes, now)
        values.append([(moved if s.restarts else scale) * sizes.speedup(s) for s in each])
    return values


def _share_at_work(sizes: Sizes, now: float) -> float:
    """A job that has spent much of its life in restarts is left alone, as in Sia."""
    if not sizes.current:
        return 1.0
    seconds = sizes.job.run_seconds(now) + 2 * sizes.restart_seconds
    return max(0.5, seconds / (seconds + len(sizes.job.attempts) * sizes.restart_seconds))


def _on_time(sizes: Sizes, choices: list[Size], seconds: float) -> list[bool]:
    """Which sizes meet the deadline. If only untried sizes could, the largest is taken to."""
    meets = [
        sizes.seconds_left(s) * (_DEADLINE_MARGIN if s.restarts else 1) <= seconds for s in choices
    ]
    largest, most = choices[-1], (sizes.job.spec.worker_range or (1, 1))[1]
    at_best = sizes.seconds_left(choices[0]) * choices[0].shape.workers / most
    if not any(meets) and largest.shape.workers > sizes.most_tried and at_best <= seconds:
        return [size.units >= largest.units for size in choices]
    return meets


def _solve(
    costs: Sequence[list[list[int]]], values: Sequence[list[float]], capacity: list[int]
) -> list[int]:
    """Solve a multiple-choice knapsack of several resources: one index for each job."""
    if not capacity:
        return [worth.index(max(worth)) for worth in values]
    import numpy as np  # most clusters never need it

    # The most that the jobs so far can be worth, with at most so much of each resource.
    tables = [np.zeros([each + 1 for each in capacity])]
    for cost, worth in zip(costs, values, strict=True):
        tables.append(after := np.full_like(before := tables[-1], -np.inf))
        for needed, value in zip(cost, worth, strict=True):
            if all(n <= most for n, most in zip(needed, capacity, strict=True)):
                with_it = after[tuple(slice(n, None) for n in needed)]
                np.maximum(with_it, before[tuple(map(slice, with_it.shape))] + value, out=with_it)
    picked, left = [], capacity
    for cost, worth, before in reversed(list(zip(costs, values, tables, strict=False))):
        rests = [[most - n for most, n in zip(left, needed, strict=True)] for needed in cost]
        fitting = (index for index, rest in enumerate(rests) if min(rest) >= 0)
        picked.append(max(fitting, key=lambda index: before[*rests[index]] + worth[index]))
        left = rests[picked[-1]]
    return picked[::-1]
