"""Interrupting a task in steps: ask through `should_stop`, signal its programs, kill everything.

The shells above those programs are paused meanwhile, and get SIGTERM before they run again. So the
next command of a script never starts on half-done work.
"""

import math
import os
import signal
import time
from collections.abc import Callable

from . import process_tree
from .folder import write_control
from .listeners import Listeners
from .roles import Process, ProcessRoles, look_up, read_roles

#: Between SIGTERM and SIGKILL for a job that has already had its grace.
KILL_AFTER_SECONDS = 5.0
#: The grace of processes that a job leaves behind when it ends by itself.
LEFTOVER_SECONDS = 2.0
#: Causes for which the job's work is worth saving first.
_POLITE = ("preempted", "resized", "requeued", "target_unreachable", "time_limit", "idle")


class Ending:
    def __init__(
        self, control: str, leader: int, listeners: Listeners, kill: Callable[[], None]
    ) -> None:
        self._control, self._listeners, self._kill = control, listeners, kill
        self._leader: int | None = leader
        self._term_at = self._kill_at = math.inf
        self._signalled: set[int] = set()
        self._roles: ProcessRoles | None = None
        self._paused: list[int] = []
        self.cause: str | None = None
        #: Whether anything was signalled before the leader exited.
        self.forced = False

    @property
    def under_way(self) -> bool:
        return self._kill_at < math.inf

    @property
    def heard(self) -> bool:
        return self.cause is not None and self._listeners.have_heard

    def request(self, cause: str, grace_seconds: float) -> None:
        now, is_first = time.monotonic(), self.cause is None
        # Waiting for a job that never calls `should_stop` would only waste its grace.
        if cause in _POLITE and self._listeners.are_present:
            self._no_later_than(now + grace_seconds, now + grace_seconds + KILL_AFTER_SECONDS)
        else:
            self._no_later_than(now, now + grace_seconds)
        if self._leader is None:
            return
        if self.cause in (None, "preempted", "resized"):
            self.cause = cause
        if is_first:
            self._pause_shells(self._leader)
            self._listeners.ask(cause)
        else:
            write_control(self._control, "stop", cause)

    def leader_exited(self) -> None:
        """Schedule the end of what remains. If we signalled the leader, it keeps its grace."""
        self._leader = None
        now = time.monotonic()
        self._no_later_than(now, self._kill_at if self.forced else now + LEFTOVER_SECONDS)

    def _no_later_than(self, term_at: float, kill_at: float) -> None:
        self._term_at, self._kill_at = min(self._term_at, term_at), min(self._kill_at, kill_at)

    def _pause_shells(self, leader: int) -> None:
        self._paused = []
        # A shell may start its next command between our look and our signal.
        while True:
            self._roles = roles = read_roles(leader)
            if not (shells := [each.pid for each in roles.shells if each.pid not in self._paused]):
                break
            process_tree.send(shells, signal.SIGSTOP)
            self._paused += shells
        # A trap, or a program that runs others, would go on if these exited with 0.
        has_trap = any(each.handles_sigterm for each in roles.shells)
        failing = [*(roles.commands if has_trap else ()), *self._listeners_below(roles)]
        if failing:
            known_as = map(str, map(process_tree.inner_pid, failing))
            write_control(self._control, "interrupted", " ".join(known_as))

    def _listeners_below(self, roles: ProcessRoles) -> list[int]:
        known_as = self._listeners.pids() or []
        ours = process_tree.descendants(os.getpid()) if known_as else []
        listeners = [pid for pid in ours if process_tree.inner_pid(pid) in known_as]
        others = (each.pid for each in roles.programs if each.pid not in listeners)
        return [
            pid for parent in others for pid in process_tree.descendants(parent) if pid in listeners
        ]

    def _resume_shells(self, terminate: bool) -> None:
        ours = process_tree.descendants(os.getpid()) if self._paused else []
        paused, self._paused = [pid for pid in self._paused if pid in ours], []
        self._terminate(paused if terminate else [])
        process_tree.send(paused, signal.SIGCONT)

    def _terminate(self, pids: list[int]) -> None:
        if fresh := [pid for pid in pids if pid not in self._signalled]:
            self.forced = self.forced or self._leader is not None
            process_tree.send(fresh, signal.SIGTERM)
            self._signalled.update(fresh)

    def _running(self) -> list[Process]:
        programs = self._roles.programs if self._roles else []
        ours = process_tree.descendants(os.getpid()) if programs else []
        return [each for each in programs if each.pid in ours and look_up(each.pid)]

    def enforce(self) -> None:
        if not self.under_way:
            return
        now = time.monotonic()
        if now >= self._kill_at:
            self.forced = self.forced or self._leader is not None
            self._kill()
            return
        if now >= self._term_at and self._leader and not self._roles:
            self._pause_shells(self._leader)
        running = self._running()
        if now >= self._term_at:
            self._signal(running, is_late=now >= (self._term_at + self._kill_at) / 2)
        elif self._paused and not (running or self._commands_run()):
            # A program that ended without hearing the request is done, so its shell may go on.
            self._resume_shells(terminate=self.heard)
            self._roles = None

    def _commands_run(self) -> bool:
        return bool(self._roles and any(map(look_up, self._roles.commands)))

    def _signal(self, running: list[Process], is_late: bool) -> None:
        """Send SIGTERM to the programs only, as data loaders must live while they save."""
        has_trap = self._roles and any(each.handles_sigterm for each in self._roles.shells)
        # With `trap 'kill -USR1 $!' TERM; train & wait`, the trap knows how to make it save.
        left_to_trap = [
            each
            for each in running
            if has_trap and each.is_in_background and not each.handles_sigterm
        ]
        is_traps_turn = bool(running) and left_to_trap == running and not is_late
        self._terminate([] if is_traps_turn else [each.pid for each in running])
        if running and not (is_traps_turn or is_late):
            return
        self._resume_shells(terminate=True)
        if not running:
            self._terminate([self._leader] if self._leader else process_tree.children(os.getpid()))
