"""Merging models as far as their outputs stay equal and it is measured to help."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

import torch

from mlsched.serving.engine import programs, tracing
from mlsched.serving.engine.arrays import to_array, varied
from mlsched.serving.engine.model import Model
from mlsched.serving.engine.runner import Runner
from mlsched.serving.engine.sources import describe
from mlsched.serving.merging import weights
from mlsched.serving.merging.alignment import NotJoinable, align
from mlsched.serving.merging.joint import Joint
from mlsched.serving.signature import Array, is_within

#: How far an output may differ. It is scaled by the output's largest value if that is above 1.
TOLERANCE = 1e-5
LEAST_SPEEDUP = 1.03
_ROUNDS = 9
#: Inputs or outputs, by the model's position.
Batches = Mapping[int, Sequence[Array]]


def is_equal(found: Batches, expected: Batches) -> bool:
    def is_close(one: Array, other: Array) -> bool:
        return is_within(other, one, TOLERANCE, least_scale=1)

    return all(
        len(outputs) == len(expected[model]) and all(map(is_close, outputs, expected[model]))
        for model, outputs in found.items()
    )


class Merged:
    """Models in one engine. `sizes` are the batch sizes at which joining them is timed."""

    def __init__(self, loading: Iterable[Model], sizes: Sequence[int]) -> None:
        """Each model is tied to the earlier ones before the next is taken from `loading`."""
        self.runners, self.bytes_apart = list[Runner](), 0
        models, tensors, steady = list[Model](), list[torch.Tensor](), list[list[torch.Tensor]]()
        for model in loading:
            versions = [(tensor, tensor._version) for tensor in weights.tensors_of(model)]
            self.bytes_apart += programs.held_bytes(tensor for tensor, _ in versions)
            self.runners.append(Runner(model))
            models.append(model)
            tensors += (tensor for tensor, _ in versions)
            # A buffer that a call changes is state, which must not be shared.
            steady.append([tensor for tensor, version in versions if tensor._version == version])
            if len(models) > 1:
                self._tie(steady)
        self.joint: Joint | None = None
        self.bytes_held = programs.held_bytes(tensors)
        #: The speed of joined batches relative to separate ones, if that was measured.
        self.speedup: float | None = None
        self.why_not_joined: str | None = None
        if len(models) > 1:
            try:
                self._join(models, sizes)
            except Exception as error:  # whatever went wrong, each still runs by itself
                self.why_not_joined = (
                    str(error) if isinstance(error, NotJoinable) else describe(error)
                )

    def run_joined(self, batches: Batches, joint: Joint) -> Batches:
        given = {model: self.runners[model].tensors(arrays) for model, arrays in batches.items()}
        with torch.inference_mode():
            results = joint(given)
        return {model: list(map(to_array, outputs)) for model, outputs in results.items()}

    def run_apart(self, batches: Batches) -> Batches:
        return {m: self.runners[m].run([a.copy() for a in own]) for m, own in batches.items()}

    def examples(self, sizes: Sequence[int]) -> Batches:
        """Example batches that differ between models, so that mixing them up would show."""
        batches = {}
        for model, (runner, size) in enumerate(zip(self.runners, sizes, strict=True)):
            signature = runner.signature
            if signature.splits:
                items = signature.resized(runner.example, model + size)
                batches[model] = [varied(array)[model:] for array in items]
            else:
                batches[model] = runner.example
        return batches

    def _tie(self, tensors: Sequence[Sequence[torch.Tensor]]) -> None:
        expected = self.run_apart(batches := self.examples([2] * len(tensors)))
        pairs = [(tensor, tensor.data, twin) for tensor, twin in weights.twins(tensors)]
        for tensor, _, twin in pairs:
            tensor.data = twin.data
        with suppress(Exception):
            if is_equal(self.run_apart(batches), expected):
                return
        for tensor, own, _ in pairs:
            tensor.data = own

    def _join(self, models: Sequence[Model], sizes: Sequence[int]) -> None:
        if self.bytes_held == self.bytes_apart:
            raise NotJoinable("they have no weights in common")
        if any(model.network for model in models):
            raise NotJoinable("one has its own pre-processing")
        if not all(runner.signature.splits for runner in self.runners):
            raise NotJoinable("in one, the items of a batch depend on each other")
        joint = Joint(align([tracing.trace(model) for model in models]))
        uneven, usual = self.examples([1 + n % 3 for n in range(len(models))]), self.examples(sizes)
        pairs = [{m: uneven[m] for m in (n, n - 1)} for n in range(1, len(models))]
        for batches in usual, uneven, *pairs:
            if not is_equal(self.run_joined(batches, joint), self.run_apart(batches)):
                raise NotJoinable("their outputs would differ")
        self.speedup = statistics.median(
            self._seconds(lambda: self.run_apart(usual))
            / self._seconds(lambda: self.run_joined(usual, joint))
            for _ in range(_ROUNDS)
        )
        if self.speedup < LEAST_SPEEDUP:
            raise NotJoinable("it is no faster")
        self.joint = joint

    def _seconds(self, run: Callable[[], object]) -> float:
        began = (clock := self.runners[0].own_clock)()
        run()
        return clock() - began
