"""The networks in PyTorch, and what every learner does with them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mlsched.learn.episodes import EpisodeSource
from mlsched.learn.policies.model import CLIP, HIDDEN, NETWORKS, TrainedModel


class Scorer(nn.Module):
    """A network that scores one candidate at a time, so it takes any number of candidates."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(inputs, HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.last, self.straight = nn.Linear(HIDDEN, outputs), nn.Linear(inputs, outputs)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.straight.weight)

    def forward(self, rows: Tensor) -> Tensor:
        rows = rows.clamp(-CLIP, CLIP)
        scores: Tensor = self.last(self.second(self.first(rows).relu()).relu()) + self.straight(
            rows
        )
        return scores


class Learner(ABC):
    kind: ClassVar[str]
    #: Episodes to imitate, and to play in each iteration.
    demonstrations: ClassVar[int]
    episodes: ClassVar[int]
    #: These run in rollout workers, with a source, an episode's number, and a teacher or a model.
    demonstrate: ClassVar["staticmethod[[EpisodeSource, int, str], Any]"]
    play: ClassVar["staticmethod[[EpisodeSource, int, TrainedModel], Any]"]

    def __init__(self, rate: float, **others: Scorer) -> None:
        own = {name: Scorer(*shape) for name, shape in NETWORKS[self.kind].items()}
        self.networks = nn.ModuleDict(own | others)
        self._rate = rate
        self.optimizer = torch.optim.Adam(self.networks.parameters(), rate)

    @abstractmethod
    def imitate(self, demonstrations: list[Any]) -> None: ...

    @abstractmethod
    def improve(self, episodes: list[Any]) -> None: ...

    def descend(self, loss: Tensor, optimizer: torch.optim.Optimizer | None = None) -> None:
        self.networks.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        nn.utils.clip_grad_norm_(self.networks.parameters(), 1.0)
        (optimizer or self.optimizer).step()

    def slow_down(self, done: float) -> None:
        self.optimizer.param_groups[0]["lr"] = self._rate * (1 - 0.9 * done)

    def model(self) -> TrainedModel:
        tensors = self.networks.state_dict().items()
        own = {n: t.numpy().copy() for n, t in tensors if n.split(".")[0] in NETWORKS[self.kind]}
        return TrainedModel(self.kind, own)

    def start_from(self, model: TrainedModel) -> None:
        tensors = {name: torch.tensor(tensor) for name, tensor in model.tensors.items()}
        self.networks.load_state_dict(tensors, strict=False)

    def state(self) -> dict[str, Tensor]:
        found = {f"network/{name}": each for name, each in self.networks.state_dict().items()}
        for index, moments in self.optimizer.state_dict()["state"].items():
            found |= {f"moment/{index}/{name}": each for name, each in moments.items()}
        return found

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.networks.load_state_dict(under("network", state))
        saved = self.optimizer.state_dict()
        for path, tensor in under("moment", state).items():
            index, name = path.split("/")
            saved["state"].setdefault(int(index), {})[name] = tensor
        self.optimizer.load_state_dict(saved)


def under(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {n.removeprefix(f"{prefix}/"): t for n, t in state.items() if n.startswith(f"{prefix}/")}
