"""Ending a task in steps: ask through `should_stop`, signal the leader, then kill everything."""

import math
import os
import signal
import time

from . import family
from .folder import write_control

#: Between SIGTERM and SIGKILL for a job that has already had its grace.
KILL_AFTER_SECONDS = 5.0
#: For processes that a job leaves behind when it ends by itself.
LEFTOVER_SECONDS = 2.0
EARLY_STOPS = ("converged", "target", "halved")
#: Causes for which the job's work is worth saving first.
_POLITE = (*EARLY_STOPS, "preempted", "resized", "target_unreachable", "time_limit")


class Ending:
    def __init__(self, control: str, leader: int) -> None:
        self._control = control
        self._leader: int | None = leader
        self._term_at = self._kill_at = math.inf
        self._signalled: set[int] = set()
        self.cause: str | None = None
        #: Whether the leader was signalled before it exited.
        self.forced = False

    @property
    def under_way(self) -> bool:
        return self._kill_at < math.inf

    @property
    def heard(self) -> bool:
        """Whether `should_stop` has answered yes."""
        return os.path.lexists(f"{self._control}/heard")

    def request(self, cause: str, grace_seconds: float) -> None:
        now = time.monotonic()
        if self._leader is not None and self.cause in (None, "preempted", "resized"):
            self.cause = cause
        write_control(self._control, "stop", cause)
        # Waiting for a job that never calls `should_stop` would only waste its grace.
        if cause in _POLITE and os.path.lexists(f"{self._control}/listening"):
            self._no_later_than(now + grace_seconds, now + grace_seconds + KILL_AFTER_SECONDS)
        else:
            self._no_later_than(now, now + grace_seconds)

    def leader_exited(self) -> None:
        """A wrapper script dies of SIGTERM at once. The trainer below it keeps the grace."""
        self._leader = None
        now = time.monotonic()
        self._no_later_than(now, self._kill_at if self.forced else now + LEFTOVER_SECONDS)

    def _no_later_than(self, term_at: float, kill_at: float) -> None:
        self._term_at, self._kill_at = min(self._term_at, term_at), min(self._kill_at, kill_at)

    def enforce(self) -> None:
        now = time.monotonic()
        if now < self._term_at:
            return
        self.forced = self.forced or self._leader is not None
        if now >= self._kill_at:
            family.send(family.descendants(os.getpid()), signal.SIGKILL)
            return
        # Only the top of the tree: data loaders must live while their trainer saves.
        tops = [self._leader] if self._leader else family.children(os.getpid())
        family.send([pid for pid in tops if pid not in self._signalled], signal.SIGTERM)
        self._signalled.update(tops)
