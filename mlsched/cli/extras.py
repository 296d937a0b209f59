"""Checks for what only some commands need: optional packages, and Linux."""

import sys
from importlib.util import find_spec

from mlsched.errors import BadInput

INSTALL = "pip install '.[all]'"


def need(purpose: str, *packages: str) -> None:
    if missing := [name for name in packages if not find_spec(name)]:
        verb = "comes" if len(missing) == 1 else "come"
        raise BadInput(f"{purpose} needs {', '.join(missing)}, which {verb} with: {INSTALL}")


def need_estimator(purpose: str) -> None:
    need(purpose, "torch", "scipy")


def need_serving() -> None:
    """Check for the packages of a service that runs in the submitter's own environment."""
    need("serving", "torch", "uvicorn", "uvloop", "httptools")


def need_linux() -> None:
    if sys.platform != "linux":
        raise BadInput(
            "nodes and the scheduler need Linux; from here, use a cluster through MLSCHED_URL"
        )
