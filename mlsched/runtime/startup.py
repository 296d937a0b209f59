"""What a job's Python does before its script. It imports little, as every process pays."""

from __future__ import annotations

import os
import sys

from .threads import share_cores

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

#: What the job's flags allow: an early `stop`, to `save` when asked, and a `restart`.
ALLOWS_VARIABLE = "MLSCHED_ALLOWS"
SWITCH_VARIABLE = "MLSCHED_HOOKS"
#: How many workers run this very command, and so have to train as one.
GROUP_VARIABLE = "MLSCHED_GROUP_SIZE"
#: The least and the most of them, as `MIN:MAX`, if the scheduler may change their number.
RANGE_VARIABLE = "MLSCHED_GROUP_RANGE"
#: For a job with a snapshot: the folder that was frozen, and its copy.
ORIGIN_VARIABLE, TREE_VARIABLE = "MLSCHED_SNAPSHOT_OF", "MLSCHED_SNAPSHOT"
#: By the module that a script imports, the hook for it. Lightning finds its own as an entry point.
_HOOKS = {
    "transformers.trainer": "hooks.for_transformers",
    "transformers.training_args": "hooks.elastic_transformers",
    "keras": "hooks.for_keras",
}
#: An offset from SIGRTMIN. A supervisor sends that signal in place of SIGTERM for an early stop.
QUIET_EXIT = 7


def are_hooks_on() -> bool:
    is_off = os.environ.get(SWITCH_VARIABLE, "").lower() in ("off", "0", "false", "no")
    return not is_off and "MLSCHED_CONTROL_DIR" in os.environ


class _HookFinder:
    """An import finder that attaches a hook once the script has imported a trainer."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _HOOKS:
            return None
        others = (each for each in sys.meta_path if not isinstance(each, _HookFinder))
        specs = (
            each.find_spec(name, path, target) for each in others if hasattr(each, "find_spec")
        )
        spec = next(filter(None, specs), None)
        if spec and hasattr(spec.loader, "exec_module") and hasattr(spec.loader, "__dict__"):
            execute = spec.loader.exec_module  # type: ignore[union-attr]

            def execute_and_attach(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and are_hooks_on():
                    _attach(_HOOKS[name], module)

            spec.loader.exec_module = execute_and_attach  # type: ignore[union-attr, method-assign]
        return spec


def _attach(hook: str, module: ModuleType) -> None:
    from importlib import import_module

    from .hooks.safety import stand_aside

    try:
        import_module(f"{__package__}.{hook}").attach(module)
    except Exception as error:
        stand_aside(f"cannot attach to {module.__name__} ({error!r})")


def _exit_quietly(number: int, _frame: object) -> None:
    """Exit at once with status 0, so that `&&` goes on. A save that has begun finishes first."""
    from .writes import has_opened_more

    if has_opened_more():
        from threading import Timer

        Timer(0.02, os.kill, (os.getpid(), number)).start()
        return
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0)


def _fail_if_interrupted() -> None:
    """At exit, change the status to 143 if the job was interrupted, so it does not look done."""
    try:
        with open(os.path.join(os.environ["MLSCHED_CONTROL_DIR"], "interrupted")) as file:
            if str(os.getpid()) not in file.read().split():
                return
        import ctypes

        # Registered with the C library, so that Python first closes the script's files.
        library = ctypes.CDLL(None)
        library["__cxa_atexit"](library._exit, ctypes.c_void_p(128 + 15), None)
        library["__cxa_atexit"](library.fflush, None, None)
    except Exception:
        return


def install() -> None:
    ranks = (os.environ.get(name, "") for name in ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"))
    share_cores(max([1, *map(int, filter(str.isdecimal, ranks))]))
    if origin := os.environ.get(ORIGIN_VARIABLE):
        from .frozen_imports import redirect

        redirect(origin, os.environ[TREE_VARIABLE])
    if not are_hooks_on():
        return
    sys.meta_path.insert(0, _HookFinder())
    if "stop" in (allows := os.environ.get(ALLOWS_VARIABLE, "")):
        from . import writes

        writes.watch()
        _HOOKS["torch.serialization"] = "writes"
    if allows:
        import atexit
        import signal

        atexit.register(_fail_if_interrupted)
        try:  # noqa: SIM105
            signal.signal(signal.SIGRTMIN + QUIET_EXIT, _exit_quietly)
        except ValueError:
            pass  # in an interpreter that another program has started in a thread
