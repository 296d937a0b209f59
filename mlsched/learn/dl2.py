"""Learning DL2: imitation, and then an actor and a critic, both from a replay buffer.

A job's reward is its progress, weighted towards jobs with little left. The critic learns from the
speeds that jobs went on to report what reward a size brings, and how sure that is. A step's
advantage is the most that the critic sees to gain past it, for the hardware that it takes. The
actor learns to score each step by its advantage, against stopping.
"""

import math
from collections import deque
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mlsched.learn import size_episodes
from mlsched.learn.networks import Learner, Scorer, under
from mlsched.learn.policies.sizing_state import FEATURES, START
from mlsched.learn.policies.speed_table import LEAST_GAIN, best_gains, best_thrift, reachable
from mlsched.learn.size_episodes import Experience, Lesson

#: The exponent of weight / work in a job's reward. The paper uses 1.
PREFERENCE = 0.35
#: An untried size counts as this many deviations faster, for a job that can afford to try it.
OPTIMISM = 1.0
#: From the paper: the size of the replay buffer, and of a minibatch.
_REPLAY, _BATCH = 8192, 256
_GRIDS_KEPT, _GRIDS_USED, _GRIDS_IN_A_STEP = 1024, 384, 16
_IMITATION_STEPS, _IMITATION_RATE, _LESSONS_IN_A_STEP = 500, 0.005, 4
_CRITIC_STEPS, _ACTOR_STEPS = 100, 400
#: The score of a step that gains nothing.
_USELESS = -2.0
_SPEEDUP, _TRIED, _WORK, _WEIGHT, _RESTART = map(
    FEATURES.index, ("speed-up", "tried", "work", "weight", "restart's share")
)


class Dl2Learner(Learner):
    kind, demonstrations, episodes = "dl2", 4, 4
    demonstrate = staticmethod(size_episodes.demonstrate)
    play = staticmethod(size_episodes.play)

    def __init__(self) -> None:
        super().__init__(rate=0.005, critic=Scorer(len(FEATURES), 2))
        self._grids: deque[Tensor] = deque(maxlen=_GRIDS_KEPT)
        self._outcomes = torch.empty(0, len(FEATURES) + 1)

    def imitate(self, demonstrations: list[list[Lesson]]) -> None:
        lessons = [tuple(map(torch.from_numpy, each)) for part in demonstrations for each in part]
        optimizer = torch.optim.Adam(self.networks.parameters(), _IMITATION_RATE)
        for _ in range(_IMITATION_STEPS if lessons else 0):
            losses = []
            for index in torch.randint(len(lessons), (_LESSONS_IN_A_STEP,)):
                rows, at, legal, taken = lessons[index]
                scores = self.networks["actor"](rows[at]).masked_fill(~legal, -math.inf)
                with_stop = functional.pad(scores.flatten(1), (1, 0))
                losses.append(functional.cross_entropy(with_stop, taken))
            self.descend(torch.stack(losses).mean(), optimizer)

    def improve(self, episodes: list[Experience]) -> None:
        self._grids.extend(torch.from_numpy(grid) for each in episodes for grid in each.grids)
        news = [torch.from_numpy(each.outcomes) for each in episodes if len(each.outcomes)]
        self._outcomes = torch.cat([self._outcomes, *news])[-_REPLAY:]
        for _ in range(_CRITIC_STEPS if len(self._outcomes) else 0):
            batch = self._outcomes[torch.randint(len(self._outcomes), (_BATCH,))]
            mean, deviation = self._criticise(batch[:, :-1])
            # Laplace's likelihood, as a few sizes are far slower than expected.
            self.descend(((batch[:, -1] - mean).abs() / deviation + deviation.log()).mean())
        grids = [self._grids[index] for index in torch.randperm(len(self._grids))[:_GRIDS_USED]]
        examples = [self._advantages(grid) for grid in grids]
        for _ in range(_ACTOR_STEPS if examples else 0):
            drawn = [examples[i] for i in torch.randint(len(examples), (_GRIDS_IN_A_STEP,))]
            rows, wanted, legal = (torch.cat(each) for each in zip(*drawn, strict=True))
            scores = self.networks["actor"](rows)
            # A useless step only has to score below stopping.
            scores = torch.where(wanted > _USELESS, scores, scores.clamp(min=_USELESS))
            errors = functional.smooth_l1_loss(scores, wanted, reduction="none", beta=0.2) * legal
            self.descend((errors.sum(dim=0) / legal.sum(dim=0).clamp(min=1)).mean())

    def _criticise(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Predict the mean and the deviation of log(real speed / expected speed)."""
        mean, spread = self.networks["critic"](rows).unbind(1)
        return mean / 4, 0.02 + spread.sigmoid() / 2

    @torch.no_grad()
    def _advantages(self, grid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One job's features at each size, each step's target score, and which steps are legal."""
        columns, ways = grid.flatten(0, 1), reachable(*grid.shape[:2])
        rows, gpus, cores = columns[:, :-2], columns[:, -2].numpy(), columns[:, -1].numpy()
        mean, deviation = self._criticise(rows)
        hope = OPTIMISM * deviation * (1 - rows[:, _TRIED]) * (1 - rows[:, _RESTART])
        worth = (rows[:, _SPEEDUP] + mean + hope).exp().numpy()
        start = best_thrift(worth / worth[0], gpus, cores)
        gains = functional.pad(
            torch.from_numpy(best_gains(worth, gpus, cores, ways)), (0, 1), value=start
        )
        weight = PREFERENCE * (rows[:, _WEIGHT] - rows[:, _WORK])
        scores = (gains - LEAST_GAIN + 2 + weight[:, None]).clamp(min=0.5)
        legal = functional.pad(torch.from_numpy(np.asarray(ways.any(axis=2).T)), (0, 1))
        legal[0, START] = True
        return rows, scores.masked_fill(gains <= LEAST_GAIN + 1e-3, _USELESS), legal

    def state(self) -> dict[str, Tensor]:
        grids = {f"grid/{index:05}": grid for index, grid in enumerate(self._grids)}
        return super().state() | grids | {"outcomes": self._outcomes}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore(state)
        self._grids.extend(grid for _, grid in sorted(under("grid", state).items()))
        self._outcomes = state["outcomes"]
