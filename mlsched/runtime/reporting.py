"""A job's side of the control folder: `report`, `should_stop` and `announce`."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import json
import os
import select
import time
from collections.abc import Mapping

#: Names the folder through which a job and its supervisor talk.
CONTROL_VARIABLE = "MLSCHED_CONTROL_DIR"
#: Writes to a pipe up to this size are never interleaved, whoever else is writing.
_ATOMIC_BYTES = 4096
_ENCODER = json.JSONEncoder(separators=(",", ":"))

#: After these the job has ended well, so the code after the training runs.
FINAL_STOPS = ("converged", "target", "halved")

_pipe: int | None = None
#: Reports kept while the pipe is full, with their sequence numbers: the latest of each set of
#: names, and those with the lowest and the highest value of each name.
_unsent: dict[object, tuple[int, dict[str, float]]] = {}
_count = 0
_listening: int | None = None
#: The step of the latest report, and of the latest before an early stop was heard.
_step: float | None = None
_stopped_at: float | None = None
#: Whether the script itself has called `should_stop`. A trainer's hook then leaves stops to it.
script_asks = False


def report(step: object = None, **metrics: object) -> None:
    """Tell the scheduler how training is going, as in `report(step=i, loss=loss)`.

    Values may be numbers or one-element tensors; others are left out. This never blocks and never
    raises, and outside mlsched it does nothing.
    """
    global _step
    with contextlib.suppress(Exception):
        if CONTROL_VARIABLE not in os.environ:
            return
        if isinstance(step, dict):  # `report({...})`, as other loggers are called
            metrics, step = {**step, **metrics}, None
        values = as_numbers({"step": step, **metrics})
        _step = values.get("step", _step)
        send([{**values, "time": time.time()}])


def as_numbers(metrics: Mapping[str, object]) -> dict[str, float]:
    values = {}
    for name, value in metrics.items():
        try:
            item = getattr(value, "item", None)  # float() warns on a tensor with gradients
            values[name] = float(item() if item else value)  # type: ignore[arg-type]
        except Exception:
            continue
    return values


def send(reports: list[dict[str, float]]) -> None:
    global _pipe, _count
    if _pipe is None:
        # Opened for reading too, so that a write can never raise SIGPIPE.
        path = os.path.join(os.environ[CONTROL_VARIABLE], "reports")
        _pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        atexit.register(_send_last, _pipe)
    with contextlib.suppress(BlockingIOError):
        _send_unsent(_pipe)
        while reports:
            reports = reports[_send_some(_pipe, reports) :]
    for values in reports:
        _count += 1
        _unsent[tuple(values)] = entry = (_count, values)
        for name in values.keys() - {"step", "time"}:
            for sign in (1, -1):
                record = _unsent.get((name, sign))
                if sign * values[name] < (sign * record[1][name] if record else float("inf")):
                    _unsent[name, sign] = entry


def _send_some(pipe: int, reports: list[dict[str, float]]) -> int:
    """Send as many reports as fit one write, which wakes the supervisor once. Returns how many."""
    lines, count = _lines(reports[0]), 1
    size = sum(map(len, lines))
    for more in map(_lines, reports[1:]):
        if (size := size + sum(map(len, more))) > _ATOMIC_BYTES:
            break
        lines, count = lines + more, count + 1
    for data in [b"".join(lines)] if count > 1 else lines:
        os.write(pipe, data)
    return count


def _send_unsent(pipe: int) -> None:
    for count, values in sorted(dict(_unsent.values()).items()):
        _send_some(pipe, [values])
        for key in [key for key, entry in _unsent.items() if entry[0] == count]:
            del _unsent[key]


def _send_last(pipe: int) -> None:
    """At exit, send the final and best values that a full pipe has kept back."""
    with contextlib.suppress(Exception):
        while _unsent and select.select([], [pipe], [], 1.0)[1]:
            with contextlib.suppress(BlockingIOError):
                _send_unsent(pipe)


def _lines(values: dict[str, float]) -> list[bytes]:
    line = _ENCODER.encode(values).encode() + b"\n"
    if len(line) <= _ATOMIC_BYTES:
        return [line]
    common = {name: value for name, value in values.items() if name in ("step", "time", "_hook")}
    rest = [item for item in values.items() if item[0] not in common]
    if len(rest) < 2:
        return []
    middle = len(rest) // 2
    return _lines({**common, **dict(rest[:middle])}) + _lines({**common, **dict(rest[middle:])})


def should_stop() -> bool:
    """Whether the scheduler wants this job to save its work and exit. False outside mlsched."""
    global script_asks, _stopped_at
    if CONTROL_VARIABLE not in os.environ:
        return False
    script_asks = True
    listen()
    if _step is not None and _stopped_at is not None and _step < _stopped_at:
        # If this is the next fold, the supervisor is about to take back the last one's stop.
        _stopped_at, give_up = None, time.monotonic() + 2
        while read_control("stop") in FINAL_STOPS and time.monotonic() < give_up:
            time.sleep(0.01)
    if not os.path.exists(_control("stop")):
        return False
    _stopped_at = _step if read_control("stop") in FINAL_STOPS else None
    acknowledge()
    return True


def listen() -> None:
    """Have the supervisor ask before it signals, for as long as this process holds the lock."""
    global _listening
    if _listening is None:
        with contextlib.suppress(OSError):
            _listening = os.open(_control("listening"), os.O_CREAT | os.O_RDWR | os.O_APPEND, 0o600)
            os.write(_listening, b"%d\n" % os.getpid())
            fcntl.flock(_listening, fcntl.LOCK_SH)


def stop_listening() -> None:
    global _listening
    if _listening is not None:
        fcntl.flock(_listening, fcntl.LOCK_UN)  # forked data loaders share the lock
        os.close(_listening)
        _listening = None


def acknowledge() -> None:
    with contextlib.suppress(OSError):
        os.close(os.open(_control("heard"), os.O_CREAT | os.O_WRONLY, 0o600))


def forget_early_stop() -> None:
    """At the start of a run of training, drop an early stop that was meant for the last one."""
    if read_control("stop") in FINAL_STOPS:
        with contextlib.suppress(OSError):
            os.unlink(_control("stop"))


def _control(name: str) -> str:
    return os.path.join(os.environ.get(CONTROL_VARIABLE, os.devnull), name)


def read_control(name: str) -> str:
    """What the supervisor has written under that name, if anything."""
    with contextlib.suppress(OSError), open(_control(name)) as file:
        return file.read()
    return ""


def limit_workers(counts: list[int]) -> None:
    """For an elastic job: tell the scheduler that only these numbers of workers will do."""
    with open(_control(".workers"), "w") as file:
        print(*counts, file=file)
    os.replace(_control(".workers"), _control("workers"))


def announce(port: int = 0, cores: int = 0, details: dict[str, str] | None = None) -> None:
    """For a persistent job: tell the scheduler where it answers, and how many cores it wants."""
    with open(_control("announcements"), "a") as pipe:
        pipe.write(_ENCODER.encode({"port": port, "cores": cores, "details": details or {}}) + "\n")
