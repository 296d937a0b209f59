"""`report` and `should_stop`.

Nodes hand a copy of this file to jobs whose environment lacks mlsched. So it imports nothing but
the standard library, and keeps to what Python 3.7 understands.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import select
import time

#: Names the folder through which a job and its supervisor talk.
CONTROL_VARIABLE = "MLSCHED_CONTROL_DIR"
#: Writes to a pipe up to this size are never interleaved, whoever else is writing.
_ATOMIC_BYTES = 4096

_pipe: int | None = None
#: The latest report of each set of names, while the pipe has had no room for it.
_unsent: dict[tuple[str, ...], list[bytes]] = {}
_marks: set[str] = set()


def report(step: object = None, **metrics: object) -> None:
    """Tell the scheduler how training is going, as in `report(step=i, loss=loss)`.

    Values may be numbers or one-element tensors; others are left out. This never blocks and never
    raises, and outside mlsched it does nothing.
    """
    global _pipe
    try:
        folder = os.environ.get(CONTROL_VARIABLE)
        if not folder:
            return
        if isinstance(step, dict):  # as other loggers are called
            metrics, step = {**step, **metrics}, None
        values = {}
        for name, value in {"step": step, **metrics}.items():
            with contextlib.suppress(Exception):
                item = getattr(value, "item", None)  # float() warns on a tensor with gradients
                values[name] = float(item() if item else value)  # type: ignore[arg-type]
        values["time"] = time.time()
        if _pipe is None:
            # Opened for reading too, so that a write can never raise SIGPIPE.
            _pipe = os.open(os.path.join(folder, "reports"), os.O_RDWR | os.O_NONBLOCK)
            atexit.register(_send_last, _pipe)
        names = tuple(values)
        _unsent[names] = lines = _lines(values)
        for line in lines:
            os.write(_pipe, line)
        del _unsent[names]
    except Exception:
        pass


def _send_last(pipe: int) -> None:
    """A flood loses reports, but a run's final values should not be among them."""
    with contextlib.suppress(Exception):
        for lines in _unsent.values():
            for line in lines:
                if not select.select([], [pipe], [], 1.0)[1]:
                    return
                os.write(pipe, line)


def _lines(values: dict[str, float]) -> list[bytes]:
    line = json.dumps(values, separators=(",", ":")).encode() + b"\n"
    if len(line) <= _ATOMIC_BYTES:
        return [line]
    common = {name: value for name, value in values.items() if name in ("step", "time")}
    rest = [item for item in values.items() if item[0] not in common]
    if len(rest) < 2:
        return []
    middle = len(rest) // 2
    return _lines({**common, **dict(rest[:middle])}) + _lines({**common, **dict(rest[middle:])})


def should_stop() -> bool:
    """Whether the scheduler wants this job to save its work and exit. False outside mlsched."""
    folder = os.environ.get(CONTROL_VARIABLE)
    if not folder:
        return False
    _mark(folder, "listening")
    asked = os.path.exists(os.path.join(folder, "stop"))
    if asked:
        _mark(folder, "heard")
    return asked


def read_control(name: str) -> str:
    """What the supervisor has written under that name, if anything."""
    folder = os.environ.get(CONTROL_VARIABLE)
    with contextlib.suppress(OSError, TypeError), open(os.path.join(folder, name)) as file:  # type: ignore[arg-type]
        return file.read()
    return ""


def _mark(folder: str, name: str) -> None:
    if name not in _marks:
        with contextlib.suppress(OSError):
            os.close(os.open(os.path.join(folder, name), os.O_CREAT | os.O_WRONLY, 0o600))
            _marks.add(name)
