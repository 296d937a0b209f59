"""The hook for Keras's `fit`, on any of its backends."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import keras

from ..step_folders import job_folder
from . import keras_state, randomness, safety
from .curves import Reporter
from .frames import callers_local
from .groups import Group
from .lines import Line, settings_of
from .runs import TrainingRun, allowed, has_own_handler
from .safety import guarded

_REMEDY = "Fit it under a strategy for several workers, such as MultiWorkerMirroredStrategy."
#: Within an epoch Keras has only a running mean, which is worth giving if the epoch is long.
_MIDWAY_SECONDS = 10.0
_LEAVE_THE_RATE = (
    *("BackupAndRestore", "CSVLogger", "EarlyStopping", "History", "ModelCheckpoint"),
    *("ProgbarLogger", "TensorBoard", "TerminateOnNaN"),
)


class Hook(keras.callbacks.Callback):  # type: ignore[misc]
    _is_explicit = False
    #: Without this, Keras would wait for the device after each step.
    async_safe = True

    def __init__(self, others: list[Any], initial_epoch: int) -> None:
        super().__init__()
        self._is_off = False
        self._others, self._epoch = others, initial_epoch
        self._reporter: Reporter | None = None
        self._run: TrainingRun | None = None
        #: The steps before this epoch, and those taken in it.
        self._base = self._batch = 0
        self._midway: tuple[int, dict[str, Any]] | None = None
        self._valued_at = time.monotonic()
        self._epoch_randomness: dict[str, Any] = {}
        self._restored: dict[str, Any] | None = None
        #: What `fit` returns: the epochs of earlier attempts and of this one, with their values.
        self._history: list[tuple[int, dict[str, Any]]] = []
        self._has_resumed = False
        self._batches: Any = None

    @guarded
    def on_train_begin(self, logs: Any = None) -> None:
        rank, processes = _place_among_processes(model := self.model)
        safety.require_one_group(processes, _REMEDY)
        own_start = model._initial_epoch or self._epoch
        steps, epochs = self.params.get("steps"), self.params.get("epochs")
        self._base = own_start * (steps or 0)
        allows, line, saved = allowed() if processes == 1 else frozenset(), None, None
        if any(isinstance(each, keras.callbacks.BackupAndRestore) for each in self._others):
            allows &= {"stop"}  # it saves and resumes by itself
        folder = job_folder() or Path()
        if "save" in allows:
            self._batches = callers_local("epoch_iterator", lambda each: each is not None)
            line = Line(folder, Group(), (_describe(model), steps, epochs), own_start)
            saved = line.latest(is_sharded=False)
        if saved:
            self._resume(model, saved.path, epochs if saved.is_finished else None)
            if saved.is_finished:
                return
        step = self._base + self._batch
        if allows:
            self._run = TrainingRun(
                line or folder,
                Group(),
                step=step,
                write=self._write,
                allows=allows,
                passes_sigterm_on=has_own_handler(),
            )
        self._reporter = Reporter(
            rank == 0, lambda: getattr(model.optimizer, "learning_rate", None)
        )
        self._reporter.begin(
            step, steps and epochs * steps, Line.has_resumed, self._is_rate_fixed(), gives_all=True
        )

    def _is_rate_fixed(self) -> bool:
        """Whether there is no schedule, and no callback that might be one."""
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        return not callable(getattr(optimizer, "_learning_rate", None)) and all(
            type(each).__name__ in _LEAVE_THE_RATE or safety.is_ours(each) for each in self._others
        )

    def _resume(self, model: Any, path: Path, past_last_epoch: int | None) -> None:
        batches = self._batches
        if not (model.built and getattr(model.optimizer, "built", True)):
            model._symbolic_build(iterator=batches)
            batches.reset()
        self._restored = state = keras_state.load(path, model, self._others)
        self._base, self._batch, self._history = state["base"], state["batch"], state["history"]
        model._initial_epoch, self._has_resumed = past_last_epoch or state["epoch"], True
        if past_last_epoch:
            randomness.restore(state["randomness"])
            return
        vars(batches.data_adapter).update(state["shuffle"])
        enumerate_batches = batches._enumerate_iterator

        def pass_over_what_is_done() -> Iterator[Any]:
            del batches._enumerate_iterator
            for entry in enumerate_batches():  # (first step, ..., iterator of batches)
                if entry[0] >= state["batch"]:
                    yield entry
                else:
                    list(itertools.islice(entry[-1], batches.steps_per_execution))

        batches._enumerate_iterator = pass_over_what_is_done

    @guarded
    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch
        if self._restored:
            randomness.restore(self._restored["epoch_randomness"])
            keras_state.restore_metrics(self.model, self._restored)
        if self._run:
            self._epoch_randomness = randomness.capture()

    @guarded
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._reporter:
            return
        if self._restored:
            randomness.restore(self._restored["randomness"])
            self._restored = None
        self._batch, step = batch, self._base + batch
        if self._midway and time.monotonic() - self._valued_at >= _MIDWAY_SECONDS:
            self._give(self._base + self._midway[0], self._midway[1])
        self._reporter.tick(step)
        if self._run and self._run.agree() and self._run.has_work:
            self._give(step, {})
            self._run.act(step)
            self.model.stop_training |= self._run.is_done

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Keras may call this from another thread."""
        self._midway = max(self._midway or (0, {}), (batch + 1, logs or {}), key=lambda e: e[0])

    @guarded
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        taken = self._midway[0] if self._midway else self._batch
        self._base += min(taken, self.params.get("steps") or taken)
        self._batch = 0
        self._history.append((epoch, dict(logs or {})))
        self._give(self._base, logs or {})
        self._midway = None

    @guarded
    def finish(self, history: Any) -> None:
        if self._has_resumed:
            self.model._initial_epoch = None
            history.epoch, history.history = [epoch for epoch, _ in self._history], {}
            for name, value in (item for _, logs in self._history for item in logs.items()):
                history.history.setdefault(name, []).append(value)
        if self._run:
            self._run.finish(self._base)

    def _give(self, step: int, values: dict[str, Any]) -> None:
        if self._reporter:
            self._reporter.add(step, dict(values))
            self._reporter.flush()
            self._valued_at = time.monotonic()

    def _write(self, draft: Path, why: str) -> None:
        place = {"epoch": self._epoch, "base": self._base, "batch": self._batch}
        chance = {"randomness": randomness.capture(), "epoch_randomness": self._epoch_randomness}
        # Keras seeds an epoch's order with a count of its own.
        chance["shuffle"] = {
            n: v for n, v in vars(self._batches.data_adapter).items() if n == "_epoch"
        }
        keras_state.save(
            draft, self.model, self._others, {**place, **chance, "history": self._history}
        )


def _describe(model: Any) -> object:
    """Identify a model without names, which Keras numbers, or shapes, which may be unknown."""
    layers = [(type(each).__name__, settings_of(vars(each))) for each in model._flatten_layers()]
    rate = model.optimizer and settings_of(model.optimizer.get_config())
    return [(kind, [s for s in own if s[0] != "built"]) for kind, own in layers], rate


def _place_among_processes(model: Any) -> tuple[int, int]:
    backend = keras.backend.backend()
    if backend == "jax":
        return sys.modules["jax"].process_index(), sys.modules["jax"].process_count()
    if backend == "torch":
        dist = sys.modules["torch"].distributed
        is_joined = dist.is_available() and dist.is_initialized()
        return (dist.get_rank(), dist.get_world_size()) if is_joined else (0, 1)
    resolver = getattr(getattr(model, "distribute_strategy", None), "cluster_resolver", None)
    if not (resolver and (tasks := resolver.cluster_spec().as_dict())):
        return 0, 1
    is_first = resolver.task_type == ("chief" if "chief" in tasks else "worker")
    return resolver.task_id if is_first else 1, sum(map(len, tasks.values()))


def _is_known() -> bool:
    return safety.is_known("keras", (3, 8), 3)


def attach(module: ModuleType) -> None:
    if not _is_known():
        return
    original = module.Model.fit
    signature = inspect.signature(original)

    @functools.wraps(original)
    def fit(*args: Any, **kwargs: Any) -> Any:
        try:
            call = signature.bind(*args, **kwargs)
        except TypeError:
            call = None
        given = call and call.arguments.get("callbacks")
        if not call or isinstance(given, keras.callbacks.CallbackList) or not _is_known():
            return original(*args, **kwargs)
        others = keras.tree.flatten(given) if given else []
        hook = Hook(others, call.arguments.get("initial_epoch", 0))
        call.arguments["callbacks"] = [*others, hook]
        hook.finish(history := original(*call.args, **call.kwargs))
        return history

    module.Model.fit = fit
