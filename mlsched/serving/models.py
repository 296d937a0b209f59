"""The eight recommendation models of DeepRecSys, with the paper's dimensions and random weights.

Each takes `sparse`, the ids to look up as [items, tables, lookups], and some also `dense`. An id
is taken modulo its table's rows, as hashed features are.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from mlsched.errors import BadInput
from mlsched.model import values
from mlsched.serving.catalogue import BUILT_IN, DEFAULT_SCALE, built_in_name

__all__ = ["build"]

EXAMPLE_ITEMS = 1024
_MANY_TABLES = [500_000] * 41 + [5_000_000] * 2


def _mlp(*widths: int, last: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1], last())


class _Tables(nn.Module):
    """Embedding tables of one width, in one tensor. Each sums the rows that are looked up."""

    rows: Tensor
    starts: Tensor

    def __init__(self, rows: Sequence[int], width: int, lookups: int, scale: float) -> None:
        super().__init__()
        self.shape = len(rows), lookups
        counts = torch.tensor([max(1, round(count * scale)) for count in rows])
        self.register_buffer("rows", counts[:, None].int())
        self.register_buffer("starts", (counts.cumsum(0) - counts)[:, None].int())
        weight = torch.empty(int(counts.sum()), width).uniform_(-(lookups**-0.5), lookups**-0.5)
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, sparse: Tensor) -> Tensor:
        bags = (sparse % self.rows).add_(self.starts).flatten(0, 1)
        summed = nn.functional.embedding_bag(bags, self.weight, mode="sum")
        return summed.view(-1, self.shape[0], self.weight.shape[1])


class _Model(nn.Module):
    tables: _Tables
    dense_width = 0


class DLRM(_Model):
    def __init__(self, tables: _Tables, bottom: Sequence[int], top: Sequence[int]) -> None:
        super().__init__()
        self.tables, self.dense_width = tables, bottom[0]
        self.bottom, self.top = _mlp(*bottom), _mlp(*top, last=nn.Sigmoid)

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        features = torch.cat([self.bottom(dense), self.tables(sparse).flatten(1)], 1)
        scores: Tensor = self.top(features)
        return scores


class NCF(_Model):
    """The tables are those of the user and the item, for the factorisation and then the MLP."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.tables = _Tables([140_000, 28_000] * 2, 64, 1, scale)
        self.mlp, self.top = _mlp(128, 256, 256, 128, 64), _mlp(128, 64, last=nn.Sigmoid)

    def forward(self, sparse: Tensor) -> Tensor:
        found = self.tables(sparse)
        features = torch.cat([found[:, 0] * found[:, 1], self.mlp(found[:, 2:].flatten(1))], 1)
        scores: Tensor = self.top(features)
        return scores


class WideAndDeep(_Model):
    """Wide & Deep, with one head for each task."""

    dense_width = 512

    def __init__(
        self, tables: _Tables, trunk: Sequence[int], heads: Sequence[Sequence[int]]
    ) -> None:
        super().__init__()
        self.tables, self.trunk = tables, _mlp(*trunk)
        self.heads = nn.ModuleList(_mlp(*head, last=nn.Sigmoid) for head in heads)

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        shared = self.trunk(torch.cat([dense, self.tables(sparse).flatten(1)], 1))
        return torch.cat([head(shared) for head in self.heads], 1)


class _Interest(_Model):
    """The tables are those of the user's profile, each behaviour, the candidate and the context."""

    def __init__(self, tables: _Tables, summary_width: int) -> None:
        super().__init__()
        self.tables, self.top = tables, _mlp(96 + summary_width, 200, 80, 2, last=nn.Sigmoid)

    def summarise(self, behaviours: Tensor, candidate: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, sparse: Tensor) -> Tensor:
        found = self.tables(sparse)
        summary = self.summarise(found[:, 1:-2], found[:, -2])
        scores: Tensor = self.top(torch.cat([found[:, 0], summary, found[:, -2:].flatten(1)], 1))
        return scores


class DIN(_Interest):
    """Each behaviour has an attention unit of its own, 96-1-32. They are computed together."""

    def __init__(self, scale: float, behaviours: int = 250) -> None:
        rows = [1_000_000, *[100_000] * behaviours, 10_000_000, 10_000_000]
        super().__init__(_Tables(rows, 32, 3, scale), 32)
        self.inner = nn.Parameter(torch.randn(behaviours, 96) / 96**0.5)
        self.inner_bias = nn.Parameter(torch.zeros(behaviours))
        self.outer = nn.Parameter(torch.randn(behaviours, 32) / behaviours)
        self.outer_bias = nn.Parameter(torch.zeros(behaviours, 32))

    def summarise(self, behaviours: Tensor, candidate: Tensor) -> Tensor:
        candidates = candidate[:, None].expand_as(behaviours)
        features = torch.cat([behaviours, candidates, behaviours + candidates], 2)
        hidden = ((features * self.inner).sum(2) + self.inner_bias).relu()
        return (hidden[:, :, None] * self.outer + self.outer_bias).relu().sum(1)


class DIEN(_Interest):
    def __init__(self, scale: float) -> None:
        super().__init__(_Tables(_MANY_TABLES, 32, 1, scale), 64)
        self.interest = nn.GRU(32, 64, batch_first=True)
        self.attention = nn.Linear(64, 64)
        self.evolution = nn.GRU(64, 64, batch_first=True)

    def summarise(self, behaviours: Tensor, candidate: Tensor) -> Tensor:
        states = self.interest(behaviours)[0]
        last: Tensor = self.evolution(states + self.attention(states).softmax(2))[1][0]
        return last


_BUILDERS: dict[str, Callable[[float], _Model]] = {
    "dlrm-rmc1": lambda scale: DLRM(
        _Tables([4_000_000] * 8, 32, 80, scale), (128, 64, 32), (288, 256, 64, 1)
    ),
    "dlrm-rmc2": lambda scale: DLRM(
        _Tables([500_000] * 32, 64, 120, scale), (256, 128, 64), (2112, 128, 64, 1)
    ),
    "dlrm-rmc3": lambda scale: DLRM(
        _Tables([2_000_000] * 10, 32, 20, scale), (2560, 1024, 256, 32), (352, 512, 256, 1)
    ),
    "ncf": NCF,
    "wnd": lambda scale: WideAndDeep(
        _Tables([1_000_000] * 27, 32, 1, scale), (1376, 1024, 512), [(512, 256, 1)]
    ),
    "mt-wnd": lambda scale: WideAndDeep(
        _Tables(_MANY_TABLES, 32, 1, scale), (1888, 1024, 512), [(512, 256, 128)] * 2
    ),
    "din": DIN,
    "dien": DIEN,
}


def build(name: str, scale: float = DEFAULT_SCALE) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """The module that `mlsched serve NAME --scale SCALE` runs, and example inputs."""
    if not (known := built_in_name(name)):
        raise BadInput(f"unknown model {name!r}; {values.suggest(name, BUILT_IN)}")
    if not 0 < scale <= 1:
        raise BadInput(f"scale {scale}: expected a number above 0, and at most 1")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = _BUILDERS[known](scale).eval()
        sparse = torch.randint(2**31 - 1, (EXAMPLE_ITEMS, *model.tables.shape), dtype=torch.int32)
        dense = torch.randn(EXAMPLE_ITEMS, model.dense_width)
    return model, (dense, sparse) if model.dense_width else (sparse,)
