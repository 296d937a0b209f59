"""Noticing that a task has written a checkpoint, wherever it keeps them."""

import json
import math
import os
import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from .account import Account, acting_as
from .curves.recorder import Recorder
from .folder import read_bytes, write_control
from .launch import Launch

_WEIGHTS = re.compile(
    r"\.(ckpt|pth?|safetensors|h5|hdf5|keras|bin|pkl|pickle|joblib|np[yz]|onnx|msgpack|pdparams|"
    r"model|weights|params|ubj|cbm|distcp|tar|zip|jld2|rds|eqx|data-\d+-of-\d+)$"
)
_NAMED = re.compile(r"checkpoint|ckpt|model|weights|snapshot|(?<![a-z])state")
_RECORD = re.compile(
    r"tfevents|\.(log|out|err|csv|tsv|jsonl|png|jpe?g|svg|pdf|html|md|ya?ml|toml|pyc?|lock|wandb)$"
    r"|(?<![a-z])(logs?|metrics?|history|results?|pred(s|ictions?)?|cached?|config|args|hparams|"
    r"losses|features|embeddings|samples?|dataset|stdout|stderr|progress|summary|vocab|tokenizer)"
    r"(?![a-z])"
)
_NOT_ENTERED = {"wandb", "node_modules", "__pycache__", "site-packages"}
#: A working folder may hold a data set, so a search is bounded, and takes 2% of the time at most.
_MOST_IN_A_FOLDER, _MOST_ENTRIES, _REST = 2000, 20_000, 50
_MOST_NAMED = 32
_LEAST_GUESSED_BYTES = 100_000
#: File times come from a coarse clock, which runs up to this far behind.
_TICK_SECONDS = 0.01


def is_checkpoint(path: str, in_checkpoint_folder: bool) -> bool:
    name = os.path.basename(path).lower()
    if _RECORD.search(name):
        return False
    is_named = _NAMED.search(name) and not name.endswith(".txt")
    return in_checkpoint_folder or bool(_WEIGHTS.search(name) or is_named)


def _open_for_writing(pid: int) -> Iterator[str]:
    with suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                link = f"/proc/{pid}/fd/{number}"
                if os.lstat(link).st_mode & 0o200 and (path := os.readlink(link))[0] == "/":
                    yield from [] if path.startswith(("/dev/", "/memfd")) else [path]


def _written_bytes(pid: int, counter: bytes) -> int:
    """Read a counter of /proc/PID/io, which includes children that have ended."""
    with suppress(OSError, IndexError):
        return int(read_bytes(f"/proc/{pid}/io").partition(b"\n" + counter)[2].split()[0])
    return 0


class Checkpoints:
    """Finds checkpoints, and tells this job's from those of other jobs in the same folders.

    A file is this job's if it lies in its checkpoint folder, if the job has it open, or if the
    job's Python says so. Failing those, it is if the job wrote as many bytes while the file
    changed.
    """

    def __init__(self, launch: Launch) -> None:
        self._folder = os.path.realpath(launch.checkpoint_dir)
        self._account = Account(*launch.account) if launch.account else None
        self._own = {self._folder: None}
        self._control = launch.control_dir
        self._told, self._told_bytes = f"{launch.control_dir}/written", 0
        words = (word for each in launch.command[1:] for word in re.split(r"[\s=]", each))
        named = [os.path.join(launch.workdir, w) for w in words if w.startswith(("/", "../"))]
        self._shared = [*named[-_MOST_NAMED:], launch.workdir]
        self._looked_at = self._rests_until = 0.0
        self._written: dict[tuple[int, bytes], int] = {}
        self._output_bytes = 0
        self._saved_at = math.inf
        self.exist = False

    def _is_one(self, path: str) -> bool:
        return is_checkpoint(path, path.startswith(self._folder))

    def is_being_written(self, pids: list[int]) -> bool:
        """Whether a checkpoint is open. Also lists the open files for `has_opened_more`."""
        paths = [path for pid in pids for path in _open_for_writing(pid)]
        write_control(self._control, "open-files", json.dumps(paths))
        return any(map(self._is_one, paths))

    def look(self, pids: list[int], is_python: bool, output_bytes: int, recorder: Recorder) -> None:
        """Set `exist` if a checkpoint was written during training, and not before or after."""
        began = time.monotonic()
        if self.exist or began < self._rests_until:
            return
        now, since = time.time(), max(recorder.began_at, self._looked_at - _TICK_SECONDS)
        # Python reports all writes but those of native libraries, so its guess can be stricter.
        if is_python:
            least, most = _LEAST_GUESSED_BYTES, self._growth(pids, b"write_bytes:")
        else:
            least, most = 1, self._growth(pids, b"wchar:") - (output_bytes - self._output_bytes)
        is_open = [path for pid in pids for path in _open_for_writing(pid)]
        with acting_as(self._account):
            paths = (*is_open, *self._read_told()) if len(self._own) < _MOST_ENTRIES else ()
            self._own.update((path, None) for path in paths if self._is_one(path))
            times = [at for at, _ in self._files(list(self._own)) if at >= recorder.began_at]
            others = self._files(self._shared) if most >= least else ()
            times += (at for at, size in others if at >= since and least <= size <= most)
        self._saved_at = min([*times, self._saved_at])
        self.exist = self._saved_at + _TICK_SECONDS < recorder.trained_at
        self._looked_at, self._output_bytes = now, output_bytes
        self._rests_until = began + _REST * (time.monotonic() - began)

    def _growth(self, pids: list[int], counter: bytes) -> int:
        """The most that one process has written since the last look."""
        before, self._written = (
            self._written,
            {(p, counter): _written_bytes(p, counter) for p in pids},
        )
        return max((count - before.get(key, 0) for key, count in self._written.items()), default=0)

    def _read_told(self) -> list[str]:
        with suppress(OSError):
            descriptor = os.open(self._told, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            try:
                whole, end, _ = os.pread(descriptor, 1 << 20, self._told_bytes).rpartition(b"\0")
            finally:
                os.close(descriptor)
            self._told_bytes += len(whole + end)
            return os.fsdecode(whole).split("\0")
        return []

    def _files(self, places: list[str]) -> Iterator[tuple[float, int]]:
        """Yield the time and size of each checkpoint under `places`, breadth first."""
        folders, left = deque(places), _MOST_ENTRIES
        while folders and left > 0:
            with suppress(OSError):
                folder = folders.popleft()
                if os.path.isfile(folder):
                    yield from self._stamp(folder)
                    continue
                with os.scandir(folder) as entries:
                    for entry in islice(entries, _MOST_IN_A_FOLDER):
                        left -= 1
                        if entry.name.startswith(".") or entry.name in _NOT_ENTERED:
                            continue
                        if entry.is_dir():
                            folders.append(entry.path)
                        else:
                            yield from self._stamp(entry.path)

    def _stamp(self, path: str) -> Iterator[tuple[float, int]]:
        if self._is_one(path):
            with suppress(OSError):
                if (status := os.stat(path)).st_size:
                    yield status.st_mtime, status.st_size
