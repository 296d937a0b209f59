"""What a model takes and gives, in the terms of the Open Inference Protocol."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Array = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
#: In a shape, a length that may vary.
ANY = -1


class Tensor(Struct, frozen=True):
    name: str
    datatype: str
    shape: tuple[int, ...]

    @property
    def has_items(self) -> bool:
        return self.shape[:1] == (ANY,)


class Signature(Struct, frozen=True):
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    #: Whether an item's result depends on that item alone, so that queries can be cut and joined.
    splits: bool

    def size(self, inputs: Sequence[Array]) -> int:
        pairs = zip(self.inputs, inputs, strict=True)
        return max((len(array) for tensor, array in pairs if tensor.has_items), default=1)

    def resized(self, inputs: Sequence[Array], size: int) -> list[Array]:
        """The inputs with their items repeated or cut off to `size`."""
        return [
            repeated(array, size) if tensor.has_items else array
            for tensor, array in zip(self.inputs, inputs, strict=True)
        ]


def repeated(array: Array, size: int) -> Array:
    """A copy with its items repeated or cut off to `size`."""
    return array[np.arange(size) % len(array)]


def raw(array: Array) -> memoryview:
    """The array's bytes, without a copy if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
