"""Playing episodes of `dl2` and collecting training examples, without torch."""

import math
from copy import copy
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlsched.learn.episodes import EpisodeSource
from mlsched.learn.policies.agent import Agent, Choice, Floats
from mlsched.learn.policies.model import TrainedModel
from mlsched.learn.policies.sizing_state import STEPS, SizingState
from mlsched.scheduling.policies.base import BasePolicy, make_policy
from mlsched.sim.engine import simulate

#: From the paper: the chance of exploring for a lopsided job, and the ratio that is lopsided.
EXPLORATION, POOR_RATIO = 0.4, 10
#: The most lessons and grids that are kept from one episode.
_LESSONS, _GRIDS = 24, 48


class Lesson(NamedTuple):
    """One scheduling pass of a teacher. Each step it granted is an example, as is stopping."""

    rows: Floats
    #: By step and job: the job's row, and which steps were legal.
    at: NDArray[np.int64]
    legal: NDArray[np.bool_]
    #: 0 to stop, or else 1 + 4 x job + step.
    taken: NDArray[np.int64]


class Experience(NamedTuple):
    #: Sampled jobs' grids of workers by servers. A cell has the features, the GPUs and the cores.
    grids: list[Floats]
    #: One row per size that was run: the features, and then log(real speed / expected speed).
    outcomes: Floats


class _Sizer(Agent):
    def choose(self, choice: Choice) -> int:
        raise NotImplementedError("it allocates a whole round at a time")


class _Pupil(_Sizer):
    def __init__(self, teacher: BasePolicy) -> None:
        self._teacher = teacher
        self.lessons: list[Lesson] = []

    def allocate(self, state: SizingState) -> None:
        share = self._teacher.share(state.view)
        assert share
        goals = [size.shape[:2] for size in share(state.jobs, copy(state.pool))]
        at, legal, taken = [], [], []
        while steps := state.legal_steps():
            at.append([state.row(job) for job in range(len(goals))])
            legal.append(mask := np.zeros((len(goals), len(STEPS)), bool))
            mask[tuple(zip(*steps, strict=True))] = True
            # The smallest job first, and a pair where both are wanted.
            towards = [
                (state.pool.share(state.size(job)), -step, job)
                for job, step in steps
                if all(
                    a <= b
                    for a, b in zip(state.size(job, step).shape[:2], goals[job], strict=False)
                )
            ]
            _, step, job = min(towards, default=(0, 0, None))
            taken.append(0 if job is None else 1 + len(STEPS) * job - step)
            if job is None:
                break
            state.take(job, -step)
        if taken:
            self.lessons.append(Lesson(state.rows, np.array(at), np.array(legal), np.array(taken)))


class _Explorer(_Sizer):
    def __init__(self, model: TrainedModel, draws: np.random.Generator) -> None:
        self._model, self._draws = model, draws
        #: By job and shape that it was given: the features, and the speed that was expected.
        self._pending: dict[str, dict[tuple[int, int], tuple[Floats, float]]] = {}
        self._explores: dict[tuple[str, int], bool] = {}
        self.grids: list[Floats] = []
        self.outcomes: list[Floats] = []

    def allocate(self, state: SizingState) -> None:
        for sizes in state.jobs:
            current, job = sizes.current, sizes.job
            pending = self._pending.pop(job.id, {}) if job.attempt and job.attempt.measured else {}
            if current and (given := pending.get(current.shape[:2])):
                self.outcomes.append(np.append(given[0], math.log(current.rate / given[1])))
        self._model.allocate(state)
        for index, (sizes, grid) in enumerate(zip(state.jobs, state.tables, strict=True)):
            self._explore(state, index)
            if sizes.tried and not sizes.current:
                start = state.starts[index]
                self._pending[sizes.job.id] = {
                    grid.sizes[cell].shape[:2]: (state.rows[start + cell], grid.sizes[cell].rate)
                    for cell in state.paths[index]
                }
        index = int(self._draws.integers(len(state.jobs)))
        grid, rows = state.tables[index], state.rows[slice(*state.starts[index : index + 2])]
        if len(rows) > 1:
            columns = np.column_stack([rows, grid.gpus, grid.cores])
            self.grids.append(columns.reshape(grid.height, grid.width, -1))

    def _explore(self, state: SizingState, index: int) -> None:
        """Sometimes give a lopsided job one task of its scarcer role, drawn once per attempt."""
        job = state.jobs[index].job
        workers, servers, _ = state.size(index).shape
        if job.spec.server_range and max(workers, servers) > POOR_RATIO * min(workers, servers):
            attempt = (job.id, len(job.attempts) + (state.jobs[index].current is None))
            if self._explores.setdefault(attempt, self._draws.random() < EXPLORATION):
                state.take(
                    index, STEPS.index(f"adds a {'worker' if workers < servers else 'server'}")
                )


def demonstrate(source: EpisodeSource, number: int, teacher: str) -> list[Lesson]:
    simulate(source.setup("training", number, "dl2", pupil := _Pupil(make_policy(teacher))))
    return pupil.lessons[:: len(pupil.lessons) // _LESSONS + 1]


def play(source: EpisodeSource, number: int, model: TrainedModel) -> Experience:
    explorer = _Explorer(model, np.random.default_rng((source.seed, number)))
    simulate(source.setup("training", number, "dl2", explorer))
    grids = explorer.grids[:: len(explorer.grids) // _GRIDS + 1]
    return Experience(grids, np.array(explorer.outcomes, dtype=np.float32))
