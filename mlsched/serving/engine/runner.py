"""Running a model on arrays: finding its signature, timing it, and answering a gateway."""

import inspect
import re
import socket
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from mlsched.errors import BadInput
from mlsched.serving import wire
from mlsched.serving.engine.arrays import is_input, is_output, like, to_array, varied
from mlsched.serving.engine.model import Model, Pipeline
from mlsched.serving.engine.sources import describe
from mlsched.serving.latency import Profile, doublings
from mlsched.serving.signature import (
    ANY,
    BYTES,
    DATATYPES,
    ROUNDING,
    Array,
    Signature,
    Tensor,
    is_within,
    repeated,
)

#: Larger sizes are not timed once one takes this long.
_LONGEST_TIMED_SECONDS = 0.1


def _named(tree: object, default: str, is_wanted: Callable[[Any], bool]) -> dict[str, Any]:
    """The tensors and lists of values in nested tuples and dicts, by their keys."""
    named = {}
    for path, leaf in pytree.tree_flatten_with_path(tree, is_wanted)[0]:
        words = [re.sub(r"^[.\['\"]+|[\]'\"]+$", "", str(key)) for key in path]
        if is_wanted(leaf):
            named["_".join([default] * (not words or words[0].isdecimal()) + words)] = leaf
    return named


def _named_inputs(model: Model) -> dict[str, Any]:
    names: list[str] = []
    with suppress(TypeError, ValueError):
        first = model.module.before if isinstance(model.module, Pipeline) else model.module
        parameters = inspect.signature(getattr(first, "forward", first)).parameters
        names = [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names += [f"input_{index}" for index in range(len(names), len(model.args))]
    return _named(dict(zip(names, model.args, strict=False)) | model.kwargs, "input", is_input)


class Runner:
    def __init__(self, model: Model) -> None:
        self._module, self.device, self._tokenizer = model.module, model.device, model.tokenizer
        self._has_processing = model.network is not None
        self._leaves, self._structure = pytree.tree_flatten((model.args, model.kwargs), is_input)
        self._places = [index for index, leaf in enumerate(self._leaves) if is_input(leaf)]
        inputs = _named_inputs(model)
        self.example = [to_array(value) for value in inputs.values()]
        if not self.example or not all(array.size for array in self.example):
            raise BadInput("the example inputs must hold tensors or lists of texts, and none empty")
        try:
            outputs = _named(self._call(self.example), "output", is_output)
        except Exception as error:
            raise BadInput(f"the model fails on its example inputs: {describe(error)}") from None
        if not outputs:
            raise BadInput("the model must return a tensor or a list, or a tuple or dict of them")
        self._bounds, shapes = self._find_shapes(model)
        results, splits = list(map(to_array, outputs.values())), self._bounds is not None
        is_loose = any(ANY in shape[splits:] for shape in shapes)
        given = [_opened(a.shape, range(a.ndim if is_loose else splits)) for a in results]
        for axis, varying, others in () if model.shapes else self._other_lengths(results):
            shapes = [_opened(s, [axis] * (n in varying)) for n, s in enumerate(shapes)]
            given = list(map(_opened, given, map(_differences, results, others)))
        self.signature = Signature(
            tuple(map(Tensor, inputs, (DATATYPES[a.dtype] for a in self.example), shapes)),
            tuple(map(Tensor, outputs, (DATATYPES[a.dtype] for a in results), given)),
            splits,
            model.item_size if splits else 1,
        )

    @property
    def own_clock(self) -> Callable[[], float]:
        """A clock for timing the model that other processes on the same core do not affect."""
        return time.process_time if self.device == "cpu" else time.perf_counter

    @property
    def network(self) -> Callable[..., object]:
        """The part of the model that takes and gives tensors."""
        return self._module.network if self._has_processing else self._module  # type: ignore[attr-defined]

    def use(self, network: Callable[..., object]) -> None:
        if self._has_processing:
            vars(self._module)["network"] = network  # torch would let only a module replace one
        else:
            self._module = network

    def probes(self) -> Iterator[list[Array]]:
        """Queries of several sizes and lengths, made from the example."""
        for items, stretch in (1, 1), (3, 1), (8, 1), (2, 0.6), (5, 1.3), (1, 2.1), (2, 7):
            inputs = self.signature.resized([array.copy() for array in self.example], items)
            pairs = zip(inputs, self.signature.inputs, strict=True)
            stretched = [_stretched(array, tensor, stretch) for array, tensor in pairs]
            yield stretched if items == 1 else list(map(varied, stretched))

    def tensors(self, inputs: Sequence[Array]) -> list[Any]:
        pairs = zip(self._places, inputs, strict=True)
        return [like(array, self._leaves[place], self.device) for place, array in pairs]

    def _call(self, inputs: Sequence[Array]) -> Any:
        leaves = list(self._leaves)
        for place, tensor in zip(self._places, self.tensors(inputs), strict=True):
            leaves[place] = tensor
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        with torch.inference_mode():
            return self._module(*args, **kwargs)

    def _run_whole(self, inputs: Sequence[Array]) -> list[Array]:
        result = self._call(inputs)
        leaves = [result] if is_output(result) else pytree.tree_leaves(result, is_output)
        return [to_array(leaf) for leaf in leaves if is_output(leaf)]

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

    def _other_lengths(self, usual: list[Array]) -> Iterator[tuple[int, set[int], list[Array]]]:
        """The axes on which the model also takes another length, such as a sentence's.

        Each comes with the inputs that have to change together, and the outputs that they gave.
        """
        together = defaultdict(set)
        for index, array in enumerate(self.example):
            for axis, length in enumerate(array.shape):
                if axis and length > 1:
                    together[axis, length].add(index)
        for (axis, length), varying in together.items():
            for other in max(2, length // 2), 2 * length:
                places = np.arange(other) % length
                inputs = [
                    array.take(places, axis) if index in varying else array.copy()
                    for index, array in enumerate(self.example)
                ]
                try:
                    outputs = self._run_whole(inputs) if other != length else []
                except Exception:
                    continue
                if [array.ndim for array in outputs] == [array.ndim for array in usual]:
                    yield axis, varying, outputs
                    break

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

    def loaded(self, max_size: int | None) -> wire.Loaded:
        tokenizer = self._tokenizer if self.signature.item_size > 1 else ""
        profile = self._measure(max_size or self.signature.usual_max_size)
        return wire.Loaded(self.signature, profile, tokenizer)

    def _measure(self, max_size: int) -> Profile:
        timed, signature, clock = dict[int, float](), self.signature, self.own_clock
        for items in doublings(signature.items_for(max_size)):
            inputs, runs = signature.resized(self.example, items), []
            with suppress(Exception):  # a size that the model does not take
                for _ in range(3):
                    began = clock()
                    self.run(inputs)
                    runs.append(clock() - began)
                timed[items] = max([statistics.median(runs), *timed.values()])
            if timed.get(items, 0) > _LONGEST_TIMED_SECONDS:
                break
        if not timed:
            began = clock()
            self.run(self.example)
            timed[signature.items(self.example)] = clock() - began
        return Profile(tuple(items * signature.item_size for items in timed), tuple(timed.values()))

    def answer(self, link: socket.socket, inputs: Sequence[Array], since: float) -> float:
        """Run a batch and reply with the CPU time used after `since`. Returns the next `since`."""
        try:
            if len(outputs := self.run(inputs)) != len(self.signature.outputs):
                raise ValueError(f"it gave {len(outputs)} outputs, unlike for its example")
        except Exception as error:
            no_memory = isinstance(error, MemoryError) or "memory" in str(error).lower()
            wire.send(link, wire.Failed(describe(error), by_input=not no_memory))
            if self.device.startswith("cuda"):
                torch.cuda.synchronize(self.device)  # raises if the device is unusable from now on
            return since
        wire.send(link, wire.Done((until := time.process_time()) - since), outputs)
        return until


def _opened(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    """The shape, with any length on these axes."""
    return tuple(ANY if axis in axes else length for axis, length in enumerate(shape))


def _stretched(array: Array, tensor: Tensor, factor: float) -> Array:
    """With its texts, and each length that may vary, that many times as long."""
    if array.dtype == BYTES and all(each.isascii() for each in array):
        return np.array([(each * 8)[: int(factor * len(each))] for each in array], BYTES)
    for axis, length in enumerate(array.shape):
        if axis and tensor.shape[axis] == ANY:
            array = array.take(np.arange(max(1, int(factor * length))) % length, axis)
    return array


def _differences(one: Array, other: Array) -> list[int]:
    return [axis for axis, length in enumerate(one.shape) if length != other.shape[axis]]


def _is_close(one: Array, other: Array) -> bool:
    """Compare, allowing for the rounding by which matrix products of different shapes differ."""
    return is_within(one, other, 1e-2 if one.dtype == np.float16 else ROUNDING)
