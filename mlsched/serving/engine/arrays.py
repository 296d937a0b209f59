"""A model's inputs and outputs as arrays: converting, varying and comparing them."""

from typing import Any

import numpy as np
import torch

from mlsched.errors import BadInput
from mlsched.serving.signature import BYTES, DATATYPES, Array


def is_strings(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], str | bytes)


def is_input(value: object) -> bool:
    return isinstance(value, torch.Tensor) or is_strings(value)


def _is_numbers(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return first is not None and (isinstance(first, int | float) or _is_numbers(first))


def is_output(value: object) -> bool:
    return is_input(value) or isinstance(value, np.ndarray) or _is_numbers(value)


def to_array(value: Any) -> Array:
    """Convert to NumPy. That has no bfloat16, so such tensors become FP32."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
        value = value.reshape(-1).tolist()
    if is_strings(value):
        return np.array([v.encode() if isinstance(v, str) else bytes(v) for v in value], BYTES)
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype is torch.bfloat16 else value).detach().cpu().numpy()
    if (array := np.asarray(value)).dtype not in DATATYPES or array.dtype == BYTES:
        raise BadInput(f"tensors of type {array.dtype} cannot be served")
    return array


def like(array: Array, example: Any, device: str) -> Any:
    """The array as the kind of value that the example is."""
    if not is_strings(example):
        return torch.from_numpy(array).to(device, example.dtype)
    return [each.decode() for each in array] if isinstance(example[0], str) else array.tolist()


def varied(array: Array) -> Array:
    """Make the items differ, in place. Identical items would hide a mean over the batch."""
    if array.dtype == BYTES:  # words after a file's end are ignored, or make it fail the check
        array[:] = [each + b" and more" * number for number, each in enumerate(array)]
    elif array.dtype.kind == "f":
        array += np.random.default_rng(0).uniform(0, 0.5, array.shape).astype(array.dtype)
    elif array.dtype.kind != "b":
        array[1::2] = array[1::2] // 2 if array.any() else 1
    return array
