"""Describing an operator's call in one form, whether from a graph's node or from real tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from mlsched.serving.estimating.work import Call, Operand


def operand(
    tensor: torch.Tensor, length: Callable[[Any], int] = int, is_weight: bool = False
) -> Operand:
    """Describe a tensor. `length` turns a size or stride, which may be symbolic, into a number."""
    shape, run = tuple(map(length, tensor.shape)), 1
    for size, stride in zip(reversed(shape), reversed(tensor.stride()), strict=True):
        if size != 1 and length(stride) != run:
            break
        run *= size
    return Operand(shape, tensor.element_size(), max(1, run), is_weight)


def name_of(operator: Any) -> str:
    name = str(getattr(operator, "__name__", operator)).partition(".")[0]
    space = getattr(operator, "namespace", "aten")
    return name if space == "aten" else f"{space}::{name}"


def is_pointwise(operator: Any) -> bool:
    return torch.Tag.pointwise in getattr(operator, "tags", ())


def named_arguments(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    schema = operator._schema.arguments if isinstance(operator, torch._ops.OpOverload) else ()
    names = [each.name for each in schema] or map(str, range(len(args)))
    defaults = {each.name: each.default_value for each in schema}
    return defaults | dict(zip(names, args, strict=False)) | dict(kwargs)


def flat(value: Any) -> list[Any]:
    is_list = isinstance(value, list | tuple) and not isinstance(value, Operand)
    return [leaf for each in value for leaf in flat(each)] if is_list else [value]


def call(name: str, args: Mapping[str, Any], result: Any, convert: Callable[[Any], Any]) -> Call:
    """Build a Call. `convert` turns whatever stands for a tensor into an Operand."""
    converted = {
        key: list(map(convert, value)) if isinstance(value, list | tuple) else convert(value)
        for key, value in args.items()
    }
    inputs = [each for each in flat(list(converted.values())) if isinstance(each, Operand)]
    outputs = [each for each in map(convert, flat(result)) if isinstance(each, Operand)]
    return Call(name, converted, inputs, outputs)
