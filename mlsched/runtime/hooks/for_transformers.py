"""The hook for Hugging Face's Trainer."""

from __future__ import annotations

import contextlib
import functools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from transformers.trainer_callback import TrainerCallback, TrainerState
from transformers.trainer_utils import TrainOutput, get_last_checkpoint

from ..step_folders import job_folder, newest_first
from . import elastic_transformers, safety
from .curves import Reporter, torch_rate
from .frames import callers_local
from .groups import Group
from .lines import Line, Saved, settings_of
from .runs import ALL, TrainingRun, allowed, has_own_handler
from .safety import guarded

_OUTPUT = "output.json"
_REMEDY = "Start the script with torchrun, and without GPUs give it use_cpu=True."
_CONSTANT = ("constant", "constant_with_warmup")
#: The arguments that a search might vary. Others differ by rank, or by attempt.
_SETTINGS = (
    *("learning_rate", "weight_decay", "seed", "num_train_epochs", "max_steps", "warmup_steps"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "label_smoothing_factor"),
)


class Hook(TrainerCallback):  # type: ignore[misc]
    _is_explicit = False
    _save_every: float | None = None

    def __init__(self) -> None:
        self._is_off = False
        self._reporter: Reporter | None = None
        self._run: TrainingRun | None = None
        self._line: Line | None = None
        #: Whether the script looks for a checkpoint of its own to resume from.
        self._looks_for_own = False
        self._output: Any = None
        self._checked = -1

    @guarded
    def prepare(self, trainer: Any, arguments: dict[str, Any]) -> Saved | None:
        """Before `train`, find the checkpoint to resume from, if there is one."""
        args, group = trainer.args, _group(trainer)
        safety.require_one_group(group.size, _REMEDY)
        self._line, self._looks_for_own = None, "resume_from_checkpoint" in arguments
        is_trial = arguments.get("trial") is not None
        if "save" not in allowed() or is_trial or not (group.can_confer and _can_resume()):
            return None
        if (own := arguments.get("resume_from_checkpoint")) is True:
            own = get_last_checkpoint(args.output_dir) or own
        shapes = [(name, tuple(each.shape)) for name, each in trainer.model.named_parameters()]
        settings = settings_of({name: getattr(args, name, None) for name in _SETTINGS})
        self._line = Line(job_folder() or Path(), group, (shapes, settings), own)
        return self._line.latest(_is_sharded(trainer))

    @guarded
    def restore_finished(self, trainer: Any, saved: Saved) -> Any:
        """Load a finished run and return its output. Resuming it would take one step too many."""
        checkpoint = saved.path / f"checkpoint-{saved.step}"
        output = TrainOutput(*json.loads((saved.path / _OUTPUT).read_bytes()))
        trainer._load_from_checkpoint(str(checkpoint))
        trainer.state = TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))
        state, args = trainer.state, trainer.args
        state.is_world_process_zero = args.process_index == 0
        state.is_local_process_zero = args.local_process_index == 0
        return output

    @guarded
    def finish(self, trainer: Any, output: Any) -> None:
        run, self._run, self._output = self._run, None, output
        if run and self._line and not _is_sharded(trainer):
            run.finish(trainer.state.global_step)

    @guarded
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not (folder := job_folder()):
            return
        trainer = callers_local("self", lambda each: hasattr(each, "_save_checkpoint"))
        group, allows, step = _group(trainer), allowed(), state.global_step
        if self._is_explicit:
            safety.require_one_group(group.size, _REMEDY)
            if group.is_first and not step and newest_first(folder):
                safety.say("starting from step 0; use resume_from() to resume")
        allows = ALL if self._is_explicit else allows if self._line else allows & {"stop"}
        self._run, self._checked = None, -1
        if allows and group.can_confer:
            self._run = TrainingRun(
                self._line or folder,
                group,
                step=step,
                write=functools.partial(self._write, trainer),
                allows=allows,
                save_every=self._save_every,
                passes_sigterm_on=not self._is_explicit and has_own_handler(),
            )
        self._reporter = Reporter(group.is_first, lambda: torch_rate(trainer.optimizer))
        is_fixed = args.lr_scheduler_type in _CONSTANT and getattr(
            trainer, "_created_lr_scheduler", False
        )
        self._reporter.begin(step, state.max_steps, Line.has_resumed, is_fixed)

    @guarded
    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Before the loader draws a seed, which is where a resume restores the random state.
        self._check(state)

    @guarded
    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._check(state)

    @guarded
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._reporter and (state.global_step != state.max_steps):
            self._reporter.tick(state.global_step)
        elif self._reporter:
            self._reporter.add(state.global_step, {})
        # The trainer cannot be told to leave out a step that it has begun.
        if self._run and self._run.is_done:
            self._run.act(state.global_step)
            control.should_training_stop = control.should_log = True
            # As at a run's last step.
            control.should_save |= args.save_strategy == "steps"
            control.should_evaluate |= args.eval_strategy == "steps"

    @guarded
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if self._reporter:
            # The closing summary's `train_loss` is a mean over the run, not a point of the curve.
            self._reporter.add(state.global_step, {} if "total_flos" in logs else logs)
            self._reporter.flush()

    def _check(self, state: Any) -> None:
        """Save or stop if asked. Called before a step, once the last one's evaluation is over."""
        is_new, self._checked = state.global_step != self._checked, state.global_step
        run = self._run
        if not (run and is_new and run.agree() and run.has_work and not run.is_done):
            return
        if self._reporter:
            self._reporter.add(state.global_step, {})
            self._reporter.flush()
        try:
            run.act(state.global_step)
        except SystemExit:
            distributed = sys.modules["torch.distributed"]
            if distributed.is_available() and distributed.is_initialized():
                distributed.destroy_process_group()
            raise

    def _write(self, trainer: Any, draft: Path, why: str) -> None:
        """Save a checkpoint that is not uploaded, and never taken for the best model."""
        args = trainer.args
        ours = {"save_strategy": type(args.save_strategy)("no"), "push_to_hub": False}
        with _changed(args, output_dir=str(draft), save_only_model=why == "end", **ours):
            _save_checkpoint(trainer)
        if why == "end" and args.process_index == 0:
            (draft / _OUTPUT).write_text(json.dumps(list(self._output), default=float))
        if why == "stop" and self._looks_for_own and args.save_strategy != "no":
            # With no rotation, as an earlier one may be the best so far.
            with _changed(args, save_total_limit=None, **ours):
                _save_checkpoint(trainer)
            trainer.callback_handler.on_save(args, trainer.state, trainer.control)


def _save_checkpoint(trainer: Any) -> None:
    best = trainer.state.best_model_checkpoint
    trainer._save_checkpoint(trainer.model, trial=None)
    trainer.state.best_model_checkpoint = best


@contextlib.contextmanager
def _changed(args: Any, **values: object) -> Iterator[None]:
    before = {name: getattr(args, name) for name in values}
    vars(args).update(values)
    try:
        yield
    finally:
        vars(args).update(before)


def _group(trainer: Any) -> Group:
    return Group(trainer.args.process_index, trainer.args.world_size, trainer.args.device)


def _is_sharded(trainer: Any) -> bool:
    return bool(trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)


def _can_resume() -> bool:
    """Whether a checkpoint could be loaded. Some versions refuse to with an old torch."""
    try:
        getattr(sys.modules["transformers.trainer"], "check_torch_load_is_safe", bool)()
    except ValueError:
        safety.say("saving no checkpoints, as this transformers loads none with a torch before 2.6")
        return False
    return True


def _hook_of(trainer: Any) -> Hook | None:
    """Add a fresh hook, unless the script has its own. It stays, to report a last `evaluate`."""
    callbacks = trainer.callback_handler.callbacks
    callbacks[:] = [each for each in callbacks if type(each) is not Hook]
    if any(map(safety.is_ours, callbacks)) or not _is_known():
        return None
    callbacks.append(hook := Hook())
    return hook


def _is_known() -> bool:
    return safety.is_known("transformers", (4, 48), 5)


def attach(module: ModuleType) -> None:
    if not _is_known():
        return
    original = module.Trainer.train

    @functools.wraps(original)
    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (hook := _hook_of(self)):
            return original(self, *args, **kwargs)
        given = dict(zip(("resume_from_checkpoint", "trial"), args))  # noqa: B905
        saved = hook.prepare(self, given | kwargs)
        if saved and saved.is_finished:
            if output := hook.restore_finished(self, saved):
                return output
        elif saved and args:
            args = (str(saved.path / f"checkpoint-{saved.step}"), *args[1:])
        elif saved:
            kwargs["resume_from_checkpoint"] = str(saved.path / f"checkpoint-{saved.step}")
        split = elastic_transformers.settle(self, _group(self), bool(saved and saved.is_finished))
        with elastic_transformers.sharing(self, split):
            output = original(self, *args, **kwargs)
        hook.finish(self, output)
        return output

    module.Trainer.train = train
