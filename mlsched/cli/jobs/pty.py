"""`run --pty`: this terminal, joined to the job's."""

import os
import select
import shutil
import termios
import threading
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mlsched.api.backoff import Backoff
from mlsched.api.output import send_keys
from mlsched.api.session import Session
from mlsched.api.views import job_view
from mlsched.cli.terminal import say
from mlsched.errors import MlschedError
from mlsched.model.job import Job, State, Task
from mlsched.model.messages import MAX_KEYS, Input

_SIGN_OF_LIFE_SECONDS = 10.0
_EXPLAIN_AFTER_SECONDS = 2.0
_END_OF_FILE = b"\x04"


def size() -> str:
    columns, rows = shutil.get_terminal_size()
    return f"{rows} {columns}"


@contextmanager
def attached(session: Session, job_id: str) -> Iterator[None]:
    """Once the job runs, and until the block ends, every key goes to it, Ctrl-C too."""
    job, done = _await_start(session, job_id), threading.Event()
    before = termios.tcgetattr(0) if job.attempt and os.isatty(0) else None
    try:
        if before:
            tty.setraw(0, termios.TCSANOW)
        if job.attempt:
            typist = (session, job.attempt.tasks[0], done)
            threading.Thread(target=_send_keys, args=typist, daemon=True).start()
        yield
    finally:
        done.set()
        if before:
            with suppress(termios.error):  # the terminal may have closed
                termios.tcsetattr(0, termios.TCSADRAIN, before)


def _await_start(session: Session, job_id: str) -> Job:
    backoff, explain_at = Backoff(), time.monotonic() + _EXPLAIN_AFTER_SECONDS
    while True:
        with backoff:
            if (job := session.load(job_id)).state not in (State.QUEUED, State.STARTING):
                return job
            if time.monotonic() > explain_at and job.state is State.QUEUED:
                say(f"{job_id} waits: {job_view(job, session.overview())['waiting']}")
                explain_at = float("inf")
        backoff.pause()


def _send_keys(session: Session, task: Task, done: threading.Event) -> None:
    def send(given: Input) -> None:
        with suppress(MlschedError):  # reading the output meets the same error, and reports it
            while not send_keys(session, task, given):
                if done.wait(0.05):
                    return

    sources, sent_size, sent_at, last = [0], "", 0.0, b"\n"
    while not done.is_set():
        if size() != sent_size or time.monotonic() - sent_at > _SIGN_OF_LIFE_SECONDS:
            sent_size, sent_at = size(), time.monotonic()
            send(("size", sent_size))
        if not select.select(sources, [], [], 0.2)[0] or done.is_set():
            continue
        try:
            keys = os.read(0, MAX_KEYS)
        except OSError:
            keys = b""
        if not keys:  # after half a line, the first Ctrl-D only flushes that line
            keys, sources = _END_OF_FILE * (1 if last.endswith(b"\n") else 2), []
        send(("keys", (last := keys).decode("latin-1")))
