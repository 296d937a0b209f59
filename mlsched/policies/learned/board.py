"""DL2's round: every job starts at its smallest, and gets workers and servers step by step."""

import heapq
import math
from functools import cached_property

import numpy as np

from mlsched.core.view import View
from mlsched.policies.elastic.budget import Budget
from mlsched.policies.elastic.sizes import Size, Sizes
from mlsched.policies.learned import surface
from mlsched.policies.learned.agent import Floats, as_rows
from mlsched.policies.learned.surface import STEPS, Surface

__all__ = ["FEATURES", "STEPS", "Board"]

JOB_FEATURES = ("work", "weight", "restart's share", "load")
FEATURES = (*surface.FEATURES, *JOB_FEATURES)
#: A job's index, and the index of one of `STEPS`.
Step = tuple[int, int]


class Board:
    def __init__(self, jobs: list[Sizes], budget: Budget, view: View) -> None:
        self.jobs, self.budget, self.view = jobs, budget, view
        whole = view.room().capacity
        limits = (max(1, whole[0]), max(1, whole[1]))
        self.surfaces = [s.shared(limits, lambda sizes: Surface(sizes, *limits)) for s in jobs]
        self._load = math.log(len(view.elastic()) * 10 / limits[1])
        #: The cells that each job has been through; the last is where it stands.
        self.paths = [[0] for _ in jobs]
        #: Where each job's cells begin in `rows`.
        self.starts = np.cumsum([0, *(len(each.sizes) for each in self.surfaces)]).tolist()

    @cached_property
    def rows(self) -> Floats:
        """The features of every job at every size."""
        about = as_rows([self._job_row(sizes) for sizes in self.jobs])
        cells = np.concatenate([each.rows for each in self.surfaces])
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
        grid, cell = self.surfaces[job], self.paths[job][-1]
        row, column = cell // grid.width + STEPS[step][0], cell % grid.width + STEPS[step][1]
        if row == grid.height or column == grid.width:
            return None
        after = row * grid.width + column
        return after if self.budget.allows(grid.sizes[cell], grid.sizes[after]) else None

    def size(self, job: int, step: int | None = None) -> Size:
        """What it has now, or would have after a legal step."""
        cell = None if step is None else self._after(job, step)
        return self.surfaces[job].sizes[self.paths[job][-1] if cell is None else cell]

    def legal_steps(self) -> list[Step]:
        every = ((job, step) for job in range(len(self.jobs)) for step in range(len(STEPS)))
        return [each for each in every if self._after(*each) is not None]

    def describe(self, steps: list[Step]) -> Floats:
        """A row of zeros for stopping; then for each step its job's features, and which step."""
        cells = self.rows[[self.starts[job] + self.paths[job][-1] for job, _ in steps]]
        kinds = np.eye(len(STEPS), dtype=np.float32)[[step for _, step in steps]]
        return np.pad(np.hstack([cells, kinds]), ((1, 0), (0, 0)))

    def take(self, job: int, step: int) -> bool:
        if (after := self._after(job, step)) is None:
            return False
        sizes, path = self.surfaces[job].sizes, self.paths[job]
        self.budget.move(sizes[path[-1]], sizes[after])
        path.append(after)
        return True

    def auction(self, scores: Floats) -> None:
        """Take the legal step with the highest score until none is above stopping's, which is 0.

        A step changes only its own job's features, so one pass of the network serves them all.
        """
        bids: list[tuple[float, int, int]] = []

        def offer(job: int) -> None:
            each = scores[self.starts[job] + self.paths[job][-1]].tolist()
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
        """No job stops in a dip of its speed, or restarts for too little."""
        found = []
        for sizes, grid, path in zip(self.jobs, self.surfaces, self.paths, strict=True):
            rising = [grid.hoped(0)]
            for size in map(grid.hoped, path[1:]):
                if size.rate > rising[-1].rate:
                    rising.append(size)
            found.append(self.budget.move(grid.sizes[path[-1]], rising[-1]))
            sizes.fallbacks = rising[:-1]
        for index, (sizes, size) in enumerate(zip(self.jobs, found, strict=True)):
            if (current := sizes.current) is None:
                continue
            stays = size.shape[:2] == current.shape[:2] or sizes.speedup(current) >= sizes.speedup(
                size
            )
            if stays and self.budget.allows(size, current):
                found[index] = self.budget.move(size, current)
            elif current.within(size):
                sizes.fallbacks = [
                    each
                    for each in sizes.fallbacks
                    if sizes.speedup(each) > sizes.speedup(current) and not each.within(current)
                ]
        return found
