"""Reports, stops and checkpoints for Lightning's Trainer.

Trainer(callbacks=[Callback()]).fit(model, ckpt_path=resume_from())
"""

import re
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from mlsched.runtime.callbacks import Run
from mlsched.runtime.reporting import report
from mlsched.runtime.step_folders import job_folder, newest

__all__ = ["Callback", "resume_from"]

_FILE = "checkpoint.ckpt"
_HELD_OUT = re.compile(r"(^|[\W_])(val|valid|validation|eval|dev|test)($|[\W_])", re.IGNORECASE)


def _bases() -> list[type]:
    """Each of the two packages accepts only callbacks of its own class."""
    names = ("lightning.pytorch", "pytorch_lightning")
    installed = [name for name in names if find_spec(name.partition(".")[0])]
    return [import_module(name).Callback for name in installed or names]


def resume_from() -> str | None:
    """The job's newest whole checkpoint, for `ckpt_path`. None at first, and outside mlsched."""
    return newest(_FILE)


class Callback(*_bases()):  # type: ignore[misc]
    """Reports what `fit` logs, and saves every `save_every` seconds and when asked to stop.

    After a stop that does not mean that the work is done, `fit` raises `SystemExit(0)`.
    """

    def __init__(self, *, save_every: float = 300.0) -> None:
        self._save_every = save_every
        self._run: Run | None = None
        self._step = 0
        #: To stop within this epoch. Lightning does not announce one that it resumes midway.
        self._had_chance = True
        self._losses: list[torch.Tensor] = []
        self._seen: dict[str, torch.Tensor] = {}

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if not (folder := job_folder()):
            return
        strategy = trainer.strategy

        def total(own: list[int]) -> list[int]:
            if trainer.world_size == 1:
                return own
            numbers = torch.tensor(own, device=strategy.root_device)
            return list(strategy.reduce(numbers, reduce_op="sum").tolist())

        def write(draft: Path) -> None:
            trainer.save_checkpoint(draft / _FILE, weights_only=False)
            strategy.checkpoint_io.teardown()  # waits for a plugin that writes in the background

        self._step, self._seen = trainer.global_step, dict(trainer.callback_metrics)
        self._run = Run(
            folder,
            step=self._step,
            rank=trainer.global_rank,
            total=total,
            write=write,
            save_every=self._save_every,
        )

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._had_chance = False
        self._report_training(trainer)  # only now are the last epoch's values complete

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        if not self._run:
            return
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        if isinstance(loss, torch.Tensor):
            # Lightning has divided it by the number of batches in a step.
            self._losses.append(loss.detach().float().mean() * trainer.accumulate_grad_batches)
        has_stepped, self._step = trainer.global_step != self._step, trainer.global_step
        # A run resumed from an epoch's last batch would skip its validation and closing hooks.
        if has_stepped and not trainer.is_last_batch and index + 1 != trainer.num_training_batches:
            self._had_chance = True
            self._check(trainer, self._run)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if self._run and not self._had_chance:  # an epoch of one step
            self._check(trainer, self._run)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._report_training(trainer)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if self._run:
            news = self._news(trainer).items()
            _report(trainer, {n if _HELD_OUT.search(n) else f"val_{n}": v for n, v in news})

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._report_training(trainer)
        self._run = None

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._run, self._losses = None, []

    def _check(self, trainer: Any, run: Run) -> None:
        if trainer.global_step == trainer.max_steps or not run.agree():
            return
        self._report_training(trainer)
        run.act(trainer.global_step)
        if run.is_done:
            # Held to its minimum, the trainer would run on until it was killed.
            trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = 0, None
            trainer.should_stop = True

    def _report_training(self, trainer: Any) -> None:
        if self._run:
            mean = {"loss": torch.stack(self._losses).mean()} if self._losses else {}
            self._losses.clear()
            _report(trainer, mean | self._news(trainer))

    def _news(self, trainer: Any) -> dict[str, torch.Tensor]:
        """Lightning keeps each name's last value. One that was logged anew has memory of its own.

        Every rank comes here, as reading the values may reduce them across ranks.
        """
        seen, self._seen = self._seen, dict(trainer.callback_metrics)
        return {
            name: value
            for name, value in self._seen.items()
            if isinstance(value, torch.Tensor)
            and not (name in seen and _shares_memory(value, seen[name]))
        }


def _shares_memory(value: torch.Tensor, other: object) -> bool:
    return isinstance(other, torch.Tensor) and value.data_ptr() == other.data_ptr()


def _report(trainer: Any, values: dict[str, torch.Tensor]) -> None:
    if values and trainer.is_global_zero:
        report({**values, "step": trainer.global_step})
