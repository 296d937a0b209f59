"""The standard input of `run`, on its way to the job: a terminal, a pipe or a file."""

import os
import stat
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from mlsched.api.attachment import Attachment, await_start, in_background
from mlsched.api.commands import explaining
from mlsched.api.session import Session
from mlsched.attach import stdio
from mlsched.attach.channel import CHUNK_BYTES
from mlsched.cli.terminal import say
from mlsched.errors import MlschedError
from mlsched.model.job import Job

#: It fits any pipe.
_PEEK_BYTES = 4096


def has_data() -> bool:
    """Whether the input is a pipe or a file with content, and not a terminal or /dev/null."""
    with suppress(OSError):
        found = os.fstat(0)
        return stat.S_ISFIFO(found.st_mode) or (stat.S_ISREG(found.st_mode) and found.st_size > 0)
    return False


def _discard_replies(attachment: Attachment) -> None:
    with suppress(EOFError):
        while True:
            attachment.receive()


@contextmanager
def terminal(session: Session, job_id: str) -> Iterator[None]:
    """Once the job runs, and until the block ends, every key goes to it, Ctrl-C too."""
    if not (attempt := await_start(session, job_id, explaining(session, say)).attempt):
        yield
        return
    with stdio.raw_terminal():
        attachment = Attachment(session, attempt.tasks[0])
        in_background(attachment.send_input, stdio.chunks(0))
        in_background(attachment.follow_terminal)
        in_background(_discard_replies, attachment)
        yield


def _peek() -> bytes | None:
    """Wait for the start of the input, and leave it unread. None where that cannot be done."""
    if stat.S_ISREG(os.fstat(0).st_mode):
        return os.pread(0, _PEEK_BYTES, os.lseek(0, 0, os.SEEK_CUR))
    if sys.platform != "linux":
        return None
    import ctypes

    copy, sink = os.pipe()
    with open(copy, "rb", buffering=0) as reader, open(sink, "wb"):
        size = ctypes.CDLL(None).tee(0, sink, ctypes.c_size_t(_PEEK_BYTES), 0)
        return reader.read(size) if size >= 0 else None


class _Input:
    """Gives each attempt the input from its start.

    Nothing is taken from it before a job reads, so `run` may stand in a `while read` loop.
    """

    def __init__(self, may_run_again: bool) -> None:
        self._copy: BinaryIO | None = None
        if may_run_again:
            import tempfile

            self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        self._source, self._taken = stdio.chunks(0), 0
        self._reading = threading.Lock()

    def chunks(self) -> Iterator[bytes]:
        offset = 0
        if not self._taken and (start := _peek()):
            yield start
            offset = len(start)
        while chunk := self._at(offset):
            yield chunk
            offset += len(chunk)
        yield b""

    def _at(self, offset: int) -> bytes:
        with self._reading:
            if self._copy and offset < self._taken:
                return os.pread(self._copy.fileno(), CHUNK_BYTES, offset)
            for chunk in self._source:
                self._taken += len(chunk)
                if self._copy:
                    stdio.write_all(self._copy.fileno(), chunk)
                if self._taken > offset:
                    return chunk[offset - self._taken :]
            return b""


def feed(session: Session, job: Job) -> None:
    """Send the input to each attempt of the job, in the background."""
    source = _Input(job.spec.may_run_again or job.spec.may_requeue)

    def each_attempt() -> None:
        fed = ""
        with suppress(MlschedError):  # reading the output meets the same error, and reports it
            while attempt := await_start(session, job.id, lambda _: None).attempt:
                if fed == (fed := attempt.tasks[0].key):
                    time.sleep(0.5)
                    continue
                attachment = Attachment(session, attempt.tasks[0])
                in_background(attachment.send_input, source.chunks(), True)
                _discard_replies(attachment)

    in_background(each_attempt)
