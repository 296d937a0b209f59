"""Playing families of runs as jobs, to collect what a network would see, and what came next.

Earlier runs are cut short as a stop rule would cut them. Those rules are drawn at random and see
only the past, so that the place of a cut says nothing about what would have followed.
"""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from mlsched.learn.forecasts.generated import Recording
from mlsched.model.job import Job, State
from mlsched.model.progress import Trace
from mlsched.model.spec import JobSpec
from mlsched.scheduling.predict import curves, features, outlook, schedules
from mlsched.scheduling.predict.features import Features
from mlsched.scheduling.predict.traces import Run, kept, run_of

Example = tuple[Features, list[float]]
_MARGINS, _GAINS = (-0.1, -0.03, -0.01, 0.0, 0.01, 0.03, 0.1), (0.01, 0.05, 0.2, 0.6)


class Player:
    """Feeds a recording to a job. Its `rates` are `hidden`, `printed` or `from a hook`."""

    def __init__(self, recording: Recording, has_total: bool, rates: str) -> None:
        self.recording, self.length, self.step = recording, len(recording.losses), 0
        self._has_total, self._rates = has_total, rates
        is_score = recording.losses.max() <= 0
        metric, mode = ("acc", "max") if is_score else ("loss", "min")
        spec = JobSpec(("play",), "", "", "", metric=metric, mode=mode)  # type: ignore[arg-type]
        self._job = Job("", "", 0, spec, 0.0, State.RUNNING)
        self.truth = recording.losses if recording.trend is None else recording.trend
        self._values = np.abs(recording.losses).tolist()

    def at(self, step: int) -> Run:
        progress, rates = self._job.progress, self.recording.rates
        curve = progress.validation if self.recording.trend is None else progress.training
        for index in range(self.step, step):
            curves.add(curve, self._values[index], self._job.spec.mode, index + 1)
            if rates is not None and self._rates != "hidden":
                progress.schedule = schedules.follow(progress.schedule, rates[index], index + 1)
        if progress.schedule and rates is not None and self._rates == "from a hook":
            progress.schedule.is_fixed = rates[-1] == rates.max()
        self.step = max(step, self.step)
        run = run_of(self._job, self.length if self._has_total else None)
        assert run
        return run

    def gain(self, run: Run) -> float:
        return float(self.truth[: self.step].min() - self.truth.min()) / run.scale


def _players(draws: Generator, family: list[Recording], has_total: bool) -> list[Player]:
    rates = draws.choice(["hidden", "printed", "from a hook"], p=[0.55, 0.3, 0.15])
    return [Player(recording, has_total, rates) for recording in family]


def of_runs(draws: Generator, family: list[Recording]) -> Iterator[Example]:
    """For the forecast of one run: whether it went on to gain more than each of `GAINS`."""
    earlier: list[Trace] = []
    patience, earliest = draws.uniform(0.15, 0.8), draws.uniform(0, 0.5)
    first_cut = 1.0 if draws.random() < 0.4 else draws.uniform(0.5, 0.9)
    for player in _players(draws, family, has_total=draws.random() < 0.8):
        length, history = player.length, [] if draws.random() < 0.15 else list(earlier)
        cut = _cut(player, patience * draws.uniform(0.7, 1.3), earliest if earlier else first_cut)
        early = np.exp(draws.uniform(np.log(outlook.FEWEST_POINTS), np.log(length)))
        steps = {int(early), *map(int, draws.integers(outlook.FEWEST_POINTS, length, 2))}
        for step in sorted({*steps, cut}):
            run = player.at(step)
            if step in steps and run.step < length:
                gain = player.gain(run)
                yield features.of_a_run(run, history), [gain > each for each in outlook.GAINS]
            if step == cut:
                earlier = list(kept((*earlier, run.trace(has_ended=cut == length))))


def _cut(player: Player, patience: float, earliest: float) -> int:
    """The first step at which the latest `patience` of the run has gained under 1%."""
    bests, steps = np.minimum.accumulate(player.recording.losses), np.arange(player.length)
    gains = bests[(steps * (1 - patience)).astype(int)] - bests
    is_tired = (gains < 0.01 * abs(bests)) & (steps >= max(4, earliest * player.length))
    return int(is_tired.argmax()) + 1 if is_tired.any() else player.length


def of_sweeps(draws: Generator, family: list[Recording]) -> Iterator[Example]:
    """For halving: a run's stake, then whether it beat the leader by each of `_MARGINS`.

    The stake is the chance that the sweep misses its best by over 1% if this run stops. It halves
    with each other run that would do as well. The other outcomes only help the network to learn.
    """
    players = _players(draws, family, has_total=True)
    bests = [float(player.truth.min()) for player in players]
    enough = min(bests) + 0.01 * abs(min(bests))
    good = {index for index, best in enumerate(bests) if best <= enough}
    workers = draws.choice([1, 1, 1, 1, 2, 4, 8, len(players)])
    kept_share, strictness = draws.uniform(0.15, 0.5), draws.uniform(0.4, 0.95)
    earliest = np.exp(draws.uniform(np.log(0.02), np.log(0.35)))
    traces: dict[int, Trace] = {}
    waiting, running, is_found = list(range(len(players))), list[int](), False
    while waiting or running:
        while waiting and len(running) < workers:
            running.append(waiting.pop(0))
        index = min(running, key=lambda each: players[each].step)
        player = players[index]
        step = max(player.step, player.length / 80) * draws.uniform(1.2, 2.4)
        run = player.at(min(player.length, int(np.ceil(step))))
        others = [trace for other, trace in traces.items() if other != index]
        leader = min((trace.best for trace in others), default=np.inf)
        is_found |= player.truth[: player.step].min() <= enough
        goes_on = player.step < player.length
        if goes_on and leader <= run.best:
            standing = _standing(run, others)
            if draws.random() < 0.9 - 0.75 * standing:
                to_come = len(waiting) + sum(players[each].step < player.step for each in running)
                stake = 0.5 ** (len(good) - 1) if index in good and not is_found else 0.0
                lead, gain = (leader - bests[index]) / (abs(leader) or 1.0), player.gain(run)
                helps = (*(lead > each for each in _MARGINS), *(gain > each for each in _GAINS))
                yield features.of_a_sweep(run, others, to_come), [stake, *helps]
            if player.step >= earliest * player.length and draws.random() < strictness:
                goes_on = standing <= kept_share * draws.uniform(0.5, 1.5)
        if workers > 1 or not goes_on:
            traces[index] = run.trace(has_ended=player.step == player.length)
        if not goes_on:
            running.remove(index)
            good.discard(index)


def _standing(run: Run, others: list[Trace]) -> float:
    """The share of the runs that had done better by this stage."""
    places = ((trace.points, run.place_in(trace)) for trace in others)
    bests = [min(points[: round(at * len(points)) or 1]) for points, at in places if at <= 1]
    return sum(best < min(run.points) for best in bests) / (len(bests) + 1)
