"""A model's inputs and outputs as arrays: converting, varying and comparing them."""

import numpy as np
import torch

from mlsched.errors import BadInput
from mlsched.serving.signature import DATATYPES, Array


def to_array(tensor: torch.Tensor) -> Array:
    """NumPy has no bfloat16, so that travels as FP32."""
    wide = tensor.float() if tensor.dtype is torch.bfloat16 else tensor
    array = wide.detach().cpu().numpy()
    if array.dtype not in DATATYPES:
        raise BadInput(f"tensors of type {tensor.dtype} cannot be served")
    return array


def varied(array: Array) -> Array:
    """Examples are often alike in every item, which would hide a mean over the batch."""
    if array.dtype.kind == "f":
        array += np.random.default_rng(0).uniform(0, 0.5, array.shape).astype(array.dtype)
    elif array.dtype.kind != "b":
        array[1::2] = array[1::2] // 2 if array.any() else 1
    return array


def is_within(one: Array, other: Array, tolerance: float, least_scale: float = 0) -> bool:
    """`tolerance` is relative to the largest value of the first. Only floats may differ."""
    if one.shape != other.shape or one.dtype.kind != "f":
        return np.array_equal(one, other)
    scale = float(np.abs(one[np.isfinite(one)]).max(initial=least_scale))
    return np.allclose(one, other, rtol=0, atol=tolerance * scale, equal_nan=True)
