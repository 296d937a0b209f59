"""A command whose input, output, signals and end are the messages of `attach.channel`."""

import os
import queue
import select
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

from mlsched.attach import channel
from mlsched.attach.stdio import InputSink, take_terminal

from ...supervisor import process_tree

#: How long a process that the command has left behind, such as `tee`, may go on writing.
_LEFTOVER_SECONDS = 2.0
_CANNOT_RUN = 2


class Order(NamedTuple):
    command: list[str]
    variables: dict[str, str]
    folder: str
    #: Counted from 0 within the cores of the process that starts it. Empty is all of them.
    cores: Sequence[int] = ()
    #: The size of its terminal, if it has one.
    terminal: str | None = None


def _become(order: Order, ends: Sequence[int]) -> NoReturn:
    try:
        os.setsid()
        process_tree.die_with_parent()
        for target, end in enumerate(ends):
            os.dup2(end, target)
        if order.terminal:
            take_terminal()
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if order.cores:
            allowed = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, {allowed[core % len(allowed)] for core in order.cores})
        os.chdir(order.folder)
        own = {"SLURM_TASK_PID": str(os.getpid()), "PWD": order.folder}
        if "PATH" not in order.variables:
            own["PATH"] = os.environ.get("PATH", os.defpath)
        os.execvpe(order.command[0], order.command, order.variables | own)
    except (OSError, ValueError) as error:
        is_folder = getattr(error, "filename", None) == order.folder
        culprit = f"chdir(): {order.folder}" if is_folder else f"execve(): {order.command[0]}"
        cause = getattr(error, "strerror", error)
        os.write(2, os.fsencode(f"slurmstepd: error: {culprit}: {cause}\n"))
    finally:
        os._exit(_CANNOT_RUN)


class Process:
    """It is killed if the thread that made it ends. `EXIT` has a signal as a negative status."""

    def __init__(self, order: Order, emit: Callable[[bytes, bytes], object]) -> None:
        self._emit, self._has_ended = emit, False
        if order.terminal:
            sink, end = os.openpty()
            sources, ends = {sink: channel.OUTPUT}, [end] * 3
        else:
            (source, sink), output, error = os.pipe(), os.pipe(), os.pipe()
            sources = {output[0]: channel.OUTPUT, error[0]: channel.ERROR}
            ends = [source, output[1], error[1]]
        self._sink, self._input = InputSink(sink), queue.SimpleQueue[bytes]()
        self._sink.resize(order.terminal or "")
        # Until the child has its own handlers, a signal for it would run ours.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self.pid = os.fork() or _become(order, ends)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        for end in set(ends):
            os.close(end)
        self._copier = threading.Thread(target=self._copy, args=(sources,), daemon=True)
        self._copier.start()
        for work in (self._feed, self._wait):
            threading.Thread(target=work, daemon=True).start()

    def post(self, kind: bytes, data: bytes = b"") -> None:
        if kind == channel.INPUT:
            self._input.put(data)
        elif kind == channel.SIZE:
            self._sink.resize(data.decode(errors="replace"))
        elif kind == channel.SIGNAL and not self._has_ended:
            process_tree.send([self.pid, *process_tree.descendants(self.pid)], int(data))

    def _feed(self) -> None:
        while data := self._input.get():
            self._sink.write(data)
            self._emit(channel.TAKEN, b"")
        self._sink.write(b"")

    def _copy(self, sources: dict[int, bytes]) -> None:
        poll = select.poll()
        for source in sources:
            poll.register(source, select.POLLIN)
        while sources and ((ready := poll.poll(1000)) or not self._has_ended):
            for source, _ in ready:
                data = b""
                with suppress(OSError):  # a terminal ends with an error
                    data = os.read(source, channel.CHUNK_BYTES)
                if data:
                    self._emit(sources[source], data)
                else:
                    poll.unregister(source)
                    del sources[source]

    def _wait(self) -> None:
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)  # so that the pid stays ours
        self._copier.join(_LEFTOVER_SECONDS)
        with suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)
        self._has_ended = True
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self._copier.join()
        self._emit(channel.EXIT, b"%d" % status)
