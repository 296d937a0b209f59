"""The state of one DL2 scheduling pass, in which jobs get workers and servers step by step.

Each job begins at its smallest size, or with nothing if it may be preempted.
"""

import heapq
import math
from functools import cached_property

import numpy as np

from mlsched.learn.policies import speed_table
from mlsched.learn.policies.agent import Floats, as_rows
from mlsched.learn.policies.speed_table import SpeedTable
from mlsched.model.job import Job
from mlsched.scheduling.elastic.admission import is_between_sizes
from mlsched.scheduling.elastic.pool import Pool
from mlsched.scheduling.elastic.sizes import PAUSED, Size, Sizes
from mlsched.scheduling.passes.reservation import is_safely_preemptible
from mlsched.scheduling.view import View

STEPS = ("adds a worker", "adds a server", "adds a pair", "starts the job")
START = 3
JOB_FEATURES = ("work", "weight", "restart's share", "load")
FEATURES = (*speed_table.FEATURES, *JOB_FEATURES)
#: A job's index, and the index of one of `STEPS`.
Step = tuple[int, int]


def _may_pause(job: Job, view: View) -> bool:
    """Whether the job may get nothing. Not before its speed is measured: its work is a guess."""
    if not (is_safely_preemptible(job) and any(attempt.measured for attempt in job.attempts)):
        return False
    return view.may_preempt(job) if job.attempt else not is_between_sizes(job)


class SizingState:
    def __init__(self, jobs: list[Sizes], pool: Pool, view: View) -> None:
        self.jobs, self.pool, self.view = jobs, pool, view
        whole = view.capacity().total
        limits = (max(1, whole[0]), max(1, whole[1]))
        self.tables = [s.shared(limits, lambda sizes: SpeedTable(sizes, *limits)) for s in jobs]
        self._load = math.log(len(view.elastic()) * 10 / limits[1])
        #: The cells of its speed table that each job has been through, ending with the current one.
        self.paths = [[] if _may_pause(sizes.job, view) else [0] for sizes in jobs]
        for sizes, path in zip(jobs, self.paths, strict=True):
            pool.move(sizes.smallest, sizes.smallest if path else PAUSED)
        #: Where each job's cells begin in `rows`.
        self.starts: list[int] = np.cumsum([0, *(len(each.sizes) for each in self.tables)]).tolist()

    @cached_property
    def rows(self) -> Floats:
        """The features of every job at every size."""
        about = as_rows([self._job_row(sizes) for sizes in self.jobs])
        cells = np.concatenate([each.rows for each in self.tables])
        return np.hstack([cells, about.repeat(np.diff(self.starts), axis=0)])

    def _job_row(self, sizes: Sizes) -> list[float]:
        priority = sizes.job.priority
        return [
            math.log(sizes.work / 3600),
            priority.value - priority.terms.get("remaining", 0.0),
            min(1.0, 50 * sizes.restart_seconds / sizes.work),
            self._load,
        ]

    def _after(self, job: int, step: int) -> int | None:
        """The cell to which a step leads, if it is legal."""
        grid, path = self.tables[job], self.paths[job]
        if (step == START) == bool(path) or (
            after := grid.after(path[-1], step) if path else 0
        ) is None:
            return None
        return after if self.pool.allows(self.size(job), grid.sizes[after]) else None

    def size(self, job: int, step: int | None = None) -> Size:
        """The job's current size, or its size after a legal `step`."""
        if step is not None:
            return self.tables[job].sizes[self._after(job, step) or 0]
        return self.tables[job].sizes[self.paths[job][-1]] if self.paths[job] else PAUSED

    def row(self, job: int) -> int:
        """The index in `rows` of the job at its current size."""
        return self.starts[job] + (self.paths[job] or [0])[-1]

    def legal_steps(self) -> list[Step]:
        every = ((job, step) for job in range(len(self.jobs)) for step in range(len(STEPS)))
        return [each for each in every if self._after(*each) is not None]

    def describe(self, steps: list[Step]) -> Floats:
        """A row of zeros for stopping; then for each step its job's features, and which step."""
        cells = self.rows[[self.row(job) for job, _ in steps]]
        kinds = np.eye(len(STEPS), dtype=np.float32)[[step for _, step in steps]]
        return np.pad(np.hstack([cells, kinds]), ((1, 0), (0, 0)))

    def take(self, job: int, step: int) -> bool:
        if (after := self._after(job, step)) is None:
            return False
        self.pool.move(self.size(job), self.tables[job].sizes[after])
        self.paths[job].append(after)
        return True

    def auction(self, scores: Floats) -> None:
        """Take the legal step with the highest score until none is above stopping's, which is 0.

        A step changes only its own job's features, so one pass of the network serves them all.
        """
        bids: list[tuple[float, int, int]] = []

        def offer(job: int) -> None:
            each = scores[self.row(job)].tolist()
            legal = [
                (-score, job, step)
                for step, score in enumerate(each)
                if score > 0 and self._after(job, step) is not None
            ]
            if legal:
                heapq.heappush(bids, min(legal))

        for job in range(len(self.jobs)):
            offer(job)
        while bids:
            _, job, step = heapq.heappop(bids)
            self.take(job, step)
            offer(job)

    def chosen(self) -> list[Size]:
        """The final sizes, without dips in speed, restarts for little gain or needless pauses."""
        found: list[Size] = []
        for sizes, grid, path in zip(self.jobs, self.tables, self.paths, strict=True):
            rising = [grid.hoped(0) if path else PAUSED]
            for size in map(grid.hoped, path[1:]):
                if size.rate > rising[-1].rate:
                    rising.append(size)
            found.append(self.pool.move(self.size(len(found)), rising[-1]))
            sizes.fallbacks = rising[:-1]
        for index, (sizes, size) in enumerate(zip(self.jobs, found, strict=True)):
            if size is PAUSED and self.pool.allows(size, sizes.smallest):
                found[index] = size = self.pool.move(size, sizes.smallest)
            if (current := sizes.current) is None or size is PAUSED:
                continue
            stays = size.shape[:2] == current.shape[:2] or sizes.speedup(current) >= sizes.speedup(
                size
            )
            if stays and self.pool.allows(size, current):
                found[index] = self.pool.move(size, current)
            elif current.within(size):
                sizes.fallbacks = [
                    each
                    for each in sizes.fallbacks
                    if sizes.speedup(each) > sizes.speedup(current) and not each.within(current)
                ]
        return found
