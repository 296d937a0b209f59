"""Files of trained weights, shipped or a user's own. They are safetensors, never pickles."""

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np
import safetensors.numpy

from mlsched.errors import BadInput
from mlsched.learn.policies import FEATURE_VERSION
from mlsched.learn.policies.agent import Floats
from mlsched.learn.policies.model import TrainedModel, shapes
from mlsched.model import wording
from mlsched.spec.documents import read_model


def load(path: Path, kind: str) -> TrainedModel:
    return parse(read_model(path), kind, str(path))


@cache
def shipped(kind: str) -> TrainedModel:
    path = Path(__file__).with_name(f"{kind}.safetensors")
    return parse(read_model(path), kind, str(path), "shipped")


def describe(data: bytes) -> dict[str, str]:
    """The metadata of a file that is known to be safetensors."""
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return dict(header.get("__metadata__") or {})


def parse(data: bytes, kind: str, source: str, origin: str = "trained") -> TrainedModel:
    try:
        tensors, about = safetensors.numpy.load(data), describe(data)
    except Exception as error:
        raise BadInput(f"{source} is damaged, or not a safetensors file: {error}") from None
    if (found := about.get("kind")) != kind:
        what = f"a model for {wording.excerpt(found)}" if found else "no model of mlsched"
        raise BadInput(f"{source} is {what}, and one for {kind} is needed")
    if (version := about.get("feature_version")) != str(FEATURE_VERSION):
        raise BadInput(
            f"{source} has features of version {wording.excerpt(version)}, and this mlsched has "
            f"version {FEATURE_VERSION}; train it again with `mlsched policy train {kind}`"
        )
    if {name: tensor.shape for name, tensor in tensors.items()} != shapes(kind):
        raise BadInput(f"{source} does not hold the tensors of a model for {kind}")
    sound = all(t.dtype == np.float32 and np.isfinite(t).all() for t in tensors.values())
    if not sound or (digest := _digest(tensors)) != about.get("sha256"):
        raise BadInput(f"{source} is damaged: its weights are not those that were saved")
    return TrainedModel(kind, tensors, f"{kind} {digest[:8]} ({origin})")


def dump(model: TrainedModel, command: str) -> bytes:
    about = {"kind": model.kind, "feature_version": str(FEATURE_VERSION), "command": command}
    return safetensors.numpy.save(model.tensors, about | {"sha256": _digest(model.tensors)})


def _digest(tensors: Mapping[str, Floats]) -> str:
    return hashlib.sha256(b"".join(tensors[name].tobytes() for name in sorted(tensors))).hexdigest()
