"""The hook for Lightning's Trainer, which finds it as an entry point."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..startup import GROUP_VARIABLE, are_hooks_on
from ..step_folders import job_folder, newest_first
from ..threads import share_cores
from . import elastic_lightning, lightning_data, safety
from .curves import Reporter, torch_rate
from .frames import callers_local
from .groups import Group
from .lines import Line, Saved, settings_of
from .runs import ALL, TrainingRun, allowed, has_own_handler
from .safety import guarded

FILE = "checkpoint.ckpt"
_KEY = "mlsched"
_HELD_OUT = re.compile(r"(^|[\W_])(val|valid|validation|eval|dev|test)($|[\W_])", re.IGNORECASE)
#: Lightning skips a hook that is None. Calling these, though empty, would double our cost.
_UNUSED = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)
_REMEDY = "Give the Trainer num_nodes={workers}."


class Hook:
    """Mixed with the Callback class of `lightning.pytorch` or of `pytorch_lightning`."""

    _is_explicit = False
    _save_every: float | None = None

    def __init__(self) -> None:
        self._is_off = False
        self._clear()

    def _clear(self) -> None:
        self._reporter: Reporter | None = None
        self._run: TrainingRun | None = None
        self._line: Line | None = None
        self._saved: Saved | None = None
        self._step = 0
        #: Whether this epoch has checked for a stop. One resumed midway may not be announced.
        self._had_chance = True
        self._has_stepped = self._has_own_handler = self._yields = False
        self._losses: list[object] = []
        self._seen: dict[str, Any] = {}
        #: What goes into a checkpoint beside Lightning's own state, and what has come out of one.
        self._extras: dict[str, Any] = {}
        self._restored: dict[str, Any] = {}
        self._epoch_randomness: dict[str, Any] | None = None
        self._minima: tuple[Any, Any] | None = None

    @guarded
    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage != "fit":
            return
        self._clear()
        self._yields = not self._is_explicit and any(map(safety.is_ours, trainer.callbacks))
        if self._yields or not (folder := job_folder()):
            return
        safety.require_one_group(trainer.world_size, _REMEDY)
        if threads := share_cores(trainer.num_devices if trainer.strategy.launcher else 1):
            sys.modules["torch"].set_num_threads(threads)  # for ranks that Lightning has started
        self._has_own_handler = not self._is_explicit and has_own_handler()
        if self._is_explicit or "save" not in allowed() or not _group(trainer).can_confer:
            return
        elastic_lightning.share_batches(trainer, _group(trainer), self._is_over)
        connector = trainer._checkpoint_connector
        restore = connector._restore_modules_and_callbacks

        def restore_ours(path: Any = None, *args: Any, **kwargs: Any) -> None:
            del connector._restore_modules_and_callbacks
            if not (ours := self._choose(trainer, module, folder, path)):
                restore(path, *args, **kwargs)
            elif "weights_only" in restore.__code__.co_varnames:
                restore(ours, weights_only=False)  # this job wrote it
            else:
                restore(ours)

        connector._restore_modules_and_callbacks = restore_ours

    def _is_over(self) -> bool:
        """Whether an earlier attempt has finished this run."""
        return bool(self._saved and self._saved.is_finished)

    @guarded
    def _choose(self, trainer: Any, module: Any, folder: Path, own: object) -> str | None:
        strategy = trainer.strategy
        is_sharded = strategy.restore_checkpoint_after_setup
        shapes = [
            (name, None if is_sharded or "Uninitialized" in type(p).__name__ else tuple(p.shape))
            for name, p in module.named_parameters()
        ]
        settings = settings_of({**vars(module), **module.hparams})
        limits = (trainer.global_step, trainer.max_epochs, trainer.max_steps)
        description = (type(module).__name__, shapes, settings, limits)
        self._line = Line(folder, _group(trainer), description, own)
        self._saved = self._line.latest(is_sharded)
        if self._is_over():
            self._end_fit(trainer)
        return self._saved and str(self._saved.path / FILE)

    @guarded
    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._extras:
            checkpoint[_KEY] = self._extras
            lightning_data.count_last_batch(trainer, checkpoint)

    @guarded
    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._restored = checkpoint.get(_KEY, {})

    @guarded
    def on_train_start(self, trainer: Any, module: Any) -> None:
        if self._yields or not (folder := job_folder()):
            return
        group, allows = _group(trainer), ALL if self._is_explicit else allowed()
        self._step, self._seen = trainer.global_step, dict(_logged(trainer))
        if self._is_explicit and group.is_first and not self._step and newest_first(folder):
            safety.say("starting from step 0; use resume_from() to resume")
        if allows and group.can_confer:
            self._run = TrainingRun(
                self._line or folder,
                group,
                step=self._step,
                write=functools.partial(self._write, trainer),
                allows=allows,
                save_every=self._save_every,
                passes_sigterm_on=self._has_own_handler,
            )
        self._reporter = Reporter(
            group.is_first, lambda: torch_rate(next(iter(trainer.optimizers), None))
        )
        is_fixed = module.automatic_optimization and not trainer.lr_scheduler_configs
        self._reporter.begin(self._step, _total_steps(trainer), Line.has_resumed, is_fixed)
        self._epoch_randomness = lightning_data.resume(trainer, self._restored)

    @guarded
    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._had_chance = False
        self._report(trainer)  # only now are the last epoch's values complete
        if self._run and not lightning_data.resumes_midway(trainer):
            self._epoch_randomness = lightning_data.capture(trainer)

    @guarded
    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        # Only now has Lightning gathered what the last step logged.
        if self._has_stepped and self._reporter and self._reporter.is_due:
            self._report(trainer)

    @guarded
    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        if not self._reporter:
            return
        if isinstance(outputs, Mapping) and hasattr(loss := outputs.get("loss"), "detach"):
            self._losses.append(loss.detach() if loss.requires_grad else loss)  # type: ignore[union-attr]
        if self._restored:  # or it would step its schedulers wrongly at this epoch's end
            trainer.fit_loop._restarting = False
        step = trainer.global_step
        self._has_stepped, self._step = step != self._step, step
        if self._run and self._has_stepped and not _has_more_to_do(trainer, index):
            self._had_chance = True
            self._check(trainer, self._run)

    @guarded
    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._report(trainer)
        if self._run and not self._had_chance:  # an epoch of one step
            self._check(trainer, self._run)

    @guarded
    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._report(trainer, at_once=True)

    @guarded
    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if self._reporter and (news := self._news(trainer).items()):
            self._reporter.add(
                self._step, {n if _HELD_OUT.search(n) else f"val_{n}": v for n, v in news}
            )
            self._reporter.flush()

    @guarded
    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._report(trainer, at_once=True)
        if self._run:
            self._run.finish(trainer.global_step)

    @guarded
    def on_fit_end(self, trainer: Any, module: Any) -> None:
        if self._is_over():
            _logged(trainer).update(self._restored.get("logged", {}))
        if self._minima:
            trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = self._minima
        self._clear()

    @guarded
    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        if self._reporter:
            self._reporter.flush()
        self._clear()

    def _check(self, trainer: Any, run: TrainingRun) -> None:
        if trainer.global_step == trainer.max_steps or not (run.agree() and run.has_work):
            return
        trainer.callback_metrics  # noqa: B018  # gathers this step's values, on every rank
        self._report(trainer, at_once=True)
        run.act(trainer.global_step)
        if run.is_done:
            self._end_fit(trainer)

    def _end_fit(self, trainer: Any) -> None:
        """Stop the trainer. Its minimum epochs and steps are lifted, or it would run on."""
        loop = trainer.fit_loop
        self._minima = self._minima or (loop.min_epochs, loop.epoch_loop.min_steps)
        loop.min_epochs, loop.epoch_loop.min_steps, trainer.should_stop = 0, None, True

    def _write(self, trainer: Any, draft: Path, why: str) -> None:
        self._extras = lightning_data.position(trainer, _group(trainer), self._epoch_randomness)
        self._extras["logged"] = dict(_logged(trainer)) if why == "end" else {}
        try:
            trainer.save_checkpoint(draft / FILE, weights_only=False)
            # A script that keeps a `last.ckpt` may well resume from that.
            for each in trainer.checkpoint_callbacks if why == "stop" else ():
                if getattr(each, "save_last", None) is True and not each.save_weights_only:
                    each._save_last_checkpoint(trainer, each._monitor_candidates(trainer))
        finally:
            self._extras = {}
        if hasattr(writer := trainer.strategy.checkpoint_io, "_executor"):
            writer.teardown()  # waits for a plugin that writes in the background

    def _report(self, trainer: Any, at_once: bool = False) -> None:
        if not self._reporter:
            return
        losses, self._losses, self._has_stepped = self._losses, [], False
        if (news := self._news(trainer)) or losses:
            # Lightning has divided each loss by the number of batches in a step.
            self._reporter.add(self._step, news, losses, trainer.accumulate_grad_batches)
        if at_once:
            self._reporter.flush()

    def _news(self, trainer: Any) -> dict[str, Any]:
        """Return the values logged since the last call, recognised by their new tensors."""
        seen, self._seen = self._seen, dict(_logged(trainer))
        return {n: v for n, v in self._seen.items() if _address(v) != _address(seen.get(n))}


def _address(value: Any) -> int | None:
    return value.data_ptr() if hasattr(value, "data_ptr") else None


def _logged(trainer: Any) -> dict[str, Any]:
    """Return the logged values. `callback_metrics` would compute and reduce them across ranks."""
    return trainer._logger_connector._callback_metrics  # type: ignore[no-any-return]


def _group(trainer: Any) -> Group:
    return Group(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)


def _total_steps(trainer: Any) -> float | None:
    """Return the run's length if known. With manual optimization a batch can be many steps."""
    if trainer.lightning_module.automatic_optimization:
        return float(trainer.estimated_stepping_batches)
    return float(trainer.max_steps) if trainer.max_epochs == -1 else None


def _has_more_to_do(trainer: Any, index: int) -> bool:
    """Whether a validation or an epoch's end is due, which a resume from here would skip."""
    if trainer.is_last_batch or index + 1 == trainer.num_training_batches:
        return True
    every = trainer.val_check_batch if trainer.enable_validation else None
    by_epoch = trainer.check_val_every_n_epoch is not None
    done = index + 1 if by_epoch else trainer.fit_loop.epoch_loop.total_batch_idx + 1
    return bool(every and every > 1 and done % every == 0)


@functools.cache
def _class_for(package: str) -> type:
    def reduce(_: object) -> tuple[object, ...]:  # for the processes that `ddp_spawn` starts
        return _make, (package,)

    __import__(package)
    members = {"__reduce__": reduce, **dict.fromkeys(_UNUSED)}
    return type("MlschedHook", (Hook, sys.modules[package].Callback), members)


def _make(package: str) -> Any:
    return _class_for(package)()


def _start_own_ranks(trainer: Any) -> None:
    """Let Lightning start the ranks of a worker that has several devices.

    It would take a worker's LOCAL_RANK to mean that a launcher has done that.
    """
    is_worker = os.environ.get("LOCAL_WORLD_SIZE") == "1" and GROUP_VARIABLE in os.environ
    if is_worker and "TORCHELASTIC_RUN_ID" not in os.environ and trainer.num_devices > 1:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"):
            os.environ.pop(name, None)


def _callbacks(package: str) -> list[Any]:
    try:
        if are_hooks_on() and safety.is_known(package.partition(".")[0], (2, 2), 2):
            if GROUP_VARIABLE in os.environ:
                trainer = callers_local(
                    "self", lambda each: hasattr(each, "_accelerator_connector")
                )
                _start_own_ranks(trainer)
                if not any(map(safety.is_ours, trainer.callbacks)):
                    elastic_lightning.join_workers(trainer)
            return [_make(package)]
    except Exception as error:
        safety.stand_aside(f"cannot attach to {package} ({error!r})")
    return []


for_lightning = functools.partial(_callbacks, "lightning.pytorch")
for_pytorch_lightning = functools.partial(_callbacks, "pytorch_lightning")
