"""Playing episodes of `mlf-rl`, and working out how good each choice was. It needs no torch."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlsched.learn.episodes import EpisodeSource
from mlsched.learn.policies.agent import Agent, Choice, Floats
from mlsched.learn.policies.model import TrainedModel
from mlsched.learn.policies.tasks import FEATURES
from mlsched.learn.rewards import DEADLINE, JCT, Reward
from mlsched.scheduling.policies.base import BasePolicy, make_policy
from mlsched.sim.engine import Simulation, simulate

#: Each episode is played this many times, and the plays are each other's baseline.
PLAYS = 4
#: A choice is judged by its direct effects, and with this weight by all the reward that follows.
_CLUSTER_WEIGHT = 0.3
_LEFT_OVER = [FEATURES["node"].index(name) for name in ("gpu use", "holds all", "holds exactly")]
_LEFT_OVER_WEIGHT = 2.0
#: A job that is passed over is taken to wait for this many lengths of an average job.
_WAIT_LENGTHS = 4


class Examples(NamedTuple):
    """The training examples for one kind of choice."""

    #: All choices' candidates in sequence, the count in each choice, and the index taken.
    rows: Floats
    counts: NDArray[np.int64]
    taken: NDArray[np.int64]
    advantages: Floats
    #: For each candidate, taken or not: the part of its effect that hindsight shows.
    effects: Floats


class _Made(NamedTuple):
    rows: Floats
    taken: int
    at: float
    jobs: list[str]


class _Recorder(Agent):
    def __init__(self, chooser: BasePolicy | TrainedModel, seed: tuple[int, ...] = (0,)) -> None:
        self._chooser, self._draws = chooser, np.random.default_rng(seed)
        self.made: dict[str, list[_Made]] = {kind: [] for kind in FEATURES}

    def choose(self, choice: Choice) -> int:
        if isinstance(self._chooser, TrainedModel):
            scores = self._chooser.scores(choice.kind, choice.rows)[:, 0]
            taken = int((scores + self._draws.gumbel(size=len(scores))).argmax())
        else:
            taken = choice.advice(self._chooser)
        self.made[choice.kind].append(
            _Made(choice.rows, taken, choice.view.now, [job.spec.name for job in choice.jobs])
        )
        return taken


def _examples(made: list[_Made], advantages: Floats, effects: Floats) -> Examples:
    counts, taken = np.array([(len(each.rows), each.taken) for each in made]).T
    rows = np.concatenate([each.rows for each in made])
    return Examples(rows, counts, taken, advantages.astype(np.float32), effects.astype(np.float32))


def demonstrate(source: EpisodeSource, number: int, teacher: str) -> dict[str, Examples]:
    recorder = _Recorder(make_policy(teacher))
    simulate(source.setup("training", number, "mlf-rl", recorder))
    return {kind: _examples(m, np.zeros(0), np.zeros(0)) for kind, m in recorder.made.items() if m}


class _Hindsight:
    """Estimates the effects of candidates that can be known without playing them."""

    def __init__(self, run: Simulation, reward: Reward) -> None:
        self._seconds = reward.seconds
        self._jobs = {
            job.name: (sum(step_time.epoch_seconds), job.spec.total_gpus or 1, job.spec.deadline_at)
            for job, step_time in zip(run.setup.jobs, run.ideal_step_times, strict=True)
        }

    def effects(self, kind: str, choice: _Made) -> Floats:
        if kind == "node":
            # A node that is left partly free holds less of the next job, and adds to its traffic.
            use, fits, fills = choice.rows[:, _LEFT_OVER].T
            return np.asarray(-_LEFT_OVER_WEIGHT * ((1 - use) * (fits - fills)))
        worths = np.array([self._worth(name, choice.at) for name in choice.jobs])
        return np.asarray(worths / (2 if kind == "order" else -2))

    def _worth(self, name: str, now: float) -> float:
        """The worth of running a job now: the reward that waiting would lose, per GPU second."""
        seconds, gpus, deadline = self._jobs[name]
        slack = -1 if deadline is None else deadline - now - seconds
        at_stake = (
            DEADLINE * math.exp(-slack / (_WAIT_LENGTHS * self._seconds)) if slack >= 0 else 0
        )
        return math.log((JCT + _WAIT_LENGTHS * at_stake) / (1 + seconds * gpus))


def play(source: EpisodeSource, number: int, model: TrainedModel) -> dict[str, Examples]:
    recorders = [_Recorder(model, (source.seed, number, each)) for each in range(PLAYS)]
    runs = [Simulation(source.setup("training", number, "mlf-rl", each)) for each in recorders]
    reward, results = Reward(runs[0]), [run.run().jobs for run in runs]
    own = [{job.name: reward.once_placed(job) for job in jobs} for jobs in results]
    hindsight = _Hindsight(runs[0], reward)
    found = {}
    for kind in FEATURES:
        plays = np.array([n for n, each in enumerate(recorders) for _ in each.made[kind]])
        if not (made := [choice for each in recorders for choice in each.made[kind]]):
            continue
        times = np.array([choice.at for choice in made])
        returns, unfinished = np.array([reward.returns(jobs, times) for jobs in results]).swapaxes(
            0, 1
        )
        excess, backlog = _above_mean(returns, plays), _above_mean(unfinished, plays)
        # Remove what the queue's length explains, since earlier choices caused that.
        advantages = _scaled(excess - backlog * (excess @ backlog) / (backlog @ backlog + 1e-9))
        advantages *= _CLUSTER_WEIGHT
        if kind == "node":
            outcomes = np.array([[each[choice.jobs[0]] for choice in made] for each in own])
            advantages += _above_mean(outcomes, plays) / (outcomes.std(axis=0) + 1e-4)
        effects = np.concatenate([hindsight.effects(kind, choice) for choice in made])
        found[kind] = _examples(made, advantages, effects)
    return found


def _above_mean(values: Floats, plays: NDArray[np.int64]) -> Floats:
    """For each choice, its own play's value less the mean of all plays."""
    excess: Floats = values[plays, np.arange(len(plays))] - values.mean(axis=0)
    return excess


def _scaled(values: Floats) -> Floats:
    scaled: Floats = ((values - values.mean()) / (values.std() + 1e-9)).clip(-3, 3)
    return scaled
