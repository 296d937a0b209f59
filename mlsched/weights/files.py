"""Files of trained weights, shipped or a user's own. They are safetensors, never pickles."""

import hashlib
import json
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from mlsched.errors import BadInput
from mlsched.model import wording
from mlsched.policies.learned import FEATURE_VERSION

if TYPE_CHECKING:
    from mlsched.policies.learned.agent import Floats
    from mlsched.policies.learned.model import Model

MAX_BYTES = 1 << 20
# NumPy is first imported below. The networks are small, and more threads would only spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def load(path: Path, kind: str) -> "Model":
    return parse(read(path), kind, str(path))


@cache
def shipped(kind: str) -> "Model":
    path = Path(__file__).with_name(f"{kind}.safetensors")
    return parse(read(path), kind, str(path), "shipped")


def read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read the model {path}: {error.strerror}") from None
    if not data:
        raise BadInput(f"the model {path} is empty")
    if len(data) > MAX_BYTES:
        raise BadInput(f"{path} is no model of mlsched: it is larger than {MAX_BYTES >> 20}M")
    return data


def describe(data: bytes) -> dict[str, str]:
    """The metadata of a file that is known to be safetensors."""
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return dict(header.get("__metadata__") or {})


def parse(data: bytes, kind: str, source: str, origin: str = "trained") -> "Model":
    import numpy as np
    import safetensors.numpy

    from mlsched.policies.learned.model import Model, shapes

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
    return Model(kind, tensors, f"{kind} {digest[:8]} ({origin})")


def dump(model: "Model", command: str) -> bytes:
    import safetensors.numpy

    about = {"kind": model.kind, "feature_version": str(FEATURE_VERSION), "command": command}
    return safetensors.numpy.save(model.tensors, about | {"sha256": _digest(model.tensors)})


def _digest(tensors: Mapping[str, "Floats"]) -> str:
    return hashlib.sha256(b"".join(tensors[name].tobytes() for name in sorted(tensors))).hexdigest()
