"""Trained networks, run with NumPy so that a scheduler needs no torch."""

from collections.abc import Mapping

import numpy as np

from mlsched.learn.policies import sizing_state, tasks
from mlsched.learn.policies.agent import Agent, Choice, Floats

HIDDEN = 32
#: By kind of model and network: how many features go in, and how many scores come out.
NETWORKS = {
    "mlf-rl": {name: (len(features), 1) for name, features in tasks.FEATURES.items()},
    "dl2": {"actor": (len(sizing_state.FEATURES), len(sizing_state.STEPS))},
}
#: Features are mostly within a few units of zero. A wild one must not drown the others.
CLIP = 20.0


def shapes(kind: str) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor. A network has two hidden layers and a linear skip connection."""
    found: dict[str, tuple[int, ...]] = {}
    for name, (inputs, outputs) in NETWORKS[kind].items():
        layers = {"first": (HIDDEN, inputs), "second": (HIDDEN, HIDDEN), "last": (outputs, HIDDEN)}
        for layer, shape in {**layers, "straight": (outputs, inputs)}.items():
            found |= {f"{name}.{layer}.weight": shape, f"{name}.{layer}.bias": shape[:1]}
    return found


class TrainedModel(Agent):
    """An agent that always takes the candidate with the highest score."""

    def __init__(self, kind: str, tensors: Mapping[str, Floats], label: str = "a learner") -> None:
        self.kind, self.tensors, self.label = kind, dict(tensors), label
        self._layers = {
            name: [
                (tensors[f"{name}.{layer}.weight"].T.copy(), tensors[f"{name}.{layer}.bias"])
                for layer in ("first", "second", "last", "straight")
            ]
            for name in NETWORKS[kind]
        }

    def scores(self, network: str, rows: Floats) -> Floats:
        first, second, last, straight = self._layers[network]
        rows = rows.clip(-CLIP, CLIP)
        hidden = np.maximum(rows @ first[0] + first[1], 0)
        hidden = np.maximum(hidden @ second[0] + second[1], 0)
        scores: Floats = hidden @ last[0] + rows @ straight[0] + (last[1] + straight[1])
        return scores

    def choose(self, choice: Choice) -> int:
        return int(self.scores(choice.kind, choice.rows).argmax())

    def allocate(self, state: sizing_state.SizingState) -> None:
        state.auction(self.scores("actor", state.rows))
