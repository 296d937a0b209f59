"""A loaded model, with what is known of its inputs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from mlsched.serving.catalogue import MAX_SIZE
from mlsched.serving.engine.arrays import is_strings


class Model(NamedTuple):
    module: Callable[..., object]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: The shapes of the input tensors, if it is known which lengths may vary.
    shapes: list[tuple[int, ...]] | None = None
    #: The fewest and the most items that it takes in one call.
    bounds: tuple[int, int] = (1, MAX_SIZE)
    program: ExportedProgram | None = None
    device: str = "cpu"
    #: Its tokenizer as JSON, and the tokens in each of the example's items.
    tokenizer: str = ""
    item_size: int = 1
    #: The part that takes and gives only tensors, if there is processing around it.
    network: "Model | None" = None


def as_arguments(inputs: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    is_several = isinstance(inputs, tuple | list) and not is_strings(inputs)
    return tuple(inputs) if is_several else (inputs,), {}  # type: ignore[arg-type]


class Pipeline(torch.nn.Module):
    """A network between its pre-processing and its post-processing."""

    def __init__(
        self,
        before: Callable[..., object],
        network: Callable[..., object],
        after: Callable[[Any], object],
        device: str,
    ) -> None:
        super().__init__()
        self.before, self.network, self.after, self._device = before, network, after, device

    def prepare(self, *args: Any, **kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        prepared = as_arguments(self.before(*args, **kwargs))
        return tuple(pytree.tree_map_only(torch.Tensor, lambda t: t.to(self._device), prepared))

    def forward(self, *args: Any, **kwargs: Any) -> object:
        args, kwargs = self.prepare(*args, **kwargs)
        return self.after(self.network(*args, **kwargs))


def with_processing(pipeline: Pipeline, example: object, device: str) -> Model:
    args, kwargs = as_arguments(example)
    network = Model(pipeline.network, *pipeline.prepare(*args, **kwargs), device=device)
    return Model(pipeline, args, kwargs, device=device, network=network)
