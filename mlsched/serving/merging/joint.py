"""Running aligned graphs: each step once, over the joined batches of the models that have it."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from mlsched.serving.merging.alignment import ITEMS, AlignedStep, Alignment, Formula, leaves

_Models = tuple[int, ...]


@lru_cache(maxsize=10_000)
def _length(expression: Any, items: int) -> int:
    return int(expression.subs(ITEMS, items))


def _cut(value: Any, axis: Any, start: int, size: int, total: int) -> Any:
    if isinstance(axis, list):
        return [_cut(each, own, start, size, total) for each, own in zip(value, axis, strict=True)]
    if axis is None:
        return value
    each = value.shape[axis] // total
    part = value.narrow(axis, start * each, size * each)
    return part.contiguous() if value.is_contiguous() else part


def _join(parts: Sequence[Any], axis: Any) -> Any:
    if isinstance(axis, list):
        return [_join(own, each) for *own, each in zip(*parts, axis, strict=True)]
    return parts[0] if axis is None or len(parts) == 1 else torch.cat(list(parts), axis)


class Joint:
    def __init__(self, alignment: Alignment) -> None:
        self._alignment = alignment
        #: For each step and model, the steps that it reads.
        self._reads = {
            step: {
                model: [each for each in leaves(arguments) if isinstance(each, AlignedStep)]
                for model, arguments in step.arguments.items()
            }
            for step in alignment.steps
        }
        last_uses = {
            read: step
            for step, own in self._reads.items()
            for reads in own.values()
            for read in reads
        }
        outputs = {step for own in alignment.outputs for step in own}
        self._frees: dict[AlignedStep, list[AlignedStep]] = {step: [] for step in alignment.steps}
        for read in last_uses.keys() - outputs:
            self._frees[last_uses[read]].append(read)

    @property
    def shared_operators(self) -> int:
        return sum(len(s.arguments) > 1 for s in self._alignment.steps if s.operator)

    def __call__(self, batches: Mapping[int, Sequence[Tensor]]) -> dict[int, list[Tensor]]:
        run, inputs = (
            _Run({m: len(batch[0]) for m, batch in batches.items()}),
            self._alignment.inputs,
        )
        for step in self._alignment.steps:
            models = tuple(model for model in step.arguments if model in batches)
            if models and step.operator:
                run.compute(step, models, [self._reads[step][model] for model in models])
            elif models:
                given = [batches[model][inputs[model].index(step)] for model in models]
                run.values[step] = models, _join(given, step.axis)
            for done in self._frees[step]:
                run.values.pop(done, None)
        outputs = self._alignment.outputs
        return {model: [run.part(step, model) for step in outputs[model]] for model in batches}


class _Run:
    def __init__(self, sizes: Mapping[int, int]) -> None:
        self._sizes = sizes
        #: Each step's result, with the models whose items it holds, in order.
        self.values: dict[AlignedStep, tuple[_Models, Any]] = {}
        self._formulas: dict[tuple[Formula, _Models], Any] = {}

    def part(self, step: AlignedStep, model: int) -> Any:
        models, value = self.values[step]
        if len(models) == 1:
            return value
        sizes, at = [self._sizes[each] for each in models], models.index(model)
        return _cut(value, step.axis, sum(sizes[:at]), sizes[at], sum(sizes))

    def _gather(self, steps: Sequence[AlignedStep], models: _Models) -> Any:
        held, value = self.values[first := steps[0]]
        if held == models and steps.count(first) == len(steps):
            return value
        return _join(list(map(self.part, steps, models)), first.axis)

    def _evaluate(self, value: Any, models: _Models) -> Any:
        if not isinstance(value, Formula):
            return value
        if isinstance(value.source, Tensor):
            return value.source
        if value.arguments is None:
            return _length(value.source, sum(self._sizes[model] for model in models))
        if (key := (value, models)) not in self._formulas:
            args, kwargs = map_aggregate(value.arguments, lambda v: self._evaluate(v, models))
            self._formulas[key] = value.source(*args, **kwargs)
        return self._formulas[key]

    def compute(
        self, step: AlignedStep, models: _Models, reads: Sequence[Sequence[AlignedStep]]
    ) -> None:
        gathered = (self._gather(steps, models) for steps in zip(*reads, strict=True))
        args, kwargs = map_aggregate(
            step.arguments[models[0]],
            lambda v: next(gathered) if isinstance(v, AlignedStep) else self._evaluate(v, models),
        )
        self.values[step] = models, step.operator(*args, **kwargs)
