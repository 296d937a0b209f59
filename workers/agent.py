"""Keeping what a node runs equal to what the store says that it should run."""

import os
import select
import threading
import time
from contextlib import suppress

import structlog

from mlsched.errors import MlschedError, Unreachable
from mlsched.model import events
from mlsched.model.job import Assignment, Reason
from mlsched.model.node import NodeSpec, Reading
from mlsched.store import output
from mlsched.store.node import NodeStore

from .disk import NodeDisk
from .hardware.monitor import Monitor
from .launcher import Launcher, NotLaunched
from .orphans import end_orphans
from .relay import Relay, request_stop
from .supervisor import segments
from .supervisor.folder import open_pipe, send_line

log = structlog.get_logger()

_RELAY_SECONDS = 0.2
_RECONCILE_SECONDS = 2.0
#: An end that the scheduler has not confirmed by then may have been lost.
_RESEND_SECONDS = 60.0
#: After this, a process that has not left its GPU is shown as a stranger's, and the task may end.
_GPU_RELEASE_SECONDS = 60.0


class Displaced(MlschedError):
    """The store is another one now, or this node's name has gone to another machine."""


class Agent:
    def __init__(
        self, node: NodeSpec, disk: NodeDisk, store: NodeStore, launcher: Launcher, monitor: Monitor
    ) -> None:
        self._node, self._disk, self._store = node, disk, store
        self._launcher, self._monitor = launcher, monitor
        self._lock = threading.Lock()
        self._relays: dict[str, Relay] = {}
        self._wake = open_pipe(disk.wake_pipe)
        self._joined = False

    @property
    def is_idle(self) -> bool:
        return not self._relays

    def reconcile(self) -> None:
        """Start, adopt and stop tasks. Calling this again, at any time, does no harm."""
        with self._lock:
            cluster, wanted = self._store.assignments()
            if cluster != self._disk.cluster:
                raise Displaced("the cluster's data has been replaced")
            for key, assignment in wanted.items():
                if key not in self._relays:
                    self._take_on(assignment)
                self._relays[key].assignment = assignment
                self._relays[key].forward_stop()
            for key in self._relays.keys() - wanted.keys():
                if self._relays.pop(key).ended_at is not None:
                    self._disk.confirm(key)

    def monitor(self) -> None:
        """Measure the hardware and tell the scheduler, for which this is also a sign of life."""
        with self._lock:
            if not self._store.claim_name(self._disk.identity):
                raise Displaced(f"another machine now runs as node {self._node.name}")
            backlog, known = self._store.backlog_and_membership()
            if not self._joined or not (known or backlog):
                self._store.publish([events.NodeJoined(self._node, self._measure())])
                self._joined = True
            elif not backlog:
                self._store.publish([events.NodeMeasured(self._measure())])

    def fetch_output(self, task: str, kind: events.OutputKind, offset: int) -> None:
        piece = segments.read(self._disk.task_folder(task).path, kind, offset, output.CHUNK_BYTES)
        request = events.OutputRequested(self._node.name, task, kind, offset)
        output.put_chunk(self._store.connection, request, piece)

    def leave(self) -> None:
        with suppress(Displaced):
            self.reconcile()
        self._lock.acquire()  # for good: nothing is launched after this
        self._store.leave()

    def run_relays(self) -> None:
        """Pass on news when a supervisor says there is some, and on timers in any case."""
        relay_at = reconcile_at = 0.0
        while True:
            timeout = (
                min(relay_at, reconcile_at) if self._relays else reconcile_at
            ) - time.monotonic()
            woken = select.select([self._wake], [], [], max(0.0, timeout))[0]
            keys = os.read(self._wake, 65536).decode(errors="replace").split() if woken else []
            try:
                if time.monotonic() >= reconcile_at:
                    self.reconcile()
                    self._end_unwanted()
                    reconcile_at = time.monotonic() + _RECONCILE_SECONDS
                if time.monotonic() >= relay_at:
                    keys, relay_at = list(self._relays), time.monotonic() + _RELAY_SECONDS
                for key in keys:
                    with self._lock:
                        if key in self._relays:
                            self._advance(self._relays[key])
            except Unreachable as error:
                log.warning("Redis is away", error=str(error))
                time.sleep(0.5)

    def _take_on(self, assignment: Assignment) -> None:
        key, folder = assignment.key, self._disk.task_folder(assignment.key)
        lock = self._disk.lock_task(key)
        try:
            is_new = lock is not None and not (assignment.started or os.path.exists(folder.claimed))
            relay = Relay(assignment, folder, self._store, is_new)
            if is_new and lock is not None:
                try:
                    self._launcher.launch(assignment, lock)
                except NotLaunched as refusal:
                    relay.result = refusal.result
                    send_line(self._disk.wake_pipe, key)
            self._relays[key] = relay
            log.info("launching task" if is_new else "adopting task", task=key)
        finally:
            if lock is not None:
                os.close(lock)

    def _advance(self, relay: Relay) -> None:
        if relay.ended_at is not None and time.monotonic() - relay.ended_at < _RESEND_SECONDS:
            return
        # In this order, a supervisor that has just finished is not taken for a dead one.
        supervised = relay.result is not None or self._disk.is_supervised(relay.assignment.key)
        relay.look()
        if not supervised and relay.result is None and end_orphans(relay.folder):
            relay.result = self._lost(relay)
        relay.forward_stop()
        ended, also = relay.result is not None, list[events.NodeEvent]()
        if relay.result and relay.assignment.gpu_uuids:
            ended = self._has_left_gpus(relay.assignment.key, relay.result["at"])
            if ended:
                also.append(events.NodeMeasured(self._measure(without=relay)))
        relay.publish(ended, also)

    def _has_left_gpus(self, key: str, ended_at: float) -> bool:
        """A driver can take seconds to free a dead process's memory."""
        self._measure()
        return not self._monitor.is_on_gpu(key) or time.time() - ended_at > _GPU_RELEASE_SECONDS

    def _lost(self, relay: Relay) -> dict[str, object]:
        if os.path.exists(relay.folder.claimed):
            reason, message = (
                Reason.SUPERVISOR_LOST,
                "its supervisor was killed, or its machine restarted",
            )
        elif relay.assignment.started:
            reason, message = Reason.NODE_LOST, "its node came back without any trace of it"
        else:
            reason, message = Reason.LAUNCH_FAILED, "its supervisor did not start"
        log.warning("task lost", task=relay.assignment.key, cause=message)
        with suppress(OSError):
            os.unlink(relay.folder.launch)
        return {"at": time.time(), "reason": reason, "message": message}

    def _end_unwanted(self) -> None:
        """End tasks that run here although the store no longer assigns them."""
        with self._lock:
            for key in set(self._disk.unconfirmed_tasks()) - self._relays.keys():
                folder = self._disk.task_folder(key)
                if self._disk.is_supervised(key):
                    request_stop(folder, Reason.CANCELLED, 5)
                elif os.path.exists(folder.result) or end_orphans(folder):
                    self._disk.confirm(key)

    def _measure(self, without: Relay | None = None) -> Reading:
        relays = [r for r in self._relays.values() if r.ended_at is None and r is not without]
        for relay in relays:
            relay.look()
        reading = self._monitor.measure([relay.watched() for relay in relays])
        for relay in relays:
            for uuid, mib in reading.tasks[relay.assignment.key].gpu_mem_mib.items():
                relay.peak_gpu_mem_mib[uuid] = max(mib, relay.peak_gpu_mem_mib.get(uuid, 0))
        return reading
