"""Where the input of a step's tasks comes from, and where their output goes."""

import os
import re
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from mlsched.attach import channel, stdio
from mlsched.errors import BadInput
from mlsched.model.values import choice
from mlsched.slurm import filenames
from mlsched.slurm.options import Options

from .allocation import LOG_PIPE
from .tasks import Task

_LONGEST_LINE_BYTES = 64 * 1024
#: How many chunks of input a task that reads none may be owed before the others wait for it.
_MOST_OWED = 2000


def _file_name(pattern: str, task: Task) -> str:
    name = filenames.fill(pattern, task.order.variables, socket.gethostname())
    return os.path.join(task.order.folder, name)


def _is_standard(pattern: str) -> bool:
    return pattern.lower() == "all" or pattern.isdecimal()


class Output:
    """Keeps the tasks' lines apart, labels them if asked, and writes them."""

    def __init__(
        self, options: Options, tasks: Sequence[Task], control: str, appends: bool
    ) -> None:
        mode = options.get("open-mode", choice("append", "truncate"))
        self._truncates = mode == "truncate" if mode else not appends
        self._files: dict[str, int] = {}
        output = options.text("output", "all")
        patterns = {channel.OUTPUT: output, channel.ERROR: options.text("error", output)}
        self._sinks = {
            (task.rank, kind): self._open(pattern, task, int(kind))
            for kind, pattern in patterns.items()
            for task in tasks
        }
        self._log = os.open(f"{control}/{LOG_PIPE}", os.O_RDWR) if self._files else None
        self._width = len(str(len(tasks) - 1)) if "label" in options else 0
        is_direct = len(tasks) == 1 or "unbuffered" in options or "pty" in options
        self._keeps_lines = bool(self._width) or not is_direct
        self._partial = dict.fromkeys(self._sinks, b"")
        self._writing = threading.Lock()
        #: Whether the reader of `srun`'s own output has gone.
        self.is_broken = False

    def _open(self, pattern: str, task: Task, standard: int) -> int | None:
        if _is_standard(pattern):
            return standard if not pattern.isdecimal() or int(pattern) == task.rank else None
        if (path := _file_name(pattern, task)) not in self._files:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC * self._truncates
            try:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                self._files[path] = os.open(path, flags, 0o666)
            except OSError as error:
                raise BadInput(f"Could not open {path}: {error.strerror}") from None
        return self._files[path]

    def write(self, rank: int, kind: bytes, data: bytes) -> None:
        if self._keeps_lines:
            data = self._partial[rank, kind] + data
            whole = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            whole = len(data) if len(data) - whole > _LONGEST_LINE_BYTES else whole
            data, self._partial[rank, kind] = data[:whole], data[whole:]
        self._put(rank, kind, data)

    def finish(self, rank: int) -> None:
        for kind in (channel.OUTPUT, channel.ERROR):
            self._put(rank, kind, self._partial[rank, kind])

    def _put(self, rank: int, kind: bytes, data: bytes) -> None:
        if not data or (sink := self._sinks[rank, kind]) is None:
            return
        if self._width:
            data = re.sub(rb"(?m)^(?=.|\n)", b"%*d: " % (self._width, rank), data)
            data += b"" if data.endswith((b"\n", b"\r")) else b"\n"
        with self._writing:
            if self._log is not None and sink > 2:  # so that its loss is read too
                stdio.write_all(self._log, data)
            try:
                stdio.write_all(sink, data)
            except OSError as error:  # on a full disk the step goes on, as under Slurm
                self.is_broken |= isinstance(error, BrokenPipeError)


class Input:
    def __init__(self, options: Options, tasks: Sequence[Task]) -> None:
        pattern = options.text("input", "0" if "pty" in options else "all")
        #: The ranks that read each file. 0 is `srun`'s own input.
        self._readers: dict[int, list[int]] = {}
        opened: dict[str, int] = {}
        for task in tasks:
            if _is_standard(pattern) and (not pattern.isdecimal() or int(pattern) == task.rank):
                source = 0
            else:
                path = os.devnull if _is_standard(pattern) else _file_name(pattern, task)
                try:
                    source = opened[path] = opened.get(path) or os.open(path, os.O_RDONLY)
                except OSError as error:
                    raise BadInput(f"Could not open {path}: {error.strerror}") from None
            self._readers.setdefault(source, []).append(task.rank)
        self._owed = dict.fromkeys((task.rank for task in tasks), 0)
        self._changed = threading.Condition()

    def start(self, post: Callable[[int, bytes, bytes], object]) -> None:
        for reading in self._readers.items():
            threading.Thread(target=self._pass_on, args=(*reading, post), daemon=True).start()

    def note(self, rank: int, has_ended: bool) -> None:
        """The task has taken a chunk, or has ended."""
        with self._changed, suppress(KeyError):
            self._owed[rank] -= 1
            if has_ended:
                del self._owed[rank]
            self._changed.notify_all()

    def _pass_on(
        self, source: int, ranks: list[int], post: Callable[[int, bytes, bytes], object]
    ) -> None:
        def may_go_on() -> bool:
            owed = [self._owed[rank] for rank in ranks if rank in self._owed]
            return bool(owed) and min(owed) < channel.INPUT_CHUNKS and max(owed) < _MOST_OWED

        for chunk in stdio.chunks(source):
            with self._changed:
                running = [rank for rank in ranks if rank in self._owed]
                self._owed.update((rank, self._owed[rank] + 1) for rank in running)
            for rank in running:
                post(rank, channel.INPUT, chunk)
            with self._changed:
                self._changed.wait_for(may_go_on)
