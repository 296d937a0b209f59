"""Running the small networks behind the stop rules. `mlsched.learn.forecasts` fits them."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from mlsched.scheduling.predict.features import Features

Floats = NDArray[np.float32]


class Ensemble:
    """Networks of one shape, stacked on the first axis. Their chances are averaged."""

    def __init__(self, tensors: Mapping[str, Floats]) -> None:
        self._tensors = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}

    def _layer(self, name: str, inputs: Floats) -> Floats:
        return inputs @ self._tensors[f"{name}.weight"] + self._tensors[f"{name}.bias"]

    def chances(self, features: Features) -> list[float]:
        members, size, _ = self._tensors["first.weight"].shape
        inputs, own = np.zeros((members, 1, size), np.float32), len(features.own)
        inputs[:, 0, :own] = features.own
        if len(features.peers):
            rows = features.peers.astype(np.float32)
            encoded = self._layer("peer_out", np.maximum(self._layer("peer_in", rows), 0))
            peers, weights = np.maximum(encoded[..., 1:], 0), np.exp(encoded[..., :1].clip(-8, 8))
            mean = (weights * peers).sum(1) / (weights.sum(1) + 1)
            inputs[:, 0, own:] = np.concatenate([mean, peers.max(1)], 1)
        hidden = np.maximum(self._layer("first", inputs), 0)
        logits = self._layer("out", hidden + np.maximum(self._layer("second", hidden), 0))
        chances: list[float] = (1 / (1 + np.exp(-logits[:, 0].clip(-30, 30)))).mean(0).tolist()
        return chances


@cache
def shipped(name: str) -> Ensemble:
    stored = files(__package__).joinpath(f"{name}.safetensors").read_bytes()
    return Ensemble(safetensors.numpy.load(stored))
