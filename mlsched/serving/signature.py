"""What a model takes and gives, in the terms of the Open Inference Protocol."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlsched.serving.catalogue import MAX_SIZE

Array = NDArray[Any]

#: Each element of such an array is a `bytes`: a text in UTF-8, or a file.
BYTES = np.dtype(object)
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    "BYTES": BYTES,
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
#: In a shape, a length that may vary.
ANY = -1
#: By how much outputs may differ through the order of sums alone, as a share of the largest.
ROUNDING = 1e-4
_LENGTH = struct.Struct("<I")


@dataclass(frozen=True)
class Tensor:
    name: str
    datatype: str
    shape: tuple[int, ...]

    @property
    def has_items(self) -> bool:
        return self.shape[:1] == (ANY,)


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    #: Whether an item's result depends on that item alone, so that queries can be cut and joined.
    splits: bool
    #: The size of each of the example's items: 1, unless sizes are counted in tokens.
    item_size: int = 1

    @property
    def usual_max_size(self) -> int:
        return MAX_SIZE if self.item_size > 1 else 1024

    def items(self, inputs: Sequence[Array]) -> int:
        pairs = zip(self.inputs, inputs, strict=True)
        return max((len(array) for tensor, array in pairs if tensor.has_items), default=1)

    def items_for(self, size: int) -> int:
        """How many of the example's items make a query of about this size."""
        return max(1, size // self.item_size)

    def resized(self, inputs: Sequence[Array], items: int) -> list[Array]:
        """The inputs with their items repeated or cut off to that many."""
        return [
            repeated(array, items) if tensor.has_items else array
            for tensor, array in zip(self.inputs, inputs, strict=True)
        ]


def repeated(array: Array, items: int) -> Array:
    """A copy with its items repeated or cut off to that many."""
    return array[np.arange(items) % len(array)]


def raw(array: Array) -> memoryview:
    """The array in the protocol's binary form. Contiguous numbers are not copied."""
    if array.dtype == BYTES:
        return memoryview(b"".join(_LENGTH.pack(len(each)) + each for each in array.flat))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def from_raw(data: memoryview, datatype: str, shape: Sequence[int]) -> Array:
    """The inverse of `raw`. Raises ValueError unless the data is just what the shape needs."""
    dtype, count = DTYPES[datatype], math.prod(shape)
    if dtype != BYTES:
        if len(data) != (need := count * dtype.itemsize):
            raise ValueError(f"a binary size of {len(data)} bytes, where its shape needs {need}")
        return np.frombuffer(data, dtype).reshape(shape)
    values: list[bytes] = []
    end = 0
    while len(values) < count and (start := end + _LENGTH.size) <= len(data):
        end = start + _LENGTH.unpack_from(data, end)[0]
        values.append(bytes(data[start:end]))
    if (len(values), end) != (count, len(data)):
        raise ValueError(f"its {len(data)} bytes are not {count} values, each after its length")
    return np.array(values, BYTES).reshape(shape)


def is_within(one: Array, other: Array, tolerance: float, least_scale: float = 0) -> bool:
    """Compare floats within `tolerance` times the largest value of `one`; other types exactly."""
    if one.shape != other.shape or one.dtype.kind != "f":
        return np.array_equal(one, other)
    scale = float(np.abs(one[np.isfinite(one)]).max(initial=least_scale))
    return np.allclose(one, other, rtol=0, atol=tolerance * scale, equal_nan=True)
