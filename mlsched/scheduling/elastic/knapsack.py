"""How `auto` shares hardware out: the sizes whose values add up to the most.

    value = speed-up x (weight / remaining work) ^ PREFERENCE

The weight is e to the power of the job's priority, less the term for its work. A job with a
deadline first gets a size that meets it, if there is one.
"""

import math
from collections.abc import Sequence
from copy import copy

from mlsched.scheduling.elastic.pool import Pool, share_by_merit
from mlsched.scheduling.elastic.sizes import Size, Sizes

#: At 0 the sum of speed-ups is the aim, and at 1 short jobs take all.
PREFERENCE = 0.3
#: A new size must meet a deadline with this much to spare.
_DEADLINE_MARGIN = 1.15
#: Of partial solutions, about so many are kept, evenly spread over the capacity.
_STATES = 128


def share_by_value(jobs: list[Sizes], pool: Pool, now: float) -> list[Size]:
    choices = [[*([s.current] if s.current else []), *s.options] for s in jobs]
    values = [_values(sizes, each) for sizes, each in zip(jobs, choices, strict=True)]
    bonus = sum(map(max, values))
    for sizes, each, worth in zip(jobs, choices, values, strict=True):
        if (deadline := sizes.job.spec.deadline_at) is not None:
            for index, helps in enumerate(_on_time(sizes, each, deadline - now)):
                worth[index] += bonus * helps
    # The solution is exact if only one resource is scarce, so try each in turn.
    for resource, spare in (("gpus", pool.gpus), ("cores", pool.cores)):
        costs = [[getattr(size, resource) for size in each] for each in choices]
        picked = _solve(costs, values, spare + sum(map(min, costs)))
        chosen = [each[index] for each, index in zip(choices, picked, strict=True)]
        trial = copy(pool)
        for sizes, size in zip(jobs, chosen, strict=True):
            trial.move(sizes.smallest, size)
        if min(trial.gpus, trial.cores) >= 0:
            pool.gpus, pool.cores = trial.gpus, trial.cores
            return chosen
    worths = {
        sizes: dict(zip(each, worth, strict=True))
        for sizes, each, worth in zip(jobs, choices, values, strict=True)
    }

    def merit(sizes: Sizes, size: Size, faster: Size) -> float:
        return (worths[sizes][faster] - worths[sizes][size]) / pool.price(size, faster)

    return share_by_merit(jobs, pool, merit)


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


def _values(sizes: Sizes, choices: list[Size]) -> list[float]:
    priority = sizes.job.priority
    weight = math.exp(min(50.0, priority.value - priority.terms.get("remaining", 0.0)))
    scale = (weight / (sizes.work * sizes.smallest.units)) ** PREFERENCE
    return [scale * sizes.speedup(size) for size in choices]


def _solve(costs: Sequence[list[int]], values: Sequence[list[float]], capacity: int) -> list[int]:
    """Solve a multiple-choice knapsack: one index per job. The cheapest choices must fit."""
    best = [worth.index(max(worth)) for worth in values]
    if sum(cost[index] for cost, index in zip(costs, best, strict=True)) <= capacity:
        return best
    spare = capacity - sum(map(min, costs))
    grain = spare // _STATES + 1
    # (value, units beyond the cheapest, this job's choice, the state before)
    states: list[tuple[float, int, int, object]] = [(0.0, 0, 0, None)]
    for cost, worth in zip(costs, values, strict=True):
        least, reached = min(cost), dict[int, tuple[float, int, int, object]]()
        for index, (units, value) in enumerate(zip(cost, worth, strict=True)):
            for state in states:
                if (used := state[1] + units - least) > spare:
                    break
                known = reached.get(slot := -(-used // grain))
                if known is None or state[0] + value > known[0]:
                    reached[slot] = (state[0] + value, used, index, state)
        states = []
        for slot in sorted(reached):
            if not states or reached[slot][0] > states[-1][0]:
                states.append(reached[slot])
    picked, last = [], states[-1]
    for _ in costs:
        picked.append(last[2])
        last = last[3]  # type: ignore[assignment]
    return picked[::-1]
