"""A model's inputs and outputs as arrays: converting, varying and comparing them."""

import numpy as np
import torch

from mlsched.errors import BadInput
from mlsched.serving.signature import DATATYPES, Array


def to_array(tensor: torch.Tensor) -> Array:
    """Convert to NumPy. That has no bfloat16, so such tensors become FP32."""
    wide = tensor.float() if tensor.dtype is torch.bfloat16 else tensor
    array = wide.detach().cpu().numpy()
    if array.dtype not in DATATYPES:
        raise BadInput(f"tensors of type {tensor.dtype} cannot be served")
    return array


def varied(array: Array) -> Array:
    """Make the items differ, in place. Identical items would hide a mean over the batch."""
    if array.dtype.kind == "f":
        array += np.random.default_rng(0).uniform(0, 0.5, array.shape).astype(array.dtype)
    elif array.dtype.kind != "b":
        array[1::2] = array[1::2] // 2 if array.any() else 1
    return array


def is_within(one: Array, other: Array, tolerance: float, least_scale: float = 0) -> bool:
    """Compare floats within `tolerance` times the largest value of `one`; other types exactly."""
    if one.shape != other.shape or one.dtype.kind != "f":
        return np.array_equal(one, other)
    scale = float(np.abs(one[np.isfinite(one)]).max(initial=least_scale))
    return np.allclose(one, other, rtol=0, atol=tolerance * scale, equal_nan=True)
