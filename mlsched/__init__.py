"""A scheduler for your own ML machines that knows what each job is learning."""

from typing import TYPE_CHECKING

from mlsched.errors import BadInput, MlschedError, NotAllowed, UnknownJob, Unreachable
from mlsched.runtime.reporting import report, should_stop

if TYPE_CHECKING:
    from mlsched.api.client import Client
    from mlsched.api.job import Job

__version__ = "0.2.0"
__all__ = [
    "BadInput",
    "Client",
    "Job",
    "MlschedError",
    "NotAllowed",
    "UnknownJob",
    "Unreachable",
    "report",
    "should_stop",
]


def __getattr__(name: str) -> object:
    # A training script that only reports should not pay for importing Redis.
    if name in ("Client", "Job"):
        from importlib import import_module

        return getattr(import_module(f"mlsched.api.{name.lower()}"), name)
    raise AttributeError(f"module 'mlsched' has no attribute {name!r}")
