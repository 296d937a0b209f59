"""Passing on what one task's supervisor has written: its start, output, reports and end."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from mlsched.model import events
from mlsched.model.assignment import Assignment
from mlsched.model.job import Outcome, Reason, Site, Usage
from mlsched.model.messages import Announcement, EarlyStop, Notes
from mlsched.store.node import NodeStore
from mlsched.store.output import TAIL_BYTES, Piece

from .drivers import driver_of
from .hardware.monitor import Watched
from .reports import read_reports
from .supervisor import log_files
from .supervisor.folder import (
    CORES,
    EARLY_ORDER,
    SIGNALS,
    SUSPENSION_ORDER,
    TIME_LIMIT,
    TaskFolder,
    read_json,
    send_line,
)
from .supervisor.verdict import GPU_IS_FULL

_METRICS_AT_ONCE, _LATEST_BYTES = 256 * 1024, 16 * 1024


class TaskWatcher:
    """Publishes one task's news. Its state can be rebuilt from the task's folder and the store."""

    def __init__(
        self,
        assignment: Assignment,
        folder: TaskFolder,
        store: NodeStore,
        is_new: bool,
        gpu_terms: Callable[[Assignment], dict[str, Any]],
    ) -> None:
        self.assignment = assignment
        self.folder = folder
        self._store, self._gpu_terms = store, gpu_terms
        self._suspension_sent = 0
        self.started: dict[str, Any] | None = None
        self.result: dict[str, Any] | None = None
        self.peak_gpu_mem_mib: dict[str, int] = {}
        self.end_published = self.has_failed = False
        self._start_published = assignment.started
        self._published_at = 0.0
        self._messages: dict[str, str] = {}
        self._stop_sent: tuple[Reason, EarlyStop | None] | None = None
        self._notes = self._notes_published = assignment.notes
        self._controls_sent: dict[str, str] = {}
        self._instructed: Assignment | None = None
        #: The time limit that the supervisor was launched with, or -1 if that is not known.
        self._first_limit = assignment.spec.time_seconds if is_new else -1
        self._shipped: dict[events.OutputKind, int] | None = (
            {"log": 0, "metrics": 0} if is_new else None
        )

    def look(self) -> None:
        """Read the supervisor's files."""
        self.result = self.result or read_json(self.folder.result)
        self.started = (
            self.started or (self.result or {}).get("started") or read_json(self.folder.started)
        )
        spec = self.assignment.spec
        is_noted = spec.has_rule or spec.persistent or spec.is_restartable
        if (is_noted or self.assignment.suspension) and (notes := read_json(self.folder.notes)):
            said, notes["announcement"] = notes.get("announcement"), self._notes.announcement
            with suppress(ValueError):  # the job wrote it, and it may be nonsense
                notes["announcement"] = said and msgspec.json.decode(said, type=Announcement)
            self._notes = msgspec.convert(notes, Notes)

    @property
    def has_unsent_suspension(self) -> bool:
        return self._notes.suspension != self._notes_published.suspension

    def update(self, assignment: Assignment, resend: bool) -> None:
        """Take the latest assignment. With `resend`, publish again what it does not reflect."""
        self.assignment = assignment
        self.instruct()
        if not resend:
            return
        self._start_published = self.assignment.started or self.assignment.stop is Reason.NODE_LOST
        self._notes_published = self.assignment.notes
        self.end_published = False

    def watched(self) -> Watched:
        supervisor = self.started["supervisor"] if self.started and not self.result else None
        former = frozenset((self.result or {}).get("pids", ()))
        task, before = self.assignment, (self.started or {}).get("cpu_seconds_before", 0.0)
        booked = task.spec.gpu_mem_mib
        gpus, cpus = ((), ()) if self._notes.is_suspended else (task.gpu_uuids, task.cpus)
        container_pid = (self.started or {}).get("container_pid")
        traces = self._traces() if supervisor else None
        return Watched(
            task.key, gpus, supervisor, former, cpus, booked, before, container_pid, traces
        )

    def _traces(self) -> object:
        """The sizes of the task's output, and the time at which its owner last typed."""
        sizes = [log_files.size(self.folder.path, kind) for kind in TAIL_BYTES]
        with suppress(OSError, KeyError):
            return sizes, os.lstat((self.started or {})["control"]).st_mtime_ns
        return sizes

    def pids(self) -> list[int]:
        return self.watched().pids()

    def latest_reports(self) -> bytes:
        start = max(0, log_files.size(self.folder.path, "metrics") - _LATEST_BYTES)
        return log_files.read(self.folder.path, "metrics", start, _LATEST_BYTES)[1]

    def instruct(self) -> None:
        """Pass on to the supervisor what has changed in the assignment, such as a stop."""
        if self.started and not self.result and self._instructed != self.assignment:
            files = driver_of(self.assignment.spec).control_files(self.assignment)
            # The cores go first, so that the task can use those that its files name.
            if cores := self.assignment.granted_cpus:
                files = {CORES: json.dumps(cores), **files}
            if (
                self.assignment.spec.time_seconds != self._first_limit
                or TIME_LIMIT in self._controls_sent
            ):
                files[TIME_LIMIT] = json.dumps(self.assignment.spec.time_seconds)
            if signals := self.assignment.signals:
                files[SIGNALS] = msgspec.json.encode(signals).decode()
            for name, text in files.items():
                if self._controls_sent.get(name) != text:
                    if not send_line(self.folder.commands, json.dumps([name, text])):
                        break
                    self._controls_sent[name] = text
            if files.items() <= self._controls_sent.items():
                self._instructed = self.assignment
        if self.started and not self.result and self._suspension_sent != self.assignment.suspension:
            self._order_suspension(self.assignment)
        stop, order = self.assignment.stop, self.assignment.early_order
        if not stop or (stop, order) == self._stop_sent or self.result:
            return
        terms = json.dumps([EARLY_ORDER, msgspec.json.encode(order).decode()])
        if send_line(self.folder.commands, terms) and request_stop(
            self.folder, stop, self.assignment.grace_seconds
        ):
            self._stop_sent = (stop, order)

    def _order_suspension(self, task: Assignment) -> None:
        order = {
            "number": task.suspension,
            "cpus": task.cpus,
            "unless_it_asks": task.may_save_instead,
            **self._gpu_terms(task),
        }
        if send_line(self.folder.commands, json.dumps([SUSPENSION_ORDER, order])):
            self._suspension_sent = task.suspension

    def end(self, reason: Reason, message: str) -> None:
        """Kill the task for something that the node has seen it do."""
        if not self.result and request_stop(self.folder, reason, 0):
            self._messages[reason] = message

    def publish(self, with_end: bool, also: list[events.NodeEvent]) -> None:
        key, spec = self.assignment.key, self.assignment.spec
        has_news = with_end or (self.started and not self._start_published)
        is_awaited = spec.pty or spec.persistent or self.has_unsent_suspension
        # With a tenth to spare, so that the caller's own timer is not just missed.
        is_due = (
            time.monotonic() - self._published_at > 0.9 * self._store.intervals.shipping_seconds
        )
        if not (has_news or is_awaited or is_due):
            return
        if not has_news:
            self._published_at = time.monotonic()
        # Unknown until the write is acknowledged, as it may succeed without a reply.
        shipped = self._shipped or {
            kind: self._store.shipped_bytes(key, kind) for kind in TAIL_BYTES
        }
        self._shipped = None
        while True:
            pieces = self._new_output(shipped)
            shipped.update({kind: start + len(data) for kind, (start, data) in pieces.items()})
            caught_up = "metrics" not in pieces or len(pieces["metrics"][1]) < _METRICS_AT_ONCE // 2
            happened = [*(also if caught_up else ()), *self._events(pieces, shipped)]
            if with_end and caught_up:
                happened.append(self._end(shipped))
            if happened or pieces:
                self._store.publish(happened, key, pieces)
            self._start_published = self._start_published or self.started is not None
            self._notes_published = self._notes
            if caught_up or not with_end:
                break
        self._shipped = shipped
        if with_end:
            self.end_published = True

    def _new_output(self, shipped: dict[events.OutputKind, int]) -> dict[events.OutputKind, Piece]:
        path, tail = self.folder.path, self._store.tail_bytes("log")
        # Of a flood, only the tail is worth sending. Readers fetch the rest if they want it.
        log = log_files.read(
            path, "log", max(shipped["log"], log_files.size(path, "log") - tail), tail
        )
        start, lines = log_files.read(path, "metrics", shipped["metrics"], _METRICS_AT_ONCE)
        pieces: dict[events.OutputKind, Piece] = {
            "log": log,
            "metrics": (start, lines[: lines.rfind(b"\n") + 1]),
        }
        return {kind: piece for kind, piece in pieces.items() if piece[1]}

    def _events(
        self, pieces: dict[events.OutputKind, Piece], shipped: dict[events.OutputKind, int]
    ) -> list[events.NodeEvent]:
        key, started = self.assignment.key, self.started
        happened: list[events.NodeEvent] = []
        if started and not self._start_published:
            site = msgspec.convert(started["site"], Site)
            happened.append(events.TaskStarted(key, time.time() - started["at"], site))
        if "metrics" in pieces:
            began = started["at"] if started else time.time()
            lines, metric = pieces["metrics"][1], self.assignment.spec.metric
            happened.append(read_reports(key, shipped["metrics"], lines, metric, began))
        if started and self._notes != self._notes_published:
            happened.append(events.TaskNoted(key, self._notes))
        return happened

    def _end(self, shipped: dict[events.OutputKind, int]) -> events.TaskEnded:
        result = self.result or {}
        message = self._messages.get(result.get("reason", "")) or result.get("message")
        outcome = Outcome(
            exit_code=result.get("exit_code"),
            reason=Reason(result["reason"]) if result.get("reason") else None,
            message=message and message.encode(errors="replace").decode()[:2000],
            run_seconds=result.get("run_seconds"),
            saved_state=result.get("saved_state", False),
            usage=Usage(
                result.get("cpu_seconds", 0), 0, result.get("mem_mib", 0), self.peak_gpu_mem_mib
            ),
            log_bytes=shipped["log"],
            metrics_bytes=shipped["metrics"],
            signal=result.get("signal", 0),
            is_gpu_full=message == GPU_IS_FULL,
        )
        return events.TaskEnded(self.assignment.key, time.time() - result["at"], outcome)


def request_stop(folder: TaskFolder, reason: Reason, grace_seconds: float) -> bool:
    return send_line(folder.commands, json.dumps([reason, grace_seconds]))
