"""Keeping what a node runs equal to what the store says that it should run."""

import os
import select
import threading
import time
from contextlib import suppress
from functools import cache

import structlog
from msgspec.structs import replace

from mlsched.errors import MlschedError, Unreachable
from mlsched.model import events
from mlsched.model.job import Assignment, Outcome, Reason
from mlsched.model.node import NodeSpec, Reading
from mlsched.model.pace import MONITOR_SECONDS
from mlsched.store import output
from mlsched.store.node import NodeStore

from .cache.control import CacheControl
from .disk import NodeDisk
from .hardware.monitor import Monitor
from .keyboard import pass_keystrokes
from .launcher import Launcher, NotLaunched
from .orphans import end_orphans, wake_supervisor
from .relay import Relay, request_stop
from .supervisor import segments
from .supervisor.family import BOOT_ID
from .supervisor.folder import TaskFolder, open_pipe, read_json, send_line

log = structlog.get_logger()

_RELAY_SECONDS = 0.2
#: After this, a process that has not left its GPU is shown as a stranger's, and the task may end.
_GPU_RELEASE_SECONDS = 60.0


class Displaced(MlschedError):
    """The store is another one now, or this node's name has gone to another machine."""


class Agent:
    def __init__(
        self,
        node: NodeSpec,
        disk: NodeDisk,
        store: NodeStore,
        launcher: Launcher,
        monitor: Monitor,
        caches: CacheControl,
        identity: str,
    ) -> None:
        self._node, self._disk, self._store = node, disk, store
        self._launcher, self._monitor, self._caches = launcher, monitor, caches
        self._lock = threading.Lock()
        self._relays: dict[str, Relay] = {}
        self._wake = open_pipe(disk.wake_pipe)
        self._identity = identity
        self._reading_sent_at = 0.0
        self._joined = self._caught_up = False
        #: The tasks that were assigned before this process began.
        self._inherited: set[str] | None = None
        self._unwanted: set[str] = set()
        #: The held tasks for which it has said whether it is ready.
        self._answered: set[str] = set()

    @property
    def is_idle(self) -> bool:
        return not self._relays

    def reconcile(self) -> None:
        """Start, adopt and stop tasks. Calling this again, at any time, does no harm."""
        with self._lock:
            self._reconcile()

    def _reconcile(self) -> set[str]:
        """Returns the keys of the tasks that the store assigns."""
        cluster, wanted, up_to_date = self._store.orders()
        if cluster != self._disk.cluster:
            raise Displaced("the cluster's data has been replaced")
        # An earlier process of this node may have handed a task back. Until the scheduler has read
        # that, the assignment still stands, and starting it would run the job twice.
        self._caught_up = self._caught_up or up_to_date
        if self._inherited is None:
            self._inherited = set(wanted)
        books = any(assignment.caches for assignment in wanted.values())
        if (
            books
            and not (self._relays or self._inherited & wanted.keys())
            and self._caches.calibrate()
        ):
            self._node, self._joined = self._caches.described(), False
        self._caches.enforce(wanted)
        # If a failover lost an assignment, the job would be started a second time.
        is_safe = cache(self._store.orders_are_safe)
        for key, assignment in wanted.items():
            if key not in self._relays and assignment.held:
                self._get_ready(assignment, up_to_date)
            elif key not in self._relays and (assignment.started or is_safe()):
                self._take_on(assignment)
            if relay := self._relays.get(key):
                relay.assignment = assignment
                relay.forward_orders()
                if up_to_date:
                    relay.repeat_what_was_lost()
        self._answered &= wanted.keys()
        for key in self._relays.keys() - wanted.keys():
            if self._relays.pop(key).end_published:
                self._disk.confirm(key)
        return set(wanted)

    def monitor(self) -> None:
        """Measure the hardware and tell the scheduler, for which this is also a sign of life."""
        with self._lock:
            if not self._store.claim_name(self._identity):
                raise Displaced(f"another machine now runs as node {self._node.name}")
            backlog, known = self._store.backlog_and_membership()
            self._end_unwanted(self._reconcile())
            for key in filter(self._disk.is_supervised, {*self._relays, *self._unwanted}):
                wake_supervisor(self._disk.task_folder(key))
            if not self._joined or not (known or backlog):
                self._store.publish([events.NodeJoined(self._node, self._measure())])
                self._joined = True
            elif not backlog:
                measured = events.NodeMeasured(self._measure())
                news = list[events.NodeEvent](self._caches.profile(self._relays))
                # Half a tick early, as ticks are not exact.
                pause = self._store.pace.reading_seconds - MONITOR_SECONDS / 2
                if news or time.monotonic() - self._reading_sent_at >= pause:
                    self._store.publish([measured, *news])
                    self._reading_sent_at = time.monotonic()

    def fetch_output(self, task: str, kind: events.OutputKind, offset: int) -> None:
        piece = segments.read(self._disk.task_folder(task).path, kind, offset, output.CHUNK_BYTES)
        request = events.OutputRequested(self._node.name, task, kind, offset)
        output.put_chunk(self._store.connection, request, piece)

    def leave(self) -> None:
        with suppress(Displaced, Unreachable):
            self.reconcile()
        self._lock.acquire()  # for good: nothing is launched after this
        self._caches.enforce({})
        self._store.leave()

    def run_relays(self) -> None:
        """Pass on news when a supervisor says there is some, and on a timer in any case."""
        relay_at = 0.0
        while True:
            busy = self._relays or not self._caught_up
            timeout = max(0.0, relay_at - time.monotonic()) if busy else 1.0
            woken = select.select([self._wake], [], [], timeout)[0]
            keys = os.read(self._wake, 65536).decode(errors="replace").split() if woken else []
            try:
                if time.monotonic() >= relay_at:
                    if not self._caught_up:
                        self.reconcile()
                    keys, relay_at = list(self._relays), time.monotonic() + _RELAY_SECONDS
                for key in dict.fromkeys(keys):
                    with self._lock:
                        if key in self._relays:
                            self._advance_alone(self._relays[key])
            except Unreachable:
                time.sleep(0.5)

    def _get_ready(self, assignment: Assignment, up_to_date: bool) -> None:
        """Answer once, and again if the scheduler has read all and still lacks the answer."""
        key = assignment.key
        on_its_way = not self._caught_up or (key in self._answered and not up_to_date)
        if not assignment.stop and (assignment.ready or on_its_way):
            return
        answer: events.NodeEvent = events.TaskReady(key)
        try:
            self._launcher.get_ready(assignment)
        except NotLaunched as refusal:
            answer = events.TaskEnded(key, 0, Outcome(None, Reason.DECLINED, refusal.message))
        self._store.publish([answer])
        self._answered.add(key)

    def _take_on(self, assignment: Assignment) -> None:
        key, folder = assignment.key, self._disk.task_folder(assignment.key)
        lock, result = None, None
        try:
            _set_aside_namesake(folder, assignment)
            is_new = not (
                assignment.started
                or self._disk.is_supervised(key)
                or os.path.exists(folder.claimed)
            )
            if is_new and not self._caught_up:
                return
            lock = self._disk.lock_task(key)
            if is_new and lock is not None:
                self._launcher.launch(assignment, lock)
        except NotLaunched as refusal:
            result = refusal.result
        except Unreachable:
            raise
        except OSError as error:
            # Without its folder the node cannot tell whether it once started the task.
            log.warning("cannot take on a task", task=key, error=str(error))
            if assignment.started or not self._fresh_key(key):
                return
            is_new, result = True, NotLaunched(Reason.DECLINED, str(error)).result
        finally:
            if lock is not None:
                os.close(lock)
        log.info("launching task" if is_new else "adopting task", task=key)
        self._relays[key] = Relay(assignment, folder, self._store, is_new and self._fresh_key(key))
        self._relays[key].result = result
        if result:
            send_line(self._disk.wake_pipe, key)
        elif assignment.spec.pty:
            typist = (self._relays[key], self._store)
            threading.Thread(target=pass_keystrokes, args=typist, daemon=True).start()

    def _fresh_key(self, key: str) -> bool:
        """Whether the task was assigned after this process began."""
        return key not in (self._inherited or ())

    def _advance_alone(self, relay: Relay) -> None:
        """Whatever is wrong with one task's files, the node and its other tasks carry on."""
        try:
            self._advance(relay)
        except MlschedError:
            raise
        except Exception:
            if not relay.has_failed:
                log.exception("cannot relay a task", task=relay.assignment.key)
            relay.has_failed = True

    def _advance(self, relay: Relay) -> None:
        if relay.end_published:
            return
        # In this order, a supervisor that has just finished is not taken for a dead one.
        supervised = relay.result is not None or self._disk.is_supervised(relay.assignment.key)
        relay.look()
        if not supervised and relay.result is None and end_orphans(relay.folder):
            relay.result = _lost(relay)
        relay.forward_orders()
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

    def _end_unwanted(self, wanted: set[str]) -> None:
        """End tasks that run here although the store no longer assigns them."""
        self._unwanted = self._disk.unconfirmed_tasks() - wanted
        for key in list(self._unwanted):
            folder = self._disk.task_folder(key)
            if self._disk.is_supervised(key):
                request_stop(folder, Reason.NODE_LOST, 0)
            elif os.path.exists(folder.result) or end_orphans(folder):
                self._disk.confirm(key)
                self._unwanted.remove(key)

    def _measure(self, without: Relay | None = None) -> Reading:
        relays = [r for r in self._relays.values() if not r.end_published and r is not without]
        for relay in relays:
            relay.look()
        reading = self._monitor.measure([relay.watched() for relay in relays])
        for relay in relays:
            for uuid, mib in reading.tasks[relay.assignment.key].gpu_mem_mib.items():
                relay.peak_gpu_mem_mib[uuid] = max(mib, relay.peak_gpu_mem_mib.get(uuid, 0))
            if used := self._monitor.is_over_on_shared_gpu(relay.watched(), reading):
                relay.end_for_gpu_memory(used)
        ending = "it is ending tasks that were given up" if self._unwanted else None
        problem = self._disk.shortage() or ending
        reading = replace(reading, storage_free_mib=self._disk.storage_free_mib)
        return replace(reading, problem=problem, partition_problem=self._caches.problem)


def _set_aside_namesake(folder: TaskFolder, assignment: Assignment) -> None:
    """After a restore, ids are given out again. The folder may be that of the earlier job."""
    claim = read_json(folder.claimed)
    if claim and claim["submitted_at"] != assignment.submitted_at:
        os.rename(folder.path, f"{folder.path}.before-{int(time.time())}")


def _lost(relay: Relay) -> dict[str, object]:
    """The result of a task that has none, and no supervisor either."""
    if os.path.exists(relay.folder.claimed):
        rebooted = (read_json(relay.folder.claimed) or {}).get("boot", BOOT_ID) != BOOT_ID
        reason = Reason.NODE_LOST if rebooted else Reason.SUPERVISOR_LOST
        message = "its machine restarted" if rebooted else "its supervisor was killed"
    elif relay.assignment.started:
        reason, message = Reason.NODE_LOST, "its node came back without any trace of it"
    else:
        reason, message = Reason.DECLINED, "a supervisor did not start"
    log.warning("task lost", task=relay.assignment.key, cause=message)
    with suppress(OSError):
        os.unlink(relay.folder.launch)
    return {"at": time.time(), "reason": reason, "message": message}
