"""Connects a node to the store, its disk and its supervisors. `reconciler.py` decides."""

import json
import os
import select
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import structlog
from msgspec.structs import replace

from mlsched.errors import MlschedError, Unreachable
from mlsched.model import events
from mlsched.model.assignment import Assignment
from mlsched.model.job import Outcome, Reason
from mlsched.model.node import NodeSpec, Reading
from mlsched.model.stats import MONITOR_SECONDS
from mlsched.seams import NodePlugin
from mlsched.store import output
from mlsched.store.node import NodeStore

from .confinement import attempt_gpus
from .disk import NodeDisk
from .hardware.gpu_suspension import GpuSuspension
from .hardware.monitor import Monitor
from .launcher import Launcher, NotLaunched
from .orphans import end_orphans, wake_supervisor
from .reconciler import (
    Adopt,
    Answered,
    Assigned,
    CleanUp,
    Decline,
    DiskFailed,
    Event,
    Forget,
    Instruction,
    Kill,
    Launch,
    Leftovers,
    Prepare,
    Reconciler,
    Update,
    Watching,
)
from .supervisor import log_files
from .supervisor.folder import ATTACH, TaskFolder, open_pipe, read_json, send_line
from .supervisor.process_tree import BOOT_ID
from .watcher import TaskWatcher, request_stop

log = structlog.get_logger()

_WATCH_SECONDS = 0.2
#: After this long a task counts as ended, and its processes still on a GPU count as foreign.
_GPU_RELEASE_SECONDS = 60.0


class Displaced(MlschedError):
    """The cluster's data was replaced, or another machine has taken this node's name."""


class NodeAgent:
    def __init__(
        self,
        node: NodeSpec,
        disk: NodeDisk,
        store: NodeStore,
        launcher: Launcher,
        monitor: Monitor,
        gpu_suspension: GpuSuspension,
        plugins: Sequence[NodePlugin],
        identity: str,
    ) -> None:
        self._node, self._disk, self._store = node, disk, store
        self._launcher, self._monitor, self._plugins = launcher, monitor, plugins
        self._gpu_suspension = gpu_suspension
        self._identity, self._lock = identity, threading.Lock()
        self._reconciler = Reconciler()
        self._watchers: dict[str, TaskWatcher] = {}
        self._wake = open_pipe(disk.wake_pipe)
        #: Tasks that are not assigned to this node any more, but still have processes here.
        self._unwanted: set[str] = set()
        #: The spec and the reading that the scheduler was last sent.
        self._joined_as: NodeSpec | None = None
        self._reading: Reading | None = None
        self._reading_sent_at = 0.0

    @property
    def is_idle(self) -> bool:
        return not self._watchers

    def reconcile(self, keys: Sequence[str] | None = None) -> None:
        """Start, adopt, update or stop the given tasks (default: all). It is idempotent."""
        with self._lock:
            # Asking about the ended tasks too costs nothing, and lets the node forget them.
            ended = (key for key, watcher in self._watchers.items() if watcher.end_published)
            self._reconcile([*keys, *ended] if keys and self._reconciler.has_caught_up else None)

    def check_everything(self) -> None:
        """Reconcile all tasks, to make up for lost messages and dead supervisors."""
        with self._lock:
            if not self._store.claim_name(self._identity):
                raise Displaced(f"another machine now runs as node {self._node.name}")
            self._reconcile(None)
            self._unwanted = self._disk.unconfirmed_tasks() - self._reconciler.wanted.keys()
            self._handle(Leftovers({key: self._disk.find(key) for key in self._unwanted}))
            for key in filter(self._disk.is_supervised, {*self._watchers, *self._unwanted}):
                wake_supervisor(self._disk.task_folder(key))
            silence = time.monotonic() - self._reading_sent_at
            is_late = silence > self._store.intervals.reading_seconds + MONITOR_SECONDS / 2
            if self._reading and is_late and not self._store.backlog_and_membership()[0]:
                self._send(self._reading, [])  # as a heartbeat

    def monitor(self) -> None:
        """Measure the hardware, and tell the scheduler."""
        with self._lock:
            if self._reconciler.inherited is None:
                return  # the node has not read its assignments yet
            backlog, known = self._store.backlog_and_membership()
            wanted = self._reconciler.wanted.values()
            self._gpu_suspension.try_once({uuid for task in wanted for uuid in task.gpu_uuids})
            can_suspend, enforces = not self._gpu_suspension.problem, self._launcher.enforces
            node = replace(self._node, suspends_gpus=can_suspend, enforces=enforces)
            for plugin in self._plugins:
                node = plugin.describe(node)
            reading = self._measure()
            if node != self._joined_as or not (known or backlog):
                self._store.publish([events.NodeJoined(node, reading)])
                self._joined_as, self._reading_sent_at = node, time.monotonic()
            elif not backlog:
                running = {key: each for key, each in self._watchers.items() if each.started}
                news = [event for plugin in self._plugins for event in plugin.events(running)]
                # Half a tick early, as ticks are not exact.
                pause = self._store.intervals.reading_seconds - MONITOR_SECONDS / 2
                if news or time.monotonic() - self._reading_sent_at >= pause:
                    self._send(reading, news)

    def _send(self, reading: Reading, news: list[events.NodeEvent]) -> None:
        self._store.publish([events.NodeMeasured(reading), *news])
        self._reading_sent_at = time.monotonic()

    def _reconcile(self, keys: Sequence[str] | None) -> None:
        cluster, wanted, up_to_date = self._store.desired_state(keys)
        if cluster != self._disk.cluster:
            raise Displaced("the cluster's data has been replaced")
        new = [t for key, t in wanted.items() if not (key in self._watchers or t.at_barrier)]
        on_disk, failures = {}, []
        for task in new:
            try:
                _set_aside_namesake(self._disk.task_folder(task.key), task)
                on_disk[task.key] = self._disk.find(task.key)
            except OSError as error:
                failures.append((task, error))
        is_replicated = all(task.started for task in new) or self._store.is_replicated()
        event = Assigned(wanted, on_disk, up_to_date, keys, is_replicated)
        instructions = self._reconciler.handle(event)
        self._apply_plugins()
        for instruction in instructions:
            self._execute(instruction)
        for task, failure in failures:
            self._disk_failed(task, failure)

    def _apply_plugins(self) -> None:
        ended = {key for key, watcher in self._watchers.items() if watcher.end_published}
        wanted = {key: task for key, task in self._reconciler.wanted.items() if key not in ended}
        may_run = {*self._watchers, *(self._reconciler.inherited or ())}
        is_idle = not self._unwanted and may_run.isdisjoint(wanted)
        for plugin in self._plugins:
            try:
                plugin.apply(wanted, is_idle)
            except Exception:  # tasks must start and stop regardless
                log.exception("a plugin failed", plugin=type(plugin).__name__)

    def _handle(self, event: Event) -> None:
        for instruction in self._reconciler.handle(event):
            self._execute(instruction)

    def _execute(self, instruction: Instruction) -> None:
        match instruction:
            case Prepare(task):
                self._prepare(task)
            case Launch(task, is_fresh):
                self._start(task, launches=True, is_fresh=is_fresh)
            case Adopt(task):
                self._start(task, launches=False, is_fresh=False)
            case Decline(task, error):
                self._watch(task, True, NotLaunched(Reason.DECLINED, error).result)
            case Update(task, resend):
                self._watchers[task.key].update(task, resend)
            case Forget(key):
                if self._watchers.pop(key).end_published:
                    self._disk.confirm(key)
            case Kill(key):
                request_stop(self._disk.task_folder(key), Reason.NODE_LOST, 0)
            case CleanUp(key):
                folder = self._disk.task_folder(key)
                if os.path.exists(folder.result) or end_orphans(folder):
                    self._disk.confirm(key)
                    self._unwanted.discard(key)

    def fetch_output(self, task: str, kind: events.OutputKind, offset: int) -> None:
        piece = log_files.read(self._disk.task_folder(task).path, kind, offset, output.CHUNK_BYTES)
        request = events.OutputRequested(self._node.name, task, kind, offset)
        output.put_chunk(self._store.connection, request, piece)

    def attach(self, task: str, token: str) -> None:
        if (watcher := self._watchers.get(task)) and watcher.started:
            send_line(watcher.folder.commands, json.dumps([ATTACH, token]))

    def leave(self) -> None:
        with suppress(Displaced, Unreachable):
            self.reconcile()
        self._lock.acquire()  # never released, so nothing is launched after this
        for plugin in self._plugins:
            plugin.apply({}, is_idle=False)
        self._store.leave()

    def run_watchers(self) -> None:
        """Advance a task's watcher when its supervisor wakes the node, and all on a timer."""
        poll_at = 0.0
        while True:
            busy = self._watchers or not self._reconciler.has_caught_up
            timeout = max(0.0, poll_at - time.monotonic()) if busy else 1.0
            woken = select.select([self._wake], [], [], timeout)[0]
            keys = os.read(self._wake, 65536).decode(errors="replace").split() if woken else []
            try:
                if time.monotonic() >= poll_at:
                    if not self._reconciler.has_caught_up:
                        self.reconcile()
                    keys, poll_at = list(self._watchers), time.monotonic() + _WATCH_SECONDS
                for key in dict.fromkeys(keys):
                    with self._lock:
                        if key in self._watchers:
                            self._advance_safely(self._watchers[key])
            except Unreachable:
                time.sleep(0.5)

    def _prepare(self, task: Assignment) -> None:
        answer: events.NodeEvent = events.TaskReady(task.key)
        try:
            self._launcher.get_ready(task)
        except NotLaunched as refusal:
            answer = events.TaskEnded(task.key, 0, Outcome(None, Reason.DECLINED, refusal.message))
        self._store.publish([answer])
        self._handle(Answered(task.key))

    def _start(self, task: Assignment, launches: bool, is_fresh: bool) -> None:
        lock, result = None, None
        try:
            lock = self._disk.lock_task(task.key)
            if launches and lock is not None:
                self._launcher.launch(task, lock, self._attempt_gpus(task))
        except NotLaunched as refusal:
            result = refusal.result
        except Unreachable:
            raise
        except OSError as error:
            self._disk_failed(task, error)
            return
        finally:
            if lock is not None:
                os.close(lock)
        log.info("launching task" if launches else "adopting task", task=task.key)
        self._watch(task, is_fresh, result)

    def _disk_failed(self, task: Assignment, error: OSError) -> None:
        log.warning("cannot take on a task", task=task.key, error=str(error))
        self._handle(DiskFailed(task, str(error)))

    def _watch(self, task: Assignment, is_fresh: bool, result: dict[str, Any] | None) -> None:
        folder = self._disk.task_folder(task.key)
        watcher = TaskWatcher(task, folder, self._store, is_fresh, self._gpu_terms)
        self._watchers[task.key], watcher.result = watcher, result
        self._handle(Watching(task.key))
        watcher.instruct()
        if result:
            send_line(self._disk.wake_pipe, task.key)

    def _gpu_terms(self, task: Assignment) -> dict[str, Any]:
        """What a supervisor needs to know of the task's GPUs, to suspend or resume it."""
        if not task.gpu_uuids:
            return {"gpu_tool": None, "gpu_problem": None}
        self._measure()
        return {
            "gpu_tool": self._gpu_suspension.tool,
            "gpu_problem": self._gpu_suspension.problem,
            "is_on_gpu": self._monitor.is_on_gpu(task.key),
        }

    def _advance_safely(self, watcher: TaskWatcher) -> None:
        """Advance one watcher, so that an error in its files cannot stop the other tasks."""
        try:
            self._advance(watcher)
        except MlschedError:
            raise
        except Exception:
            if not watcher.has_failed:
                log.exception("cannot watch a task", task=watcher.assignment.key)
            watcher.has_failed = True

    def _advance(self, watcher: TaskWatcher) -> None:
        if watcher.end_published:
            return
        # The lock is checked before the result, so that a clean exit never looks like a crash.
        supervised = watcher.result is not None or self._disk.is_supervised(watcher.assignment.key)
        watcher.look()
        if not supervised and watcher.result is None and end_orphans(watcher.folder):
            watcher.result = _lost(watcher)
        watcher.instruct()
        ended, also = watcher.result is not None, list[events.NodeEvent]()
        if watcher.result and watcher.assignment.gpu_uuids:
            ended = self._has_left_gpus(watcher.assignment.key, watcher.result["at"])
            if ended:
                also.append(events.NodeMeasured(self._measure(without=watcher)))
        elif watcher.assignment.gpu_uuids and watcher.has_unsent_suspension:
            also.append(events.NodeMeasured(self._measure()))  # it shows the GPUs as free
        watcher.publish(ended, also)

    def _has_left_gpus(self, key: str, ended_at: float) -> bool:
        """Whether the task's GPUs are free. The GPU driver can take seconds to free memory."""
        self._measure()
        return not self._monitor.is_on_gpu(key) or time.time() - ended_at > _GPU_RELEASE_SECONDS

    def _measure(self, without: TaskWatcher | None = None) -> Reading:
        watchers = [w for w in self._watchers.values() if not w.end_published and w is not without]
        for watcher in watchers:
            watcher.look()
        reading = self._monitor.measure([watcher.watched() for watcher in watchers])
        for watcher in watchers:
            for uuid, mib in reading.tasks[watcher.assignment.key].gpu_mem_mib.items():
                watcher.peak_gpu_mem_mib[uuid] = max(mib, watcher.peak_gpu_mem_mib.get(uuid, 0))
            self._police_gpus(watcher, reading)
        ending = "it is ending tasks that were given up" if self._unwanted else None
        problem = self._disk.shortage() or ending
        reading = replace(reading, problem=problem, storage_free_mib=self._disk.storage_free_mib)
        for plugin in self._plugins:
            reading = plugin.annotate(reading)
        self._reading = reading
        return reading

    def _police_gpus(self, watcher: TaskWatcher, reading: Reading) -> None:
        task = watcher.assignment
        if used := self._monitor.is_over_on_shared_gpu(watcher.watched(), reading):
            over = f"used {used}M of a shared GPU, over its {task.spec.gpu_mem_mib}M"
            watcher.end(Reason.OUT_OF_MEMORY, f"{over}; raise --gpu-mem")
        for gpu in self._monitor.gpus_used_by(task.key):
            if gpu.uuid not in self._attempt_gpus(task):
                cause = "as with `deepspeed --num_gpus` or Accelerate's `gpu_ids`"
                watcher.end(
                    Reason.WRONG_GPU,
                    f"used GPU {gpu.index}, which it was not given; ask with --gpus, and do not "
                    f"overwrite CUDA_VISIBLE_DEVICES, {cause}",
                )

    def _attempt_gpus(self, task: Assignment) -> set[str]:
        return attempt_gpus(task.key, [task, *self._reconciler.wanted.values()])


def _set_aside_namesake(folder: TaskFolder, assignment: Assignment) -> None:
    """Rename the folder if an earlier job with the same id left it, as after a restore."""
    claim = read_json(folder.claimed)
    if claim and claim["submitted_at"] != assignment.submitted_at:
        os.rename(folder.path, f"{folder.path}.before-{int(time.time())}")


def _lost(watcher: TaskWatcher) -> dict[str, object]:
    """Make up a result for a task whose supervisor has gone without writing one."""
    if os.path.exists(watcher.folder.claimed):
        rebooted = (read_json(watcher.folder.claimed) or {}).get("boot", BOOT_ID) != BOOT_ID
        reason = Reason.NODE_LOST if rebooted else Reason.SUPERVISOR_LOST
        message = "its machine restarted" if rebooted else "its supervisor was killed"
    elif watcher.assignment.started:
        reason, message = Reason.NODE_LOST, "its node came back without any trace of it"
    else:
        reason, message = Reason.DECLINED, "a supervisor did not start"
    log.warning("task lost", task=watcher.assignment.key, cause=message)
    return {"at": time.time(), "reason": reason, "message": message}
