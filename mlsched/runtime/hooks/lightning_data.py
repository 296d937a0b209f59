"""Resuming in the middle of an epoch, where Lightning by itself would start the data again."""

from __future__ import annotations

from typing import Any

from . import elastic, randomness
from .groups import Group


def _loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)


def _generators(trainer: Any) -> list[Any]:
    found = (getattr(loader, "generator", None) for loader in _loaders(trainer))
    return [each for each in found if hasattr(each, "get_state")]


def capture(trainer: Any) -> dict[str, Any]:
    return randomness.capture(_generators(trainer))


def position(trainer: Any, group: Group, at_epoch_start: dict[str, Any] | None) -> dict[str, Any]:
    """Gather the random state of every rank, since only the first one writes."""
    own = (at_epoch_start, capture(trainer))
    return {"randomness": [group.share(own, source) for source in range(group.size)]}


def count_last_batch(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """Count the last batch as completed in the checkpoint, which Lightning before 2.5 omits."""
    if hasattr(trainer.fit_loop.epoch_loop, "restarted_on_train_batch_end"):
        return
    loop = checkpoint["loops"]["fit_loop"]
    progress = loop["epoch_loop.batch_progress"]
    if progress["total"]["completed"] < progress["total"]["processed"]:
        progress["total"]["completed"] += 1
        progress["current"]["completed"] += 1
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += 1


def _is_midway(loop: Any) -> bool:
    progress = loop.epoch_loop.batch_progress
    return not progress.is_last_batch and 0 < progress.current.processed < loop.max_batches


def resumes_midway(trainer: Any) -> bool:
    return trainer.fit_loop.restarting and _is_midway(trainer.fit_loop)


def resume(trainer: Any, saved: dict[str, Any]) -> dict[str, Any] | None:
    """Draw the epoch's order again, and pass over what has been trained on.

    Returns the random state with which the epoch began.
    """
    states = saved.get("randomness", ())
    if len(states) != trainer.world_size and not (states and elastic.worker_range()):
        return None  # with another number of ranks, each has another share of the data
    at_epoch_start, at_save = states[trainer.global_rank % len(states)]
    loop, generators = trainer.fit_loop, _generators(trainer)
    fetcher, progress = loop._data_fetcher, loop.epoch_loop.batch_progress
    keeps_own_place = any(hasattr(each, "load_state_dict") for each in _loaders(trainer))
    if at_epoch_start and _is_midway(loop) and not keeps_own_place and hasattr(fetcher, "batches"):
        for loader in _loaders(trainer):
            batches = getattr(loader, "batch_sampler", None)
            for sampler in (getattr(loader, "sampler", None), getattr(batches, "sampler", None)):
                if set_epoch := getattr(sampler, "set_epoch", None):
                    set_epoch(loop.epoch_progress.current.processed)
        randomness.restore(at_epoch_start, generators)
        if trainer.current_epoch:  # the first epoch's iterator is made before that epoch starts
            iter(fetcher)
        for _ in range(progress.current.processed):
            next(fetcher, None)
        fetcher.fetched -= progress.current.processed  # Lightning is about to add them
    randomness.restore(at_save, generators)
    return at_epoch_start  # type: ignore[no-any-return]
