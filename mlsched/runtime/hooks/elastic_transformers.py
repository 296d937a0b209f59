"""Making a Hugging Face script elastic: its workers share the batches of each of its steps."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from . import elastic
from .elastic import Split, Step
from .groups import Group


def attach(training_args: ModuleType) -> None:
    """Without GPUs, the workers form a group only if Accelerate is told to use the CPU."""
    if elastic.worker_range() and elastic.workers() > 1:
        import torch

        if not torch.cuda.device_count():
            os.environ.setdefault("ACCELERATE_USE_CPU", "true")


def settle(trainer: Any, group: Group, is_over: bool) -> Split | None:
    return elastic.settle(group, lambda: _describe(trainer), is_over)


@contextlib.contextmanager
def sharing(trainer: Any, split: Split | None) -> Iterator[None]:
    """Meanwhile, the trainer's ranks share its batches in this way."""
    if split is None or (span := elastic.worker_range()) is None:
        yield
        return
    args, usual = trainer.args, trainer.get_train_dataloader
    accumulation, least_ranks = (
        args.gradient_accumulation_steps,
        args.world_size * span[0] // elastic.workers(),
    )

    def get_train_dataloader() -> Any:
        shard = (loader := usual()).batch_sampler
        shard.__class__ = _dealing(type(shard), split)
        return loader

    args.gradient_accumulation_steps = accumulation * least_ranks // split.batches
    trainer.get_train_dataloader = get_train_dataloader
    try:
        yield
    finally:
        args.gradient_accumulation_steps = accumulation
        del trainer.get_train_dataloader


def _dealing(shard: type, split: Split) -> type:
    """Accelerate's BatchSamplerShard, with our way of dealing."""

    def batches(self: Any) -> Iterator[Sequence[int]]:
        return elastic.deal(self.batch_sampler, split, self.process_index)

    def count(self: Any) -> int:
        return math.ceil(len(self.batch_sampler) / split.batches)

    return type(shard.__name__, (shard,), {"__iter__": batches, "__len__": count})


def _describe(trainer: Any) -> Step | str:
    args, base = trainer.args, sys.modules["transformers.trainer"].Trainer
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or args.n_gpu > 1:
        return "its model or its batches are spread by other means"
    if args.auto_find_batch_size or args.accelerator_config.split_batches:
        return "it chooses its batches by itself"
    if not args.accelerator_config.use_seedable_sampler or args.ignore_data_skip:
        return "it would not resume at the same sample"
    for name in ("training_step", "get_train_dataloader"):
        if getattr(type(trainer), name) is not getattr(base, name):
            return f"it has its own {name}"
    if isinstance(trainer.train_dataset, sys.modules["torch"].utils.data.IterableDataset):
        return "its data is a stream, which cannot be shared out"
    loader = trainer.get_train_dataloader()
    order = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler).sampler
    if type(order).__name__ not in ("SeedableRandomSampler", "SequentialSampler"):
        return f"its order of samples comes from a {type(order).__name__}"
    first = [loader.collate_fn([loader.dataset[0]])]
    is_counted = trainer.get_batch_samples(iter(first), 1, *_device(trainer))[1] is not None
    is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
    if is_counted and not (args.average_tokens_across_devices and is_scaled is not False):
        return "it does not average its loss over the tokens of all devices"
    is_plain = trainer.accelerator.gradient_accumulation_steps == 1
    step = Step(args.train_batch_size, args.gradient_accumulation_steps, is_plain)
    return elastic.examine(step, trainer.model.train(), loader, functools.partial(_loss, trainer))


def _device(trainer: Any) -> list[Any]:
    """The last argument of `get_batch_samples`, which older versions lack."""
    return [trainer.args.device] * ("device" in trainer.get_batch_samples.__code__.co_varnames)


def _loss(trainer: Any, batches: list[Any]) -> float:
    """A loss that is given the number of items is a part of a sum, and any other one of a mean."""
    items = trainer.get_batch_samples(iter(batches), len(batches), *_device(trainer))[1]
    model = trainer.model.eval()
    each = (trainer._prepare_inputs(batch) for batch in batches)
    total = sum(float(trainer.compute_loss(model, b, num_items_in_batch=items)) for b in each)
    return total / (len(batches) if items is None else 1)
