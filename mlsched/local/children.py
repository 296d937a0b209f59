"""One daemon that the process manager keeps running."""

import ctypes
import os
import signal
import subprocess
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_LOG_LIMIT_BYTES = 20 * 1024 * 1024
_STOP_SECONDS = 15


def end_with_parent() -> None:
    """As `preexec_fn`, have a daemon end with its parent, so that it cannot block the next one."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)


@dataclass
class Child:
    role: str
    name: str
    command: list[str]
    cwd: Path
    env: dict[str, str]
    #: None shares the process manager's own output.
    log: Path | None
    keep_open: tuple[int, ...] = ()
    process: subprocess.Popen[bytes] | None = None
    exits: int = 0
    last_status: int | None = None
    #: When to start it next, on the monotonic clock.
    start_at: float = 0.0
    _started_at: float = field(default=0.0, init=False)
    _pause_seconds: float = field(default=0.0, init=False)

    def start(self) -> None:
        with ExitStack() as stack:
            log = None
            with suppress(OSError):  # a full disk is no reason to stay down
                log = stack.enter_context(self.log.open("ab")) if self.log else None
            self.process = subprocess.Popen(
                self.command,
                cwd=self.cwd,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=self.keep_open,
                start_new_session=True,
                preexec_fn=end_with_parent,
            )
        self._started_at = time.monotonic()

    def collect(self) -> int | None:
        """Return the exit status if the daemon has died, and schedule a restart with backoff."""
        if self.process is None or (status := self.process.poll()) is None:
            return None
        now = time.monotonic()
        killed_or_old = status < 0 or now - self._started_at > 30
        self._pause_seconds = 0.1 if killed_or_old else min(10.0, 2 * self._pause_seconds + 0.2)
        self.process, self.start_at = None, now + self._pause_seconds
        self.exits, self.last_status = self.exits + 1, status
        return status

    def trim_log(self) -> None:
        with suppress(OSError):
            if self.log and self.log.stat().st_size > _LOG_LIMIT_BYTES:
                self.log.with_suffix(".log.1").write_bytes(self.log.read_bytes())
                os.truncate(self.log, 0)


def stop_all(children: list[Child]) -> None:
    processes = [child.process for child in children if child.process]
    for process in processes:
        process.terminate()
        process.send_signal(signal.SIGCONT)
    for process in processes:
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
