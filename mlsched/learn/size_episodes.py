"""Playing episodes of `dl2` and collecting training examples, without torch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlsched.learn.episodes import EpisodeSource
from mlsched.learn.policies.agent import Agent, Choice, Floats
from mlsched.learn.policies.model import TrainedModel
from mlsched.learn.policies.sizing_state import FEATURES, START, STEPS, SizingState
from mlsched.model.job import Job
from mlsched.scheduling.policies.base import BasePolicy, make_policy
from mlsched.sim.engine import Simulation, simulate

#: From the paper: the chance of exploring for a lopsided job, and the ratio that is lopsided.
EXPLORATION, POOR_RATIO = 0.4, 10
#: From the authors' code: the most jobs that a round shows.
WINDOW = 20
#: The features from which the critic predicts a job's return.
ABOUT_A_JOB = ("work", "best speed for its cost", "takes GPUs", "load")
_ABOUT = list(map(FEATURES.index, ABOUT_A_JOB))
#: The most lessons, rounds and examples for the critic that are kept from one episode.
_LESSONS, _ROUNDS, _EXAMPLES = 24, 16, 512

Ints = NDArray[np.int64]


class Lesson(NamedTuple):
    """One scheduling pass of a teacher. Each step it granted is an example, as is stopping."""

    rows: Floats
    #: By step and job: the job's row, and which steps were legal.
    at: Ints
    legal: NDArray[np.bool_]
    #: 0 to stop, or else 1 + 4 x job + step.
    taken: Ints


class Round(NamedTuple):
    """What the actor could do in one scheduling pass. All jobs' sizes are rows of one table."""

    rows: Floats
    #: By size: its GPUs and cores, where each step leads or -1, and its job or -1 if it is paused.
    needs: Ints
    after: Ints
    jobs: Ints
    #: The size at which each job begins, and the GPUs and cores that are then spare.
    first: Ints
    spare: Ints
    #: For each of `WINDOW` jobs: 1 and `ABOUT_A_JOB`. Zeros pad it.
    about: Floats


class Experience(NamedTuple):
    rounds: list[Round]
    #: A size's features, and the part of what was left that its job then trained in an hour.
    paces: Floats
    #: A pass's `about`, with the hours that each job went on to take as a last column.
    returns: Floats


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
        goals = [size.shape[:2] for size in share(state.jobs, state.pool.copy())]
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


class _Decision(NamedTuple):
    at: float
    #: The share of the job that was left to train.
    left: float
    #: Its features at each size that it might have got.
    rows: dict[tuple[int, int], Floats]


def _record(state: SizingState, jobs: Sequence[int], about: Floats) -> Round:
    """Some of a pass's jobs, with their part of what is spare, before any step is taken."""
    rows, after, owners, first, needs = [], [], [], [], list[tuple[int, int]]()
    for number, job in enumerate(jobs):
        grid, paused = state.tables[job], len(needs)
        cells = state.rows[slice(*state.starts[job : job + 2])]
        rows += [cells[:1], cells]
        needs += [(0, 0), *((size.gpus, size.cores) for size in grid.sizes)]
        after += [[-1] * START + [paused + 1]]
        for cell in range(len(cells)):
            leads = (grid.after(cell, step) for step in range(START))
            after += [[*(-1 if to is None else paused + 1 + to for to in leads), -1]]
        owners += [-1, *[number] * len(cells)]
        first += [paused + bool(state.paths[job])]
    spare = [each * len(jobs) // len(state.jobs) for each in (state.pool.gpus, state.pool.cores)]
    tables = (np.array(each) for each in (needs, after, owners, first, spare))
    return Round._make([np.vstack(rows), *tables, about])


class _Explorer(_Sizer):
    def __init__(self, model: TrainedModel, draws: np.random.Generator) -> None:
        self._model, self._draws = model, draws
        self._explores: dict[tuple[str, int], bool] = {}
        #: The truth about each job, from which the critic learns. The actor never sees it.
        self.share_left: Callable[[str], float] = lambda job_id: 1.0
        self._decisions: dict[str, _Decision] = {}
        #: Each pass's time, the ids of its jobs, and what the critic is told of them.
        self.passes: list[tuple[float, list[str], Floats]] = []
        self.rounds: list[Round] = []
        self.paces: list[Floats] = []

    def allocate(self, state: SizingState) -> None:
        now, left = state.view.now, [self.share_left(sizes.job.id) for sizes in state.jobs]
        self._note_pass(state)
        self._model.allocate(state)
        for index, (sizes, grid) in enumerate(zip(state.jobs, state.tables, strict=True)):
            self._explore(state, index)
            self._note_pace(sizes.job, now, left[index])
            own = state.rows[slice(*state.starts[index : index + 2])]
            cells = state.paths[index] if sizes.tried else ()  # until then, its work is a guess
            rows = {grid.sizes[cell].shape[:2]: own[cell].copy() for cell in cells}
            self._decisions[sizes.job.id] = _Decision(now, left[index], rows)

    def _note_pass(self, state: SizingState) -> None:
        jobs = self._draws.permutation(len(state.jobs))[:WINDOW].tolist()
        about = np.zeros((WINDOW, 1 + len(ABOUT_A_JOB)), np.float32)
        for number, job in enumerate(jobs):
            about[number] = (1, *state.rows[state.starts[job], _ABOUT])
        self.passes.append((state.view.now, [state.jobs[job].job.id for job in jobs], about))
        # Reservoir sampling keeps every pass with the same chance.
        if (slot := int(self._draws.integers(len(self.passes)))) < _ROUNDS:
            slot = slot if len(self.rounds) == _ROUNDS else len(self.rounds)
            self.rounds[slot : slot + 1] = [_record(state, jobs, about)]

    def _note_pace(self, job: Job, now: float, left: float) -> None:
        """What the job has trained since the last decision, if it got one of those sizes."""
        if not (job.attempt and (last := self._decisions.get(job.id))):
            return
        row = last.rows.get(job.spec.shape[:2])
        if row is not None and job.attempt.placed_at <= last.at < now and last.left > 0:
            per_hour = max(0.0, 1 - left / last.left) * 3600 / (now - last.at)
            self.paces.append(np.append(row, per_hour))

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
    explorer = _Explorer(model, draws := np.random.default_rng((source.seed, number)))
    simulation = Simulation(source.setup("training", number, "dl2", explorer))
    explorer.share_left = simulation.share_left
    simulation.run()
    returns = np.zeros((len(explorer.passes), WINDOW, 2 + len(ABOUT_A_JOB)), np.float32)
    for table, (at, job_ids, about) in zip(returns, explorer.passes, strict=True):
        table[:, :-1] = about
        table[: len(job_ids), -1] = [(simulation.finished_at[each] - at) / 3600 for each in job_ids]
    paces = np.array(explorer.paces, np.float32).reshape(-1, len(FEATURES) + 1)
    return Experience(
        explorer.rounds, *(draws.permutation(each)[:_EXAMPLES] for each in (paces, returns))
    )
