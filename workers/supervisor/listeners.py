"""The marks that `should_stop` leaves in a task's control folder. The job may forge them."""

import fcntl
import os
from contextlib import suppress

from .folder import write_control

_READING = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW


class Listeners:
    def __init__(self, control: str) -> None:
        self._control = control

    def pids(self) -> list[int] | None:
        """Return the pids that have called `should_stop`, or None if none of them is alive."""
        try:
            descriptor = os.open(f"{self._control}/listening", _READING)
        except OSError:
            return None
        pids: list[int] = []
        try:
            pids = [int(word) for word in os.read(descriptor, 65536).split() if word.isdigit()]
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return pids
        finally:
            os.close(descriptor)
        return None if pids else []  # an older mlsched in the job's environment leaves no pid

    def worker_counts(self) -> list[int]:
        """The numbers of workers to which a trainer's hook has limited the job, if it has."""
        with suppress(OSError):
            descriptor = os.open(f"{self._control}/workers", _READING)
            try:
                return [
                    int(w) for w in os.read(descriptor, 8192).split() if w.isdigit() and len(w) < 7
                ]
            finally:
                os.close(descriptor)
        return []

    @property
    def are_present(self) -> bool:
        return self.pids() is not None

    @property
    def have_heard(self) -> bool:
        """Whether `should_stop` has answered yes to the latest request."""
        return os.path.lexists(f"{self._control}/heard")

    def ask(self, cause: str) -> None:
        self._remove("heard")
        write_control(self._control, "stop", cause)

    def withdraw(self) -> None:
        self._remove("stop")

    def _remove(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(f"{self._control}/{name}")
