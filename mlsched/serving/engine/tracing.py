"""A model's operator graph, with the number of items left open where the model allows."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils import _pytree as pytree

from mlsched.errors import BadInput
from mlsched.serving.engine.model import Model
from mlsched.serving.engine.sources import describe

#: Export would take a size of 1 for a constant.
_TRACED_ITEMS = 3


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self.function = function

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        return self.function(*args, **kwargs)


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def example_items(model: Model) -> int:
    return max((len(t) for t in _tensors((model.args, model.kwargs)) if t.dim()), default=1)


def trace(model: Model, items: int | None = None) -> ExportedProgram:
    """Export for exactly `items` items, or else for any number if the model allows that."""
    model = model.network or model
    if model.program:
        return model.program
    size, wanted = example_items(model), items or _TRACED_ITEMS
    if not size:
        raise BadInput("the example inputs must hold tensors, and no empty one")
    shapes: Any = ShapesCollection()  # type: ignore[no-untyped-call]

    def resize(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape[:1] == (size,):
            tensor = tensor[torch.arange(wanted) % size]
            shapes[tensor] = {0: Dim.STATIC if items else Dim.AUTO}
        return tensor.to(model.device)

    inputs = pytree.tree_map_only(torch.Tensor, resize, (model.args, model.kwargs))
    logging.disable(logging.CRITICAL)  # export logs pages that only repeat the error
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            return torch.export.export(_Function(model.module), inputs, dynamic_shapes=shapes)
    except Exception as error:
        raise BadInput(f"torch.export cannot trace it: {describe(error)}") from None
    finally:
        logging.disable(logging.NOTSET)
