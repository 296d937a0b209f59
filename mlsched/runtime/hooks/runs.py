"""How the ranks of a trainer agree to save and to stop."""

from __future__ import annotations

import json
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from .. import reporting
from ..reporting import FINAL_STOPS, read_control
from ..startup import ALLOWS_VARIABLE
from ..step_folders import commit
from .groups import Group
from .lines import ABOUT, Line
from .safety import say

SAVE_EVERY_VARIABLE = "MLSCHED_SAVE_EVERY"
ALL = frozenset(("stop", "save", "restart"))
#: An exchange waits for the device, so fast steps share one.
_EXCHANGE_SECONDS = 0.2
_LONGEST_STRIDE = 32
#: Periodic saves take at most a twentieth of the time, and leave this much disk space free.
_REST, _SPARE_BYTES = 20, 1 << 30
#: A script may call `fit` once for each epoch. Only so many finished runs are kept.
_MOST_FINISHED = 50


def allowed() -> frozenset[str]:
    return ALL.intersection(os.environ.get(ALLOWS_VARIABLE, "").split(","))


def _script_asks() -> bool:
    copies = map(sys.modules.get, ("mlsched.runtime.reporting", "_mlsched.reporting"))
    return any(getattr(each, "script_asks", False) for each in copies)


def has_own_handler() -> bool:
    """Whether the script itself, and not a library, has set a handler for SIGTERM."""
    code = getattr(signal.getsignal(signal.SIGTERM), "__code__", None)
    return bool(code and "-packages" not in code.co_filename)


class TrainingRun:
    """One rank's part in a run of training. All ranks make the same calls at the same steps.

    `write` has the trainer save into a folder. It is told why: `interval`, `stop` or `end`.
    """

    def __init__(
        self,
        place: Line | Path,
        group: Group,
        *,
        step: int,
        write: Callable[[Path, str], None],
        allows: frozenset[str],
        save_every: float | None = None,
        passes_sigterm_on: bool = False,
    ) -> None:
        """A `save_every` means that the script has added mlsched's callback explicitly."""
        self._folder = place.folder if isinstance(place, Line) else place
        self._start = place.start if isinstance(place, Line) else None
        self._group, self._write = group, write
        self._allows, self._passes_sigterm_on = allows, passes_sigterm_on
        self._is_explicit = save_every is not None
        usual = float(os.environ.get(SAVE_EVERY_VARIABLE, 300))
        self._save_every = usual if save_every is None else save_every
        self._saved_step, self._saved_bytes = step, 0
        self._stride = self._steps_left = 1
        self._is_interrupted = self._wants_save = False
        #: Whether an early stop has come, which means that the training is complete.
        self.is_done = False
        reporting.forget_early_stop()
        reporting.listen()
        ranks, steps = group.total([1, step])
        if steps != ranks * step and self._is_explicit:
            raise RuntimeError(
                "the ranks resumed at different steps; each must call resume_from(), and their "
                "nodes must share one `storage` folder"
            )
        self._agreed_at = time.monotonic()
        self._save_at = self._agreed_at + self._save_every

    def agree(self) -> bool:
        """Count a step. True if the ranks have conferred at this one; `act` should follow."""
        self._steps_left -= 1
        if self._steps_left or self.is_done or self._is_interrupted:
            return False
        now, cause, is_first = time.monotonic(), read_control("stop"), self._group.is_first
        fitting = int(_EXCHANGE_SECONDS * self._stride / max(now - self._agreed_at, 1e-9))
        # A single rank checks at every step, since that costs only a system call.
        stride = (
            max(1, min(fitting, 2 * self._stride, _LONGEST_STRIDE)) if self._group.size > 1 else 1
        )
        # Clocks differ, and only the first rank knows which run an early stop is for.
        firsts = [cause in FINAL_STOPS, stride, now >= self._save_at] if is_first else [0, 0, 0]
        yields = bool(cause) and not self._is_explicit and _script_asks()
        own = [bool(cause) and cause not in FINAL_STOPS, yields, *firsts]
        stops, yielding, finals, self._stride, saves = self._group.total([int(n) for n in own])
        self._is_interrupted = stops > 0 and not yielding
        self.is_done = finals > 0 and not (stops or yielding)
        self._wants_save = saves > 0 and "restart" in self._allows and not _script_asks()
        if self.is_done:
            reporting.acknowledge()
        self._steps_left, self._agreed_at = self._stride, now
        return True

    @property
    def has_work(self) -> bool:
        return self._wants_save or self._is_interrupted or self.is_done

    def act(self, step: int) -> None:
        """Save if that was agreed, and exit if the run is to go on in another attempt."""
        is_needed = self._is_interrupted or (self.is_done and self._is_explicit)
        if step != self._saved_step and "save" in self._allows and (is_needed or self._wants_save):
            self._save(step, "stop" if is_needed else "interval")
        self._wants_save = False
        if self._is_interrupted:
            self._leave()

    def finish(self, step: int) -> None:
        """Save the finished run, so that a later attempt skips it on its way to the next."""
        if "restart" in self._allows and not (self._is_explicit or self._is_interrupted):
            self._save(step, "end")

    def _leave(self) -> None:
        # Another rank may have heard first. Wait until our supervisor has paused the script too.
        give_up = time.monotonic() + 10
        while read_control("stop") in ("", *FINAL_STOPS) and time.monotonic() < give_up:
            time.sleep(0.02)
        reporting.acknowledge()
        if not self._passes_sigterm_on:
            raise SystemExit(0)
        signal.raise_signal(signal.SIGTERM)

    def _is_affordable(self, why: str) -> bool:
        self._folder.mkdir(parents=True, exist_ok=True)
        if why == "stop" or self._is_explicit:
            return True
        if why == "end" and len(os.listdir(self._folder.parent)) > _MOST_FINISHED:
            return False
        has_room = shutil.disk_usage(self._folder).free > _SPARE_BYTES + 2 * self._saved_bytes
        if not has_room:
            say(f"saving no checkpoint unless asked to stop, as {self._folder} is nearly full")
        return has_room

    def _save(self, step: int, why: str) -> None:
        draft, began, is_first = self._folder / ".draft", time.monotonic(), self._group.is_first

        def prepare() -> bool:
            shutil.rmtree(draft, ignore_errors=True)
            is_affordable = self._is_affordable(why)
            if is_affordable:
                draft.mkdir()
            return is_affordable

        def write() -> bool:
            self._write(draft, why)
            return True

        def complete() -> bool:
            self._saved_bytes = sum(each.stat().st_size for each in draft.rglob("*"))
            if not self._is_explicit and self._saved_bytes:
                about = {"start": self._start, "is_finished": why == "end"}
                (draft / ABOUT).write_text(json.dumps(about))
            commit(draft, step, keeps_previous=why != "end")
            return True

        stages = ((prepare, is_first), (write, True), (complete, is_first))
        if all(self._all_manage(stage if is_mine else None) for stage, is_mine in stages):
            self._saved_step = step
        elif is_first:
            shutil.rmtree(draft, ignore_errors=True)
        self._agreed_at = now = time.monotonic()
        rest = (
            0 if self._is_explicit or SAVE_EVERY_VARIABLE in os.environ else _REST * (now - began)
        )
        self._save_at = now + max(self._save_every, rest)

    def _all_manage(self, stage: Callable[[], bool] | None) -> bool:
        """Run a stage of a save, and return whether all ranks succeeded. A failure is not fatal."""
        try:
            managed = stage() if stage else True
        except Exception as error:
            if self._is_explicit:
                raise
            say(f"cannot save a checkpoint in {self._folder}: {error!r}")
            managed = False
        return not self._group.total([int(not managed)])[0]
