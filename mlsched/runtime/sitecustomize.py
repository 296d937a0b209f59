"""Run by every Python of a job as it starts. Nodes put a copy on PYTHONPATH."""

import os
import sys


def _run_the_users_own():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    places = [(at, entry) for at, entry in enumerate(sys.path) if os.path.abspath(entry) == here]
    for at, _ in reversed(places):
        del sys.path[at]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if __name__ not in str(error):
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        for at, entry in places:
            sys.path.insert(at, entry)


if __name__ == "sitecustomize":
    _kept = sys.modules[__name__]  # Python 2 clears a module that nothing refers to
    if sys.version_info[:2] >= (3, 9) and "MLSCHED_CONTROL_DIR" in os.environ:
        __import__("_mlsched.startup").startup.install()
    _run_the_users_own()
