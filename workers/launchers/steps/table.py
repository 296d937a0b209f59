"""The steps that are running, as files in the control folder.

Each `srun` keeps a lock on its own file, so what it holds is free once it has ended in any way.
"""

import fcntl
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from .layout import Share

_PREFIX = "step."


def _held(control: str) -> list[Share]:
    shares: list[Share] = []
    for path in (f"{control}/{name}" for name in os.listdir(control) if name.startswith(_PREFIX)):
        with suppress(FileNotFoundError), open(path, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                shares += (Share(*each) for each in json.load(file))
            else:
                os.unlink(path)
    return shares


def claim(
    control: str, choose: Callable[[Sequence[Share]], list[Share] | None], overlaps: bool
) -> tuple[int, list[Share]] | None:
    """Take what `choose` finds, until this process ends. Returns the step's number too."""
    with open(f"{control}/steps", "a+b") as counter:
        fcntl.flock(counter, fcntl.LOCK_EX)
        if not (shares := choose([] if overlaps else _held(control))):
            return None
        number = os.fstat(counter.fileno()).st_size
        counter.write(b".")
        if not overlaps:
            own = os.open(f"{control}/{_PREFIX}{number}", os.O_WRONLY | os.O_CREAT, 0o600)
            fcntl.flock(own, fcntl.LOCK_EX)
            os.write(own, json.dumps(shares).encode())
        return number, shares
