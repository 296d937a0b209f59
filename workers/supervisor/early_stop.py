"""Ending one run of training as a success. What comes after it in the job is left to run."""

import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import compress
from typing import Any

from . import process_tree
from .checkpoints import Checkpoints
from .curves.recorder import Recorder
from .listeners import Listeners
from .roles import Process, look_up, read_roles, started_at

EARLY_STOPS = ("converged", "target", "halved")
EVIDENCE = ("asks", "checkpoint", "handles_sigterm")
#: The signal on which a Python with our hooks exits with 0, so that `&&` goes on.
QUIET_EXIT = signal.SIGRTMIN + 7
#: After this long, a stop counts as passed even if no new run of training has begun.
_SETTLING_SECONDS = 30.0


@contextmanager
def _paused(pid: int) -> Iterator[bool]:
    """Pause a process, so that it cannot begin to save. Yields False if it has not stopped."""
    process_tree.send([pid], signal.SIGSTOP)
    try:
        give_up = time.monotonic() + 1
        while (
            busy := process_tree.states(pid) & {b"R", b"S", b"D"}
        ) and time.monotonic() < give_up:
            time.sleep(0.002)
        yield not busy
    finally:
        process_tree.send([pid], signal.SIGCONT)


class EarlyStops:
    def __init__(
        self, leader: int, listeners: Listeners, checkpoints: Checkpoints, recorder: Recorder
    ) -> None:
        self._leader, self._listeners = leader, listeners
        self._checkpoints, self._recorder = checkpoints, recorder
        self._order: dict[str, Any] | None = None
        self._has_seen_program = False
        #: The cause of the latest stop that has reached the training.
        self.cause: str | None = None
        #: The signalled processes, whether a shell was above them, and their descendants.
        self.signalled: dict[int, Process] = {}
        self.is_under_shell = False
        self._helpers: dict[int, str | None] = {}
        self.passed = 0

    @property
    def under_way(self) -> bool:
        return bool(self._order and self._order["number"] > self.passed)

    def trainers(self) -> list[Process]:
        """Return the programs that were running at the latest report, and not later ones."""
        roles, trained_at = read_roles(self._leader), self._recorder.trained_at
        self.is_under_shell = self.is_under_shell or bool(roles.shells and self._order)
        ages = {each: (trained_at or math.inf) - started_at(each.pid) for each in roles.foreground}
        self._has_seen_program |= any(a > 0.5 and not p.is_wrapper for p, a in ages.items())
        return [
            each
            for each, age in ages.items()
            if age > 0.01 and not (each.is_wrapper and self._has_seen_program)
        ]

    def evidence(self, output_bytes: int) -> list[str]:
        recorder, trainers = self._recorder, []
        if recorder.began_at:
            pids, trainers = process_tree.descendants(os.getpid()), self.trainers()
            is_python = any(each.catches(QUIET_EXIT) for each in trainers)
            self._checkpoints.look(pids, is_python, output_bytes, recorder)
        handles = trainers and all(each.handles_sigterm for each in trainers)
        return list(
            compress(EVIDENCE, (self._listeners.are_present, self._checkpoints.exist, handles))
        )

    def request(self, cause: str, grace_seconds: float, order: dict[str, Any]) -> None:
        if order["number"] <= self.passed or (self._order or {}).get("number") == order["number"]:
            return  # a restarted node repeats its requests
        self._segment = self._recorder.segment
        if order["segment"] not in (None, self._segment):
            self.passed = order["number"]
            return
        self._order, self._asked_for, self._grace_seconds = order, cause, grace_seconds
        self._settled_at = time.time() + min(grace_seconds, _SETTLING_SECONDS)
        self._told_at, self._is_asking = math.inf, self._listeners.are_present
        self._listeners.ask(cause)
        self.enforce()

    def drop(self) -> None:
        """Abandon the early stop, because the whole task is ending."""
        self.note_answer()
        self._order = None

    def note_answer(self) -> None:
        if self._order and self._told_at == math.inf and self._listeners.have_heard:
            self.cause, self._told_at, self._is_asking = self._asked_for, time.time(), True

    def enforce(self) -> None:
        if not (order := self._order):
            return
        self.note_answer()
        self._end_helpers()
        has_moved_on = self._recorder.segment != self._segment
        if has_moved_on or time.time() >= self._settled_at:
            self.passed = order["number"]
        if has_moved_on:
            self._listeners.withdraw()
            self._order = None
        elif self._told_at == math.inf:
            if order["signals"] and not self._is_asking:
                # A rank that gives no metric relies on the evidence of the one that does.
                self._signal(order["may_force"] or order["segment"] is None)
        elif time.time() >= self._told_at + self._grace_seconds:
            self._insist(order["may_force"] or self._checkpoints.exist)

    def _signal(self, may_force: bool) -> None:
        trainers = self.trainers()
        if not (trainers and (may_force or all(each.handles_sigterm for each in trainers))):
            return
        with ExitStack() as stack:
            unprepared = [each.pid for each in trainers if not each.handles_sigterm]
            if not all(stack.enter_context(_paused(pid)) for pid in unprepared):
                return
            helpers = [pid for each in trainers for pid in process_tree.descendants(each.pid)]
            if unprepared and self._checkpoints.is_being_written(unprepared + helpers):
                return
            self._helpers = {pid: process_tree.birth(pid) for pid in helpers}
            for each in trainers:
                is_quiet = not each.handles_sigterm and each.catches(QUIET_EXIT)
                process_tree.send([each.pid], QUIET_EXIT if is_quiet else signal.SIGTERM)
                self.signalled[each.pid] = each
        self.cause, self._told_at, self._is_asking = self._asked_for, time.time(), False

    def _alive(self) -> list[Process]:
        ours = set(process_tree.descendants(os.getpid()))
        return [each for pid, each in self.signalled.items() if pid in ours and look_up(pid)]

    def _insist(self, may_force: bool) -> None:
        """Escalate after the grace. A trainer that only evaluates or saves is left alone."""
        still_trains = self._recorder.trained_at > self._told_at + self._grace_seconds
        if self._is_asking:
            if still_trains and may_force:
                self._signal(may_force=True)
            return
        for each in self._alive():
            if not each.handles_sigterm or (still_trains and may_force):
                process_tree.send([each.pid], signal.SIGKILL)

    def _end_helpers(self) -> None:
        """Terminate data loaders and ranks once their trainer has exited."""
        if self._helpers and not self._alive():
            left = [pid for pid, birth in self._helpers.items() if process_tree.birth(pid) == birth]
            process_tree.send(left, signal.SIGTERM)
            self._helpers = {}
