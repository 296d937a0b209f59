"""Fitting one network to examples. `predict.network` runs the same layers without torch."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mlsched.learn.forecasts.examples import Example
from mlsched.scheduling.predict.features import MOST_PEERS

_BATCH = 512
_PEER_WIDTH, _WIDTH = 32, 96


class Examples(NamedTuple):
    own: Tensor
    #: Padded with zeros, where `present` is 0.
    peers: Tensor
    present: Tensor
    outcomes: Tensor

    @classmethod
    def of(cls, examples: Iterable[Example]) -> "Examples":
        found = list(examples)
        width = next(len(each.peers[0]) for each, _ in found if len(each.peers))
        peers = np.zeros((len(found), MOST_PEERS, width), np.float16)
        present = np.zeros((len(found), MOST_PEERS, 1), np.float16)
        for index, (each, _) in enumerate(found):
            if len(each.peers):
                peers[index, : len(each.peers)], present[index, : len(each.peers)] = each.peers, 1
        own = np.array([each.own for each, _ in found], np.float16)
        outcomes = np.array([outcome for _, outcome in found], np.float16)
        return cls(*map(torch.from_numpy, (own, peers, present, outcomes)))

    @classmethod
    def joined(cls, parts: Iterable["Examples"]) -> "Examples":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def batch(self, size: int) -> "Examples":
        rows = torch.randint(len(self.own), (size,))
        return Examples(*(each[rows].float() for each in self))


class Network(nn.Module):
    """Each peer is encoded alone. Their weighted mean and their maximum join the run's features."""

    def __init__(self, like: Examples) -> None:
        super().__init__()
        self.peer_in = nn.Linear(like.peers.shape[2], _PEER_WIDTH)
        self.peer_out = nn.Linear(_PEER_WIDTH, _PEER_WIDTH + 1)
        self.first = nn.Linear(like.own.shape[1] + 2 * _PEER_WIDTH, _WIDTH)
        self.second = nn.Linear(_WIDTH, _WIDTH)
        self.out = nn.Linear(_WIDTH, like.outcomes.shape[1])

    def forward(self, batch: Examples) -> Tensor:
        encoded = self.peer_out(self.peer_in(batch.peers).relu())
        peers = encoded[..., 1:].relu() * batch.present
        weights = encoded[..., :1].clamp(-8, 8).exp() * batch.present
        mean = (weights * peers).sum(1) / (weights.sum(1) + 1)
        hidden = self.first(torch.cat([batch.own, mean, peers.amax(1)], 1)).relu()
        logits: Tensor = self.out(hidden + self.second(hidden).relu())
        return logits


def fit(
    network: Network,
    mixture: Sequence[tuple[Examples, float]],
    emphasis: Sequence[float],
    steps: int,
    rate: float,
) -> None:
    """Each batch takes its share from each of `mixture`. `emphasis` weighs the outputs."""
    optimiser = torch.optim.AdamW(network.parameters(), rate, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, steps, pct_start=0.1)
    weights = torch.tensor(emphasis)
    for _ in range(steps):
        batch = Examples.joined(part.batch(round(share * _BATCH)) for part, share in mixture)
        loss = functional.binary_cross_entropy_with_logits(network(batch), batch.outcomes, weights)
        optimiser.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimiser.step()
        schedule.step()
