"""What the trainers' callbacks share: when ranks agree, and folders that are whole or absent."""

import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

from mlsched.runtime.reporting import CONTROL_VARIABLE, read_control, should_stop

#: After these the job has ended well, so the code after the training runs.
FINAL_STOPS = ("converged", "target", "halved")
#: An exchange waits for the device, so fast steps share one.
_EXCHANGE_SECONDS = 0.2
_LONGEST_STRIDE = 32
_NAME = re.compile(r"step-(\d+)")
_SIZES = "sizes.json"


def job_folder() -> Path | None:
    """None outside mlsched."""
    folder = os.environ.get("MLSCHED_CHECKPOINT_DIR")
    return Path(folder) if folder and os.environ.get(CONTROL_VARIABLE) else None


def _newest_first(folder: Path) -> dict[int, Path]:
    found = {int(m[1]): path for path in folder.glob("step-*") if (m := _NAME.fullmatch(path.name))}
    return dict(sorted(found.items(), reverse=True))


def _is_whole(path: Path) -> bool:
    try:
        sizes = json.loads((path / _SIZES).read_bytes())
        return all((path / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def newest(name: str) -> str | None:
    """The path of `name`, with `{step}` filled in, in the newest whole checkpoint.

    Every rank calls this, so it changes nothing. If all are damaged, a fresh start would hide that.
    """
    folder = job_folder()
    found = _newest_first(folder) if folder else {}
    for step, path in found.items():
        if _is_whole(path):
            return str(path / name.format(step=step))
        print(f"mlsched: passing over {path}, which is damaged", file=sys.stderr)
    if found:
        raise RuntimeError(f"no checkpoint in {folder} is whole; remove them to start afresh")
    return None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _commit(draft: Path, step: int) -> None:
    files = (path for path in draft.rglob("*") if path.is_file())
    sizes = {str(path.relative_to(draft)): path.stat().st_size for path in files}
    if not sizes:
        raise RuntimeError(f"the trainer wrote no checkpoint to {draft}")
    (draft / _SIZES).write_text(json.dumps(sizes))
    for path in (*draft.rglob("*"), draft):
        _sync(path)
    others = _newest_first(draft.parent)
    if step in others:
        shutil.rmtree(others.pop(step))
    draft.rename(draft.with_name(f"step-{step}"))
    _sync(draft.parent)
    previous = next((path for at, path in others.items() if at < step and _is_whole(path)), None)
    for path in others.values():
        if path != previous:
            shutil.rmtree(path, ignore_errors=True)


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
        if self._is_first and not step and _newest_first(folder):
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
            _commit(draft, step)
        self._wait_for_all()
        self._saved_step = step
        self._saved_at = self._agreed_at = time.monotonic()

    def _wait_for_all(self) -> None:
        self._total([0])
