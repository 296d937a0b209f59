"""Learning MLF-RL: imitation, and then policy gradient with a baseline, in clipped steps."""

import numpy as np
import torch
from torch import Tensor

from mlsched.learn import task_episodes
from mlsched.learn.networks import Learner
from mlsched.learn.task_episodes import Examples

_IMITATION_STEPS, _IMITATION_RATE = 200, 0.02
#: An entropy bonus, since an overconfident copy of the teacher would never explore.
_IMITATION_ENTROPY, _ENTROPY = 0.2, 0.05
#: Steps on each batch of episodes, and how far they may move a choice's probability.
_STEPS, _CLIP = 12, 0.2


class _Batch:
    def __init__(self, parts: list[Examples]) -> None:
        joined = (torch.from_numpy(np.concatenate(each)) for each in zip(*parts, strict=True))
        self.rows, counts, taken, self.advantages, self.effects = joined
        self._choice = torch.arange(len(counts)).repeat_interleave(counts)
        self._taken = counts.cumsum(0) - counts + taken

    def judge(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The log-probability of each choice as made, the mean entropy, and all probabilities."""
        scores, empty = scores[:, 0], torch.zeros(len(self._taken))
        highest = empty.scatter_reduce(0, self._choice, scores.detach(), "amax", include_self=False)
        scores = scores - highest[self._choice]
        logs = scores - empty.index_add(0, self._choice, scores.exp()).log()[self._choice]
        return logs[self._taken], -(logs.exp() * logs).sum() / len(self._taken), logs.exp()


def _batches(episodes: list[dict[str, Examples]]) -> dict[str, _Batch]:
    kinds = sorted({kind for each in episodes for kind in each})
    return {kind: _Batch([each[kind] for each in episodes if kind in each]) for kind in kinds}


class MlfRlLearner(Learner):
    kind, demonstrations, episodes = "mlf-rl", 6, 2
    demonstrate = staticmethod(task_episodes.demonstrate)
    play = staticmethod(task_episodes.play)

    def __init__(self) -> None:
        super().__init__(rate=0.01)

    def imitate(self, demonstrations: list[dict[str, Examples]]) -> None:
        optimizer = torch.optim.Adam(self.networks.parameters(), _IMITATION_RATE)
        for kind, batch in _batches(demonstrations).items():
            for _ in range(_IMITATION_STEPS):
                logs, entropy, _ = batch.judge(self.networks[kind](batch.rows))
                self.descend(-logs.mean() - _IMITATION_ENTROPY * entropy, optimizer)

    def improve(self, episodes: list[dict[str, Examples]]) -> None:
        for kind, batch in _batches(episodes).items():
            before = None
            for _ in range(_STEPS):
                logs, entropy, chances = batch.judge(self.networks[kind](batch.rows))
                before = logs.detach() if before is None else before
                ratio = (logs - before).exp()
                gains = (r * batch.advantages for r in (ratio, ratio.clamp(1 - _CLIP, 1 + _CLIP)))
                known = chances @ batch.effects / len(logs)
                self.descend(-torch.minimum(*gains).mean() - known - _ENTROPY * entropy)
