"""An explicit callback for Lightning's Trainer, which reports, stops and saves checkpoints.

Trainer(callbacks=[Callback()]).fit(model, ckpt_path=resume_from())
"""

from importlib import import_module
from importlib.util import find_spec

from mlsched.runtime.hooks.for_lightning import FILE, Hook
from mlsched.runtime.step_folders import newest

__all__ = ["Callback", "resume_from"]


def _bases() -> list[type]:
    """Return the Callback class of each installed package, since each accepts only its own."""
    names = ("lightning.pytorch", "pytorch_lightning")
    installed = [name for name in names if find_spec(name.partition(".")[0])]
    return [import_module(name).Callback for name in installed or names]


def resume_from() -> str | None:
    """The job's newest whole checkpoint, for `ckpt_path`. None at first, and outside mlsched."""
    return newest(FILE)


class Callback(Hook, *_bases()):  # type: ignore[misc]
    """Reports what `fit` logs, and saves every `save_every` seconds and when asked to stop.

    After a stop that does not mean that the work is done, `fit` raises `SystemExit(0)`.
    """

    _is_explicit = True

    def __init__(self, *, save_every: float = 300.0) -> None:
        super().__init__()
        self._save_every = save_every
