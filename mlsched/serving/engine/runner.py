"""Running a model on arrays: finding its signature, timing it, and answering a gateway."""

import inspect
import re
import socket
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from mlsched.errors import BadInput
from mlsched.serving import wire
from mlsched.serving.engine.arrays import is_within, to_array, varied
from mlsched.serving.engine.sources import Model, describe
from mlsched.serving.latency import Profile, doublings
from mlsched.serving.signature import ANY, DATATYPES, Array, Signature, Tensor, repeated

#: Larger sizes are not timed once one takes this long.
_LONGEST_TIMED_SECONDS = 0.1


def _named(tree: object, default: str) -> dict[str, torch.Tensor]:
    """The tensors in nested tuples and dicts, by their keys."""
    named = {}
    for path, leaf in pytree.tree_flatten_with_path(tree)[0]:
        words = [re.sub(r"^[.\['\"]+|[\]'\"]+$", "", str(key)) for key in path]
        if isinstance(leaf, torch.Tensor):
            named["_".join([default] * (not words or words[0].isdecimal()) + words)] = leaf
    return named


def _named_inputs(model: Model) -> dict[str, torch.Tensor]:
    names: list[str] = []
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(getattr(model.module, "forward", model.module)).parameters
        names = [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names += [f"input_{index}" for index in range(len(names), len(model.args))]
    return _named(dict(zip(names, model.args, strict=False)) | model.kwargs, "input")


class Runner:
    def __init__(self, model: Model) -> None:
        self._module, self.device = model.module, model.device
        self._leaves, self._structure = pytree.tree_flatten((model.args, model.kwargs))
        self._places = [i for i, leaf in enumerate(self._leaves) if isinstance(leaf, torch.Tensor)]
        inputs = _named_inputs(model)
        self.example = [to_array(tensor) for tensor in inputs.values()]
        if not self.example or not all(array.size for array in self.example):
            raise BadInput("the example inputs must hold tensors, and no empty one")
        try:
            outputs = _named(self._call(self.example), "output")
        except Exception as error:
            raise BadInput(f"the model fails on its example inputs: {describe(error)}") from None
        if not outputs:
            raise BadInput("the model must return a tensor, or a tuple or dict of them")
        self._bounds, shapes = self._find_shapes(model)
        splits = self._bounds is not None
        is_loose = any(ANY in shape[splits:] for shape in shapes)
        self.signature = Signature(
            tuple(map(Tensor, inputs, (DATATYPES[a.dtype] for a in self.example), shapes)),
            tuple(_output(name, to_array(t), splits, is_loose) for name, t in outputs.items()),
            splits,
        )

    @property
    def own_clock(self) -> Callable[[], float]:
        """A clock for timing the model that other processes on the same core do not affect."""
        return time.process_time if self.device == "cpu" else time.perf_counter

    def tensors(self, inputs: Sequence[Array]) -> list[torch.Tensor]:
        return [
            torch.from_numpy(array).to(self.device, self._leaves[place].dtype)
            for place, array in zip(self._places, inputs, strict=True)
        ]

    def _call(self, inputs: Sequence[Array]) -> Any:
        leaves = list(self._leaves)
        for place, tensor in zip(self._places, self.tensors(inputs), strict=True):
            leaves[place] = tensor
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        with torch.inference_mode():
            return self._module(*args, **kwargs)

    def _run_whole(self, inputs: Sequence[Array]) -> list[Array]:
        result = self._call(inputs)
        leaves = [result] if isinstance(result, torch.Tensor) else pytree.tree_leaves(result)
        return [to_array(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def _run_within(self, inputs: Sequence[Array], low: int, high: int) -> list[Array]:
        """Run in calls of at most `high` items, each padded to `low` items with repeats."""
        size = len(inputs[0])
        if size > high:
            chunks = ([array[at : at + high] for array in inputs] for at in range(0, size, high))
            results = [self._run_within(chunk, low, high) for chunk in chunks]
            return [np.concatenate(parts) for parts in zip(*results, strict=True)]
        given = [repeated(array, low) for array in inputs] if size < low else inputs
        outputs = self._run_whole(given)
        if any(array.shape[:1] != (len(given[0]),) for array in outputs):
            raise ValueError("an output does not have one row for each item")
        return [array[:size] for array in outputs]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._run_within(inputs, *self._bounds) if self._bounds else self._run_whole(inputs)

    def _find_shapes(self, model: Model) -> tuple[tuple[int, int] | None, list[tuple[int, ...]]]:
        """The fewest and most items per call, or None if items interact; and the input shapes."""
        fixed = [array.shape for array in self.example]
        size = max((shape[0] for shape in fixed if shape), default=1)
        shapes = model.shapes or [(ANY, *s[1:]) if s[:1] == (size,) else s for s in fixed]
        if all(shape[:1] == (size,) for shape in fixed):
            low, high = model.bounds
            choices = (low, high), (max(2, low), high), (size, size)
            bounds = next(filter(self._runs_within, choices), None)
            if bounds and self._is_independent(*bounds):
                return bounds, [(ANY, *shape[1:]) for shape in shapes]
        return None, shapes

    def _items(self, size: int) -> list[Array]:
        return [repeated(array, size) for array in self.example]

    def _runs_within(self, bounds: tuple[int, int]) -> bool:
        try:
            for size in bounds[0], min(bounds[0] + 2, bounds[1]):
                self._call(self._items(size))
        except Exception:
            return False
        return True

    def _is_independent(self, low: int, high: int) -> bool:
        """Whether items give the same outputs in one batch as they do separately."""
        size = min(max(low, 5), high)
        inputs = [varied(array) for array in self._items(size)]
        try:
            together = self._run_within([array.copy() for array in inputs], low, high)
            cuts = [cut for cut in (slice(0, 1), slice(1, size)) if cut.start < cut.stop]
            apart = [self._run_within([a[cut] for a in inputs], low, high) for cut in cuts]
            return all(map(_is_close, together, map(np.concatenate, zip(*apart, strict=True))))
        except Exception:
            return False

    def measure(self, max_size: int, clock: Callable[[], float] = time.perf_counter) -> Profile:
        timed: dict[int, float] = {}
        for size in doublings(max_size):
            inputs, runs = self.signature.resized(self.example, size), []
            with suppress(Exception):  # a size that the model does not take
                for _ in range(3):
                    began = clock()
                    self.run(inputs)
                    runs.append(clock() - began)
                timed[size] = max([statistics.median(runs), *timed.values()])
            if timed.get(size, 0) > _LONGEST_TIMED_SECONDS:
                break
        if not timed:
            began = clock()
            self.run(self.example)
            timed[self.signature.size(self.example)] = clock() - began
        return Profile(tuple(timed), tuple(timed.values()))


def _output(name: str, example: Array, splits: bool, is_loose: bool) -> Tensor:
    shape = [
        ANY if is_loose or (splits and not axis) else n for axis, n in enumerate(example.shape)
    ]
    return Tensor(name, DATATYPES[example.dtype], tuple(shape))


def _is_close(one: Array, other: Array) -> bool:
    """Compare, allowing for the rounding by which matrix products of different shapes differ."""
    return is_within(one, other, 1e-2 if one.dtype == np.float16 else 1e-4)


def answer(link: socket.socket, runner: Runner, inputs: Sequence[Array], since: float) -> float:
    """Run a batch and reply with the CPU time used after `since`. Returns the next `since`."""
    try:
        outputs = runner.run(inputs)
    except Exception as error:
        no_memory = isinstance(error, MemoryError) or "memory" in str(error).lower()
        wire.send(link, wire.Failed(describe(error), by_input=not no_memory))
        if runner.device.startswith("cuda"):
            torch.cuda.synchronize(runner.device)  # raises if the device is unusable from now on
        return since
    wire.send(link, wire.Done((until := time.process_time()) - since), outputs)
    return until
