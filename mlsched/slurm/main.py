"""The entry of Slurm's commands. Errors and exit statuses are Slurm's, and not mlsched's."""

import gc
import os
import sys
from importlib import import_module

from mlsched.errors import MlschedError
from mlsched.runtime.reporting import CONTROL_VARIABLE
from mlsched.slurm.options import UsageError

_SUBMITTING = ("sbatch", "srun", "salloc")


def _jobs_own_srun() -> str | None:
    """Inside a Slurm job, its own `srun` starts steps. That hands back what is not for it."""
    path = f"{os.environ.get(CONTROL_VARIABLE)}/srun"
    return path if sys.argv[0] != "-c" and os.path.exists(path) else None


def main(name: str) -> int:
    if name == "srun" and (own := _jobs_own_srun()):
        os.execv(own, [own, *sys.argv[1:]])
    gc.set_threshold(200_000)
    # msgspec imports this if it is installed, but needs it only before Python 3.11.
    sys.modules.setdefault("typing_extensions", None)  # type: ignore[arg-type]
    from mlsched.slurm.console import say

    try:
        status = int(import_module(f"mlsched.slurm.commands.{name}").run(sys.argv[1:]) or 0)
        sys.stdout.flush()
    except (BrokenPipeError, KeyboardInterrupt) as error:
        status = 130 if isinstance(error, KeyboardInterrupt) else 0
    except (MlschedError, OSError) as error:
        say(name, f"error: {error}")
        status = 255 if isinstance(error, UsageError) and name in _SUBMITTING else 1
    os._exit(status)  # a thread may be waiting for input
