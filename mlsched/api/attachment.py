"""A client's end of a channel to a process in its job."""

import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext, suppress

from mlsched.api.backoff import Backoff
from mlsched.api.session import Session
from mlsched.attach import channel, stdio
from mlsched.errors import MlschedError
from mlsched.model import events, ids
from mlsched.model.job import Job, State, Task
from mlsched.store import attachments

_SILENT_SECONDS = 3 * channel.TICK_SECONDS
_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def await_start(
    session: Session, job_id: str, while_waiting: Callable[[Job], object], is_awake: bool = False
) -> Job:
    """Return the job once its tasks are about to run, or with `is_awake` do; or it has ended."""
    backoff = Backoff()
    while True:
        with backoff:
            job = session.load(job_id)
            if job.state.finished:
                return job
            if (attempt := job.attempt) and not attempt.at_barrier:
                is_there = job.state is not State.STARTING or attempt.tasks[0].site
                if (job.state is State.RUNNING or attempt.stop) if is_awake else is_there:
                    return job
            if job.state.is_waiting:
                while_waiting(job)
        backoff.pause()


def wake(session: Session, job: Job) -> None:
    """Tell the scheduler that the owner is back, if it has flagged the job as idle."""
    if job.attempt and job.attempt.idle_since:
        session.change([events.Amended(job.id, wakes=True)])


class Attachment:
    """It closes by itself when the process or its task has ended."""

    def __init__(
        self,
        session: Session,
        task: Task,
        is_main: bool = True,
        shows_presence: Callable[[bytes], bool] = bool,
    ) -> None:
        """The main attachment is that of the job's submitter. Any other starts a new process."""
        self._shows_presence, self._present_at = shows_presence, 0.0
        self._session, self._task, self._is_main = session, task, is_main
        self._token = channel.MAIN if is_main else os.urandom(8).hex()
        self._line = attachments.client_end(
            session.connection, task.allocation.node, task.key, self._token
        )
        self.channel = channel.Channel(self._line.send)
        self._credit = threading.Semaphore(0)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        ticked_at, began = 0.0, time.monotonic()
        while not self.channel.is_closed:
            with suppress(MlschedError), closing(self._line.listen()) as subscription:
                while not self.channel.is_closed:
                    if (now := time.monotonic()) - ticked_at > channel.TICK_SECONDS:
                        ticked_at = now
                        self._tick(now - (self.channel.heard_at or began))
                    for datagram in subscription.messages(channel.TICK_SECONDS):
                        self.channel.hear(datagram)
            time.sleep(channel.TICK_SECONDS)

    def _tick(self, silent_seconds: float) -> None:
        task = self._task
        if not (self._is_main or self.channel.heard_at):
            request = events.AttachRequested(task.allocation.node, task.key, self._token)
            attachments.request(self._session.connection, request)
        self.channel.tick()
        if silent_seconds > _SILENT_SECONDS:
            attempt = self._session.load(ids.split_task_key(task.key)[0]).attempt
            if not (attempt and any(t.key == task.key and not t.outcome for t in attempt.tasks)):
                self.channel.close()

    def receive(self) -> tuple[bytes, bytes]:
        """The next output, or the exit status. Raises EOFError once the channel has closed."""
        while (message := self.channel.receive())[0] == channel.TAKEN:
            self._credit.release()
        return message

    def send_input(self, chunks: Iterable[bytes], is_cautious: bool = False) -> None:
        """Send chunks as the job takes them. A cautious caller's second waits for the first."""
        for count, chunk in enumerate(chunks, start=1):
            if self._shows_presence(chunk) and time.monotonic() > self._present_at + 1:
                self._note_presence()
            self.channel.send(channel.INPUT, chunk)
            if chunk and (count > channel.INPUT_CHUNKS or (is_cautious and count == 1)):
                while not (self._credit.acquire(timeout=0.5) or self.channel.is_closed):
                    pass
            if self.channel.is_closed:
                return

    def _note_presence(self) -> None:
        self._present_at = time.monotonic()
        with suppress(MlschedError):
            wake(self._session, self._session.load(ids.split_task_key(self._task.key)[0]))
        if not self._is_main:  # whose typing shows in the job's log
            self.channel.send(channel.PRESENT)

    def follow_terminal(self) -> None:
        """Send the terminal's size whenever it changes."""
        size = ""
        while not self.channel.is_closed:
            if size != (size := stdio.terminal_size()):
                self.channel.send(channel.SIZE, size.encode())
            time.sleep(0.2)


def relay_stdio(attachment: Attachment, has_terminal: bool) -> int | None:
    """Pass on this process's input, output and signals. Returns the status; None if cut off."""
    signals = queue.SimpleQueue[int]()

    def pass_signals() -> None:
        while True:
            attachment.channel.send(channel.SIGNAL, b"%d" % signals.get())

    def take_signal(number: int, _: object) -> None:
        if not attachment.channel.heard_at and number in _ENDINGS:
            raise KeyboardInterrupt  # there is nobody to pass it to
        signals.put(number)

    for number in (*_ENDINGS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGQUIT):
        signal.signal(number, take_signal)
    with stdio.raw_terminal() if has_terminal else nullcontext():
        in_background(pass_signals)
        in_background(attachment.send_input, stdio.chunks(0))
        if has_terminal:
            in_background(attachment.follow_terminal)
        try:
            while (message := attachment.receive())[0] != channel.EXIT:
                try:
                    stdio.write_all(1 if message[0] == channel.OUTPUT else 2, message[1])
                except OSError:  # the reader, such as `head`, has seen enough
                    signals.put(signal.SIGTERM)
        except EOFError:
            return None
    return status if (status := int(message[1])) >= 0 else 128 - status


def in_background(work: Callable[..., object], *arguments: object) -> None:
    """Start a thread that may read the terminal while this command is not in the foreground."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    threading.Thread(target=work, args=arguments, daemon=True).start()
