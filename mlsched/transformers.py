"""Reports, stops and checkpoints for the Hugging Face Trainer.

Trainer(..., callbacks=[Callback()]).train(resume_from_checkpoint=resume_from())
"""

import inspect
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import SaveStrategy

from mlsched.runtime.callbacks import Run
from mlsched.runtime.reporting import report
from mlsched.runtime.step_folders import job_folder, newest

__all__ = ["Callback", "resume_from"]


def resume_from() -> str | None:
    """The job's newest whole checkpoint, for `resume_from_checkpoint`.

    None at first, and outside mlsched.
    """
    return newest("checkpoint-{step}")


class Callback(TrainerCallback):  # type: ignore[misc]
    """Reports what the trainer logs, and saves every `save_every` seconds and when asked to stop.

    After a stop that does not mean that the work is done, `train` raises `SystemExit(0)`.
    """

    def __init__(self, *, save_every: float = 300.0) -> None:
        self._save_every = save_every
        self._run: Run | None = None
        self._has_begun = False
        self._checked = -1

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if folder := job_folder():
            trainer = _calling_trainer()
            self._has_begun = True
            self._run = Run(
                folder,
                step=state.global_step,
                rank=args.process_index,
                total=partial(_total, trainer),
                write=partial(_write, trainer),
                save_every=self._save_every,
            )

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Before the loader draws a seed, which is where a resume restores the random state.
        self._check(state)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._check(state)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The trainer cannot be told to leave out a step that it has begun.
        if self._run and self._run.is_done:
            self._run.act(state.global_step)
            control.should_training_stop = control.should_log = True

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        # The closing summary's `train_loss` is a mean over the whole run, not a point of the curve.
        if self._has_begun and state.is_world_process_zero and "total_flos" not in logs:
            report({**logs, "step": state.global_step})

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._run = None

    def _check(self, state: Any) -> None:
        """Before a step, when the last one's evaluation is over and there is one left to take.

        Resumed from a checkpoint of its last step, the trainer would take one too many.
        """
        is_new, self._checked = state.global_step != self._checked, state.global_step
        if not (self._run and is_new and self._run.agree()):
            return
        if state.is_world_process_zero:
            report(step=state.global_step)
        if not self._run.is_done:
            try:
                self._run.act(state.global_step)
            except SystemExit:
                if dist.is_initialized():
                    dist.destroy_process_group()
                raise


def _calling_trainer() -> Any:
    """Callbacks are not given it, and `control.should_save` saves only among the user's own."""
    frame = inspect.currentframe()
    while frame:
        if isinstance(caller := frame.f_locals.get("self"), Trainer):
            return caller
        frame = frame.f_back
    raise RuntimeError("mlsched's Callback works only in a transformers.Trainer")


def _total(trainer: Any, own: list[int]) -> list[int]:
    if trainer.args.world_size == 1:
        return own
    numbers = torch.tensor(own, device=trainer.args.device)
    return list(trainer.accelerator.reduce(numbers, "sum").tolist())


def _write(trainer: Any, draft: Path) -> None:
    """A full checkpoint that is not uploaded, and never taken for the best model."""
    ours = {
        "output_dir": str(draft),
        "save_only_model": False,
        "save_strategy": SaveStrategy.NO,
        "push_to_hub": False,
    }
    theirs = {name: getattr(trainer.args, name) for name in ours}
    vars(trainer.args).update(ours)
    try:
        trainer._save_checkpoint(trainer.model, trial=None)
    finally:
        vars(trainer.args).update(theirs)
