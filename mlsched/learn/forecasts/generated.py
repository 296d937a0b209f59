"""Made-up families of runs, to cover what the real curves lack, as in LC-PFN (Adriaensen et al.).

A run learns in proportion to its learning rate. The rate also keeps it above its floor and makes it
noisy, so a drop brings a leap. On top come slow starts, overfitting, spikes and collapses.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.signal import lfilter

Values = NDArray[np.float64]


class Recording(NamedTuple):
    """A whole run, with a value for each evaluation. Lower is better, so a score is negative."""

    losses: Values
    rates: Values | None = None
    #: Of a training loss, the curve without its noise. Gains are measured on that.
    trend: Values | None = None


def _log_uniform(draws: Generator, low: float, high: float) -> float:
    return float(np.exp(draws.uniform(np.log(low), np.log(high))))


_MILESTONES = ([0.5, 0.75], [1 / 3, 2 / 3], [0.3, 0.6, 0.8], [0.6, 0.9], [0.4, 0.6], [0.8], [0.5])


def _rates(draws: Generator, times: Values) -> Values:
    """A schedule, as shares of its peak."""
    end = draws.choice([0, 0.01, 0.1])
    cosine = end + (1 - end) * (1 + np.cos(np.pi * times)) / 2
    drop = draws.choice([0.1, 0.1, 0.2, 0.5])
    period, decays_from = draws.uniform(0.1, 0.4), draws.uniform(0.6, 0.92)
    cycles = times / period if draws.random() < 0.5 else np.log2(1 + times * draws.choice([7, 15]))
    summit = draws.uniform(0.1, 0.45)
    shapes = (
        (0.25, np.ones_like(times)),
        (0.10, drop ** np.searchsorted(_MILESTONES[draws.integers(len(_MILESTONES))], times)),
        (
            0.05,
            drop ** np.searchsorted(np.sort(draws.uniform(0.1, 0.9, draws.integers(1, 5))), times),
        ),
        (0.08, drop ** np.floor(times / period)),
        (0.15, cosine),
        (0.10, 1 - (1 - end) * times),
        (0.10, np.exp(-times * _log_uniform(draws, 0.5, 10))),
        (0.04, np.minimum(1, end + (1 - times) / (1 - decays_from))),
        (0.04, np.interp(times, [0, summit, 1], [0.04, 1, 0])),
        (0.03, (1 + np.cos(np.pi * (cycles * 0.9999 % 1))) / 2),
        (0.03, np.interp(times, [0, draws.uniform(0.4, 0.9), 1], [1, 0.01, 0.01])),
        (0.03, 1 / np.sqrt(1 + 30 * times)),
    )
    shape = shapes[draws.choice(len(shapes), p=[chance for chance, _ in shapes])][1]
    warm_up = _log_uniform(draws, 0.01, 0.15) if draws.random() < 0.4 else 1e-9
    return np.asarray(np.maximum(shape * np.minimum(1, times / warm_up), 1e-5), dtype=float)


def _lagged(values: Values, keep: float) -> Values:
    return np.asarray(lfilter([1 - keep], [1, -keep], values - values[0]) + values[0])


@dataclass
class _Task:
    """What a family's runs have in common. Sizes are shares of the floor, times of the run."""

    kind: str
    #: The value before any training, and the best that a good run tends to.
    start: float
    floor: float
    #: How far the runs' settings differ: 0 for reruns, 1 for a wide search.
    width: float
    speed_spread: float
    learning_time: float
    exponent: float
    delay: float
    noise: float
    rate_cost: float
    overfit: float
    overfit_time: float
    spikes: float
    collapses: float
    dead: float
    #: Whether the runs that learn fastest also end best (1), or worst (-1).
    fast_is_good: float
    quality_spread: float
    noise_memory: float
    #: A loss may first fall quickly to the level of chance, from this far above it.
    above_chance: float
    #: The share of the fall that comes in a second stage, and how much later that is.
    second_stage: float
    second_delay: float


def _task(draws: Generator) -> _Task:
    kind = str(draws.choice(["loss", "score", "error", "training"], p=[0.4, 0.35, 0.1, 0.15]))
    if kind in ("score", "error"):
        start = 1 - draws.choice([0.001, 0.01, 0.1, 0.1, 0.5])
        floor = start * (
            draws.uniform(0.05, 0.85) if draws.random() < 0.6 else _log_uniform(draws, 0.005, 0.2)
        )
    else:
        start, floor = 1 + _log_uniform(draws, 0.1, 300 if kind == "training" else 20), 1.0
    width = draws.choice([0.05, 0.3, 0.6, 1.0]) * draws.uniform(0.7, 1.3)
    noise = _log_uniform(draws, 0.0004, 0.15 if kind == "training" else 0.05)

    def sometimes(chance: float, low: float, high: float) -> float:
        return _log_uniform(draws, low, high) if draws.random() < chance else 0.0

    return _Task(
        kind=kind,
        start=start,
        floor=floor,
        width=width,
        speed_spread=_log_uniform(draws, 0.5, 2.5),
        learning_time=_log_uniform(draws, 0.002, 0.3),
        exponent=_log_uniform(draws, 0.3, 3) if draws.random() < 0.6 else 30,
        delay=sometimes(0.2, 0.5, 6),
        noise=noise if draws.random() < 0.96 else 0.0,
        rate_cost=min(1.5, noise * _log_uniform(draws, 0.5, 40)) + sometimes(0.25, 0.005, 0.06),
        overfit=sometimes({"loss": 0.5, "training": 0}.get(kind, 0.25), 0.01, 0.6),
        overfit_time=_log_uniform(draws, 2, 30),
        spikes=sometimes(0.4, 0.01, 0.15),
        collapses=sometimes(0.3, 0.02, 0.3) * min(1, 2 * width),
        dead=sometimes(0.5, 0.05, 0.7) * (width > 0.5),
        fast_is_good=float(np.clip(draws.normal(0.3, 0.5), -0.8, 0.95)),
        quality_spread=_log_uniform(draws, 0.02, 0.6),
        noise_memory=draws.choice([0, 0, 0.3, 0.6, 0.85]),
        above_chance=sometimes(0.4, 0.01, 1) * (kind in ("loss", "training")),
        second_stage=sometimes(0.15, 0.03, 0.95),
        second_delay=_log_uniform(draws, 3, 40),
    )


def _run(draws: Generator, task: _Task, rates: Values) -> Recording:
    count, width = len(rates), task.width
    fast, other = draws.normal(size=2)

    def varied(value: float, spread: float) -> float:
        return float(value * np.exp(spread * draws.normal()))

    speed = np.exp(task.speed_spread * width * fast) / task.learning_time
    is_dead = draws.random() < task.dead
    speed *= _log_uniform(draws, 1e-6, 1e-2) if is_dead else 1
    work = speed * np.cumsum(rates**0.6) / count
    delay = varied(task.delay, 0.1 + 0.4 * width)
    useful = np.logaddexp(0, 3 * (work - delay)) / 3 - np.logaddexp(0, -3 * delay) / 3
    useful = useful if delay else work
    exponent = varied(task.exponent, 0.3 * width)
    left = (1 + useful / exponent) ** -exponent
    second = task.second_stage or (_log_uniform(draws, 0.01, 0.5) if draws.random() < 0.03 else 0)
    late = work / varied(task.second_delay, 0.1 + 0.5 * width)
    left = (1 - second) * left + second / (1 + late**4)
    merit = task.fast_is_good * fast + np.sqrt(1 - task.fast_is_good**2) * other
    floor = task.floor * np.exp(width * task.quality_spread * np.logaddexp(0, -1.5 * merit))
    start = task.start
    heat = float(np.exp(0.6 * width * fast))
    excess = varied(task.rate_cost, 0.4 * width) * heat * _lagged(rates**0.7, draws.uniform(0, 0.6))
    overfit = varied(task.overfit, 0.1 + width) * np.log1p((useful / task.overfit_time) ** 2) / 2
    settled = np.minimum(floor * (1 + excess), max(task.start * 0.999, floor))
    if task.kind in ("score", "error"):
        settled, overfit = np.minimum(settled, start), overfit / 4
    trend = settled + (start - settled) * left + floor * overfit * (1 - left)
    above = start * task.above_chance * varied(1, 0.1 + 1.2 * width)
    trend = trend + above / (1 + work * varied(8, 0.1 + width)) ** 2
    if draws.random() < task.collapses * heat:
        after = np.arange(count) - draws.integers(count)
        recovery = _log_uniform(draws, 0.01, 0.3) * count if draws.random() < 0.5 else 1e9
        ruin = start * (1 if task.kind in ("score", "error") else _log_uniform(draws, 1, 5))
        trend = trend + (ruin - trend) * (after >= 0) * np.exp(-np.maximum(after, 0) / recovery)
    values = trend + _noise(draws, task, rates, heat) * _noise_unit(task, trend, left, draws)
    if task.kind in ("score", "error"):
        values = np.clip(values, 0, 1)
        steps = draws.choice([500, 2000, 10_000, 50_000])
        values = np.round(values * steps) / steps - (task.kind == "score")
    else:
        values = np.maximum(values, trend / 4)
    return Recording(values, rates, trend if task.kind == "training" else None)


def _noise(draws: Generator, task: _Task, rates: Values, heat: float) -> Values:
    count, memory = len(rates), task.noise_memory
    noise = lfilter([np.sqrt(1 - memory**2)], [1, -memory], draws.normal(size=count))
    spikes = (draws.random(count) < task.spikes * rates**0.5) * draws.exponential(6, count)
    steady = 1.0 if task.kind == "training" else draws.uniform(0.03, 0.4)
    size = task.noise * heat**0.7 * np.exp(0.3 * draws.normal())
    return np.asarray((noise + spikes) * size * (steady + (1 - steady) * rates**0.5))


def _noise_unit(task: _Task, trend: Values, left: Values, draws: Generator) -> Values:
    """A model that has learnt nothing yet varies little from one evaluation to the next."""
    awake = np.sqrt(np.clip(1 - left, _log_uniform(draws, 1e-4, 1), 1))
    if task.kind in ("score", "error"):
        return np.asarray(np.sqrt(np.clip(trend * (1 - trend), 1e-4, 1)) * 0.6 * awake)
    return np.asarray(trend * awake)


def family(draws: Generator, size: int, fewest_points: int) -> list[Recording]:
    spans = ((fewest_points, 12), (12, 200), (200, 800))
    count = round(_log_uniform(draws, *spans[draws.choice(3, p=[0.12, 0.78, 0.1])]))
    task = _task(draws)
    times = np.arange(1, count + 1) / count
    shared, each_its_own = _rates(draws, times), draws.random() < 0.3 * (task.width > 0.2)
    return [
        _run(draws, task, _rates(draws, times) if each_its_own else shared) for _ in range(size)
    ]
