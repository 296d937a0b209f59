"""Making a Lightning script elastic: its workers form one group, and share each of its batches."""

from __future__ import annotations

import copy
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from . import elastic, randomness
from .elastic import Split, Step
from .groups import Group

_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy")


def join_workers(trainer: Any) -> None:
    """While a Trainer is being made, give it as many nodes as the job has workers."""
    if elastic.worker_range() is None or trainer.num_nodes >= elastic.workers():
        return
    kind, frame = type(trainer._accelerator_connector), inspect.currentframe()
    while frame and not (frame.f_locals.get("self") is trainer and "plugins" in frame.f_locals):
        frame = frame.f_back
    names = list(inspect.signature(kind.__init__).parameters)[1:]
    given = {name: frame.f_locals[name] for name in names if frame and name in frame.f_locals}
    if type(trainer.strategy).__name__ == _STRATEGIES[0]:
        given["strategy"] = "ddp_find_unused_parameters_true"  # which one device does not mind
    trainer._accelerator_connector = kind(**{**given, "num_nodes": elastic.workers()})


class _SharedBatches:
    """All ranks draw the first one's order of batches, and each takes its share."""

    def __init__(self, loader: Any, group: Group, split: Split) -> None:
        self._batches, self._group, self._split = loader.batch_sampler, group, split
        self.sampler = getattr(self._batches, "sampler", None)
        self._generators = [loader.generator] if loader.generator else []

    def __len__(self) -> int:
        return math.ceil(len(self._batches) / self._split.batches)

    def __iter__(self) -> Iterator[Sequence[int]]:
        own = randomness.capture(self._generators)
        randomness.restore(self._group.share(own), self._generators)
        batches = list(self._batches)
        if not self._group.is_first:
            randomness.restore(own, self._generators)
        yield from elastic.deal(batches, self._split, self._group.rank)


def share_batches(trainer: Any, group: Group, is_over: Callable[[], bool]) -> None:
    """Take over the preparation of the trainer's data loaders."""
    connector, span = trainer._data_connector, elastic.worker_range()
    if span is None:
        return
    usual = type(connector)._prepare_dataloader
    was_alone = group.size * span[0] == elastic.workers()

    def prepare(loader: Any, shuffle: bool, mode: Any) -> Any:
        if mode != "train":
            # A script for one device does not gather its metrics, so each rank sees all the data.
            return (
                loader
                if was_alone and mode != "predict"
                else usual(connector, loader, shuffle, mode)
            )
        if not (split := elastic.settle(group, lambda: _describe(trainer, loader), is_over())):
            return usual(connector, loader, shuffle, mode)
        vars(shared := copy.copy(loader))["batch_sampler"] = _SharedBatches(loader, group, split)
        return shared

    connector._prepare_dataloader = prepare


def _describe(trainer: Any, loader: Any) -> Step | str:
    data, module = sys.modules["torch"].utils.data, trainer.lightning_module
    if type(trainer.strategy).__name__ not in _STRATEGIES:
        return f"it uses {type(trainer.strategy).__name__}"
    if not module.automatic_optimization:
        return "it steps its optimizers by itself"
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return "its data is a stream, which cannot be shared out"
    if not loader.batch_size or isinstance(loader.sampler, data.DistributedSampler):
        return "it makes its batches by itself"
    if any("train" in (each.monitor or "") for each in trainer.lr_scheduler_configs):
        return "its learning rate follows a value that each rank would measure apart"
    step = Step(loader.batch_size, trainer.accumulate_grad_batches)
    return elastic.examine(step, module, loader, lambda batches: _mean_loss(trainer, batches))


def _mean_loss(trainer: Any, batches: list[Any]) -> float:
    """Run `training_step` on a copy of the module that shares its weights, and logs nothing."""
    module, strategy = trainer.lightning_module, trainer.strategy
    shared = {id(each): each for each in (*module.parameters(), trainer)}
    twin = copy.deepcopy(module, shared).eval()
    twin._trainer = trainer
    twin.log = twin.log_dict = lambda *_, **__: None
    takes_index = len(inspect.signature(twin.training_step).parameters) > 1
    total = 0.0
    for batch in batches:
        batch = twin.on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
        batch = twin.on_after_batch_transfer(
            twin.transfer_batch_to_device(batch, strategy.root_device, 0), 0
        )
        output = twin.training_step(batch, *[0] * takes_index)
        total += float(output["loss"] if isinstance(output, Mapping) else output)
    return total / len(batches)
