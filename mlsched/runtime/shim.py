"""Answers `import mlsched` in a job. Nodes put a copy on PYTHONPATH, named `mlsched.py`.

If the job's own environment has mlsched, this steps aside for it.
"""

from __future__ import annotations

import importlib
import os
import sys


def _load() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    shim, path = sys.modules.pop(__name__), sys.path[:]
    sys.path[:] = [entry for entry in path if os.path.abspath(entry) != here]
    try:
        installed = importlib.import_module(__name__)
    except Exception:
        installed = None
    finally:
        sys.path[:] = path
    if not hasattr(installed, "report"):
        sys.modules[__name__] = shim
        runtime = importlib.import_module("_mlsched.reporting")
        vars(shim).update(report=runtime.report, should_stop=runtime.should_stop)


if __name__ == "mlsched":
    _load()
