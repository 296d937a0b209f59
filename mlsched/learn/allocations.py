"""Sampling allocations from DL2's actor, step by step, in many recorded rounds at once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from mlsched.learn.policies.sizing_state import STEPS
from mlsched.learn.size_episodes import WINDOW, Round


class Sampled(NamedTuple):
    #: By round, sample and job: the size that it ends with.
    sizes: Tensor
    #: By round and sample, summed over the steps.
    log_chance: Tensor
    entropy: Tensor


def log_chances(scores: Tensor, legal: Tensor) -> Tensor:
    """From the scores of each job's steps: those of stopping, which scores 0, and of each step."""
    return functional.pad(scores.masked_fill(~legal, -1e9).flatten(-2), (1, 0)).log_softmax(-1)


class Rounds:
    """The sizes of all their jobs in one table. Size 0 pads rounds that have fewer jobs."""

    def __init__(self, rounds: Sequence[Round]) -> None:
        offsets = np.cumsum([1, *(len(each.rows) for each in rounds)])

        def joined(arrays: Sequence[np.ndarray], padding: int) -> Tensor:
            first = np.full_like(arrays[0][:1], padding)
            return torch.from_numpy(np.concatenate([first, *arrays]))

        pairs = list(zip(rounds, offsets, strict=False))
        self.rows = joined([each.rows for each in rounds], 0)
        #: Each size's job, as an index into `about` laid flat; -1 where the job is paused.
        self.jobs = joined(
            [np.where(e.jobs < 0, -1, e.jobs + n * WINDOW) for n, e in enumerate(rounds)], -1
        )
        self.about = torch.from_numpy(np.stack([each.about for each in rounds]))
        self._needs = joined([each.needs for each in rounds], 0)
        self._after = joined([np.where(e.after < 0, 0, e.after + offset) for e, offset in pairs], 0)
        self._spare = torch.from_numpy(np.stack([each.spare for each in rounds]))
        firsts = [torch.from_numpy(each.first + offset) for each, offset in pairs]
        self._first = pad_sequence(firsts, batch_first=True)

    def sample(self, scores: Tensor, hopes: Tensor, count: int) -> Sampled:
        """As in a real pass, a job ends with the most hopeful size on its path."""
        with torch.no_grad():
            hopes = hopes.masked_fill(self.jobs < 0, -math.inf)
            more = self._needs[self._after] - self._needs[:, None]
            at = best = self._first[:, None].repeat(1, count, 1)
            spare = self._spare[:, None].repeat(1, count, 1)
            going, steps = torch.ones(at.shape[:2], dtype=torch.bool), []
            while going.any():
                fits = (more[at] <= spare[:, :, None, None]).all(dim=-1)
                legal = fits & (self._after[at] > 0) & going[:, :, None, None]
                chances = log_chances(scores[at], legal)
                taken = (chances - (-torch.rand_like(chances).log()).log()).argmax(-1, keepdim=True)
                steps.append((at, legal, taken))
                going = taken[..., 0] > 0
                job, step = (taken - 1).clamp(min=0) // len(STEPS), (taken - 1) % len(STEPS)
                before = at.gather(2, job)
                after = torch.where(taken > 0, self._after[before, step], before)
                spare = spare - (self._needs[after] - self._needs[before])[:, :, 0]
                at = at.scatter(2, job, after)
                best = torch.where(hopes[at] > hopes[best], at, best)
        at, legal, taken = map(torch.stack, zip(*steps, strict=True))
        chances = log_chances(functional.embedding(at, scores), legal)
        entropy = -(chances.exp() * chances).sum(dim=(0, 3))
        return Sampled(best, chances.gather(3, taken).sum(dim=(0, 3)), entropy)
