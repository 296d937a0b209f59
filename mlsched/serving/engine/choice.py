"""Choosing a model's backend: the fastest whose outputs agree with eager torch."""

import logging
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from mlsched.serving.catalogue import EAGER, INEXACT_BACKENDS
from mlsched.serving.engine import backends, programs
from mlsched.serving.engine.arrays import to_array
from mlsched.serving.engine.order import Order
from mlsched.serving.engine.runner import Runner
from mlsched.serving.engine.sources import describe
from mlsched.serving.signature import ROUNDING, Array, is_within
from mlsched.serving.wire import Contender

#: Below this, the time goes to HTTP and not to the model.
_LEAST_SECONDS = 0.0005
#: Another backend must be this much faster, since eager torch starts sooner and needs less memory.
_LEAST_GAIN = 1.1
_TIMING_SECONDS, _ROUNDS = 0.5, 5
#: Making a backend takes up to this many times the weights' memory, and this much besides.
_COPIES, _BASE_BYTES = 4, 512 << 20
_Network = Callable[..., object]


class _Frame(NamedTuple):
    """Nested values with their tensors taken out."""

    structure: Any
    #: None stands for itself, and `...` for a tensor.
    leaves: list[object]

    def filled(self, tensors: Sequence[torch.Tensor]) -> Any:
        rest = iter(tensors)
        leaves = [next(rest) if leaf is ... else leaf for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.structure)


def _apart(tree: object) -> tuple[_Frame, list[torch.Tensor]]:
    leaves, structure = pytree.tree_flatten(tree)
    others = [... if torch.is_tensor(leaf) else leaf for leaf in leaves]
    return _Frame(structure, others), list(filter(torch.is_tensor, leaves))


class _Flat(torch.nn.Module):
    """A network that takes and gives nothing but tensors in a row."""

    def __init__(self, network: _Network, inputs: _Frame) -> None:
        super().__init__()
        self.network, self.fill = network, inputs.filled
        self.training = False  # an exported module refuses `eval`

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = self.fill(tensors)
        return tuple(filter(torch.is_tensor, pytree.tree_leaves(self.network(*args, **kwargs))))


class Record:
    """What a network takes and gives on a runner's probes."""

    def __init__(self, runner: Runner) -> None:
        self.network = runner.network
        self.calls: list[backends.Call] = []
        self._results: list[list[Array]] = []
        self._frames: list[tuple[_Frame, _Frame]] = []
        runner.use(self._watch)
        for inputs in runner.probes():
            with suppress(Exception):  # a size or length that the model does not take
                runner.run(inputs)
        runner.use(self.network)

    def _watch(self, *args: object, **kwargs: object) -> object:
        inputs, tensors = _apart((args, kwargs))
        call = [each.clone() for each in tensors]
        outputs, results = _apart(result := self.network(*args, **kwargs))
        self.calls.append(call)
        self._results.append([to_array(each).copy() for each in results])
        self._frames.append((inputs, outputs))
        return result

    def make(self, name: str, tolerance: float) -> _Network:
        """The network on that backend. Raises if it cannot be made, or gives other outputs."""
        inputs, outputs = self._frames[0]
        is_plain = all(leaf is None or leaf is ... for leaf in outputs.leaves)
        if not is_plain or any(each != self._frames[0] for each in self._frames):
            raise ValueError("more than tensors varies in what the network takes or gives")
        backend = backends.MAKERS[name](_Flat(self.network, inputs), self.calls)
        for call, expected in zip(self.calls, self._results, strict=True):
            found = map(to_array, backend(*(each.clone() for each in call)))
            if not all(is_within(*pair, tolerance) for pair in zip(expected, found, strict=True)):
                raise ValueError(f"its outputs differ from eager torch's by over {tolerance:g}")
        network = self.network

        def run(*args: object, **kwargs: object) -> object:
            with suppress(Exception):  # the network then answers, or says what is wrong
                frame, tensors = _apart((args, kwargs))
                if frame == inputs:
                    return outputs.filled(backend(*tensors))
            return network(*args, **kwargs)

        return run


@contextmanager
def _quietly() -> Iterator[None]:
    logging.disable(logging.CRITICAL)  # exporters log pages that only repeat the error
    try:
        with warnings.catch_warnings(action="ignore"), torch.inference_mode():
            yield
    finally:
        logging.disable(logging.NOTSET)


def _time(runner: Runner, networks: dict[str, _Network], size: int) -> dict[str, float]:
    """The time of one query on each. They take turns, since a machine's speed drifts."""
    inputs = runner.signature.resized(runner.example, runner.signature.items_for(size))
    runs: dict[str, list[float]] = {name: [] for name in networks}
    while len(runs[EAGER]) < _ROUNDS or sum(runs[EAGER]) < _TIMING_SECONDS / len(runs):
        for name, network in networks.items():
            runner.use(network)
            began = time.process_time()
            runner.run(inputs)
            runs[name].append(time.process_time() - began)
    runner.use(networks[EAGER])
    return {name: statistics.median(each) for name, each in runs.items()}


def _weight_bytes(network: _Network) -> int:
    is_module = isinstance(network, torch.nn.Module)
    return programs.held_bytes(network.parameters()) if is_module else 0  # type: ignore[attr-defined]


def choose(runner: Runner, order: Order) -> tuple[Contender, ...]:
    """Leaves `runner` on the best of the order's backends, which comes first in the result."""
    if not order.backends:
        return ()
    networks, causes = {EAGER: runner.network}, {}
    size = order.usual_size or runner.signature.items(runner.example) * runner.signature.item_size
    need, spare = _COPIES * _weight_bytes(runner.network) + _BASE_BYTES, order.spare_bytes
    is_quick, record = _time(runner, networks, size)[EAGER] < _LEAST_SECONDS, Record(runner)
    for name in order.backends:
        tolerance = order.tolerance if name in INEXACT_BACKENDS else ROUNDING
        if is_quick:
            causes[name] = "the model is too quick to gain from it"
        elif need > spare:
            causes[name] = (
                f"it may need {need >> 20}M of memory, and {max(0, spare) >> 20}M is free"
            )
        else:
            try:
                with _quietly():
                    networks[name] = record.make(name, tolerance)
                spare -= _weight_bytes(runner.network)
            except Exception as error:
                causes[name] = describe(error)[:200]
    seconds = _time(runner, networks, size)
    ranked = sorted(seconds, key=lambda name: seconds[name] * (1 if name == EAGER else _LEAST_GAIN))
    runner.use(networks[ranked[0]])
    return (
        *(Contender(name, seconds[name]) for name in ranked),
        *(Contender(name, None, cause) for name, cause in causes.items()),
    )
