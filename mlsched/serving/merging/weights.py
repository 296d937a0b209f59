"""Finding the weights that models have in common."""

import operator
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import reduce

import torch
from torch import Tensor

from mlsched.serving.engine import programs
from mlsched.serving.engine.model import Model

#: Weights that differ by no more than this count as equal, as in Usher.
TOLERANCE = 1e-7
#: Models are kin if they share this much of the smaller one's weights.
LEAST_OVERLAP = 0.4
_SAMPLES = 32
#: By shape and type, the size and a few values of each tensor.
Sketch = dict[Hashable, list[tuple[int, Tensor]]]


def tensors_of(model: Model) -> list[Tensor]:
    found = list(programs.weights(model.program).values()) if model.program else []
    if isinstance(model.module, torch.nn.Module):
        found += [*model.module.parameters(), *model.module.buffers()]
    return [tensor for tensor in found if tensor.layout is torch.strided and tensor.numel()]


def identity(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _sample(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1)[:: max(1, tensor.numel() // _SAMPLES) | 1].clone()


def _is_alike(one: Tensor, other: Tensor) -> bool:
    if not one.is_floating_point():
        return torch.equal(one, other)
    return torch.equal(one, other) or torch.allclose(one, other, rtol=0, atol=TOLERANCE)


def sketch(model: Model) -> Sketch:
    found: Sketch = defaultdict(list)
    for tensor in {identity(tensor): tensor for tensor in tensors_of(model)}.values():
        found[tensor.shape, tensor.dtype].append((tensor.nbytes, _sample(tensor)))
    return dict(found)


def fingerprint(own: Sketch) -> list[float]:
    return [float(sample.double().sum()) for each in own.values() for _, sample in each]


def _overlap(one: Sketch, other: Sketch) -> float:
    """The share of the first one's bytes that the other has too."""
    sizes = [
        (size, any(_is_alike(sample, theirs) for _, theirs in other.get(form, ())))
        for form, own in one.items()
        for size, sample in own
    ]
    return sum(size for size, is_shared in sizes if is_shared) / max(1, sum(n for n, _ in sizes))


def kin(sketches: Mapping[str, Sketch]) -> dict[str, str]:
    """Map each model to the first one that it shares enough weights with, which may be itself."""
    firsts: dict[str, str] = {}
    for name, own in sketches.items():
        alike = (
            first
            for first in dict.fromkeys(firsts.values())
            if max(_overlap(own, sketches[first]), _overlap(sketches[first], own)) >= LEAST_OVERLAP
        )
        firsts[name] = next(alike, name)
    return firsts


def checksums(model: Model) -> Counter[tuple[int, int]]:
    """How many weights it has of each size in bytes and checksum. Buffers may be state."""
    module = model.module
    own = module.parameters() if isinstance(module, torch.nn.Module) else ()
    contents = (
        tensor.detach().reshape(-1).view(torch.uint8).numpy()
        for tensor in own
        if tensor.layout is torch.strided and tensor.numel()
    )
    return Counter((each.nbytes, zlib.crc32(each.data)) for each in contents)


def common_bytes(models: Iterable[Counter[tuple[int, int]]]) -> int:
    """The size of the weights that all these have, bit for bit."""
    return sum(size for size, _ in reduce(operator.and_, models).elements())


def twins(models: Sequence[Sequence[Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """Pair each tensor with an equal one of an earlier model, whatever their names."""
    known: defaultdict[Hashable, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    pairs = []
    for tensors in models:
        new = []
        for tensor in tensors:
            form, sample = (tensor.shape, tensor.stride(), tensor.dtype), _sample(tensor)
            alike = (t for few, t in known[form] if _is_alike(few, sample) and _is_alike(t, tensor))
            if (twin := next(alike, None)) is None:
                new.append((form, sample, tensor))
            else:
                pairs.append((tensor, twin))
        for form, sample, tensor in new:
            known[form].append((sample, tensor))
    return pairs
