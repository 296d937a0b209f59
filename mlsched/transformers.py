"""An explicit callback for the Hugging Face Trainer, which reports, stops and saves checkpoints.

Trainer(..., callbacks=[Callback()]).train(resume_from_checkpoint=resume_from())
"""

from mlsched.runtime.hooks.for_transformers import Hook
from mlsched.runtime.step_folders import newest

__all__ = ["Callback", "resume_from"]


def resume_from() -> str | None:
    """The job's newest whole checkpoint, for `resume_from_checkpoint`.

    None at first, and outside mlsched.
    """
    return newest("checkpoint-{step}")


class Callback(Hook):
    """Reports what the trainer logs, and saves every `save_every` seconds and when asked to stop.

    After a stop that does not mean that the work is done, `train` raises `SystemExit(0)`.
    """

    _is_explicit = True

    def __init__(self, *, save_every: float = 300.0) -> None:
        super().__init__()
        self._save_every = save_every
