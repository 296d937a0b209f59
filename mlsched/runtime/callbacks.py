"""What the trainers' callbacks share: how ranks agree to save and to stop."""

import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

from mlsched.runtime.reporting import read_control, should_stop
from mlsched.runtime.step_folders import commit, newest_first

#: After these the job has ended well, so the code after the training runs.
FINAL_STOPS = ("converged", "target", "halved")
#: An exchange waits for the device, so fast steps share one.
_EXCHANGE_SECONDS = 0.2
_LONGEST_STRIDE = 32


class Run:
    """One rank's part in a training run. All ranks make the same calls at the same steps.

    `total` sums each number over the ranks. `write` has the trainer save into a folder.
    """

    def __init__(
        self,
        folder: Path,
        *,
        step: int,
        rank: int,
        total: Callable[[list[int]], list[int]],
        write: Callable[[Path], None],
        save_every: float,
    ) -> None:
        self._folder, self._is_first, self._total, self._write = folder, rank == 0, total, write
        self._save_every, self._saved_step = save_every, step
        self._stride = self._steps_left = 1
        self._is_stopping = self._wants_save = False
        #: Whether a stop has come that means that the work is done.
        self.is_done = False
        should_stop()  # tells the supervisor to ask before it signals
        ranks, steps = total([1, step])
        if steps != ranks * step:
            raise RuntimeError(
                "the ranks resumed at different steps; each must call resume_from(), and their "
                "nodes must share one `storage` folder"
            )
        if self._is_first and not step and newest_first(folder):
            print("mlsched: starting from step 0; use resume_from() to resume", file=sys.stderr)
        self._saved_at = self._agreed_at = time.monotonic()

    def agree(self) -> bool:
        """Count a step. True if the ranks have conferred at this one; `act` should follow."""
        self._steps_left -= 1
        if self._steps_left or self.is_done:
            return False
        now, asked = time.monotonic(), should_stop()
        fitting = int(_EXCHANGE_SECONDS * self._stride / max(now - self._agreed_at, 1e-9))
        stride = max(1, min(fitting, 2 * self._stride, _LONGEST_STRIDE))
        # Clocks differ, so only the first rank's counts.
        timed = [stride, now - self._saved_at >= self._save_every] if self._is_first else [0, 0]
        own = [asked, asked and read_control("stop") in FINAL_STOPS, *timed]
        stops, finals, self._stride, saves = self._total([int(each) for each in own])
        self._is_stopping, self.is_done = stops > 0, finals > 0
        self._wants_save = self._is_stopping or saves > 0
        self._steps_left, self._agreed_at = self._stride, now
        return True

    def act(self, step: int) -> None:
        """Save if that was agreed, and exit if the run is to go on in another attempt."""
        if self._wants_save and step != self._saved_step:
            self._save(step)
        if self._is_stopping and not self.is_done:
            should_stop()  # another rank may have heard first, and each supervisor judges its own
            raise SystemExit(0)

    def _save(self, step: int) -> None:
        draft = self._folder / ".draft"
        if self._is_first:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
        self._wait_for_all()
        self._write(draft)
        self._wait_for_all()
        if self._is_first:
            commit(draft, step)
        self._wait_for_all()
        self._saved_step = step
        self._saved_at = self._agreed_at = time.monotonic()

    def _wait_for_all(self) -> None:
        self._total([0])
