"""Stand-ins for nodes: they run nothing, and say to the store what a node with such tasks would.

They leave out Celery, whose messages they discard unread, so a task starts at the next heartbeat.
One process cannot beat for more than 2,000 nodes every two seconds, so more beat less often.
"""

import heapq
import math
import os
import random
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

from mlsched.errors import Unreachable
from mlsched.model import events
from mlsched.model.assignment import Assignment
from mlsched.model.job import Outcome, Reason, Site, Usage
from mlsched.model.node import GpuReading, NodeSpec, Reading
from mlsched.model.stats import MONITOR_SECONDS
from mlsched.store.broker import node_queue
from mlsched.store.connection import Connection
from mlsched.store.node import NodeStore

#: Each waits for the disk in turn with the others.
_THREADS = 4
_METRICS_LINE = b'{"step":12345.0,"loss":0.1234567890123456,"time":1798177557.885556}\n'
_LOG_LINE = b"epoch 12 step 12345 loss 0.1235 lr 0.0003 (1234 samples/s)\n"


class _Task:
    def __init__(self, order: Assignment, shipping_seconds: float) -> None:
        self.step, self.lines, self.owed = int(order.last_step), 0, 0.0
        self.began = self.shipped_at = time.monotonic()
        self.due_at = self.began + random.uniform(0, shipping_seconds)


class StandIn:
    def __init__(self, connection: Connection, spec: NodeSpec) -> None:
        self._store, self._spec = NodeStore(connection, spec.name), spec
        self._tasks: dict[str, _Task] = {}
        self._read_at = 0.0
        self._store.register()
        self._store.publish([events.NodeJoined(spec, Reading())])

    def beat(self, reports_per_task: float) -> None:
        _, wanted, up_to_date = self._store.desired_state()
        answers = [self._answer(order) for order in wanted.values()] if up_to_date else []
        self._tasks = {key: task for key, task in self._tasks.items() if key in wanted}
        if any(answers):
            self._store.connection.call("DEL", node_queue(self._spec.name))
        if (
            time.monotonic() - self._read_at
            >= self._store.intervals.reading_seconds - MONITOR_SECONDS / 2
        ):
            answers.append(events.NodeMeasured(self._reading()))
            self._read_at = time.monotonic()
        if any(answers):
            self._store.publish(list(filter(None, answers)))
        for key, task in self._tasks.items():
            if time.monotonic() >= task.due_at:
                self._report(key, task, reports_per_task)

    def _answer(self, order: Assignment) -> events.NodeEvent | None:
        if order.stop:
            return events.TaskEnded(
                order.key, 0, Outcome(0, order.stop if order.started else Reason.DECLINED)
            )
        if order.at_barrier:
            return None if order.ready else events.TaskReady(order.key)
        if order.started:
            return None
        self._tasks[order.key] = _Task(order, self._store.intervals.shipping_seconds)
        return events.TaskStarted(order.key, 0, Site(12345, order.spec.cwd, "/checkpoints"))

    def _reading(self) -> Reading:
        gpus = {gpu.uuid: GpuReading(40_000, 0, 95) for gpu in self._spec.gpus}
        tasks = dict.fromkeys(self._tasks, Usage(1234.56, 99.5, 8000))
        return Reading(
            95.5, 100_000, gpus, tasks, cores=dict.fromkeys(range(len(self._spec.cpus)), 95)
        )

    def _report(self, key: str, task: _Task, rate: float) -> None:
        now = time.monotonic()
        task.owed += rate * (now - task.shipped_at)
        task.shipped_at, task.due_at = (
            now,
            max(now, task.due_at + self._store.intervals.shipping_seconds),
        )
        if not (count := math.floor(task.owed)):
            return
        samples = [
            events.Sample(step, round(now - task.began, 4), 5 / step**0.3 + random.random() / 100)
            for step in range(task.step + 1, task.step + count + 1)
        ]
        pieces: dict[events.OutputKind, tuple[int, bytes]] = {
            "log": (task.lines * len(_LOG_LINE), _LOG_LINE * count),
            "metrics": (task.lines * len(_METRICS_LINE), _METRICS_LINE * count),
        }
        task.step, task.lines, task.owed = task.step + count, task.lines + count, task.owed - count
        reported = events.Reported(key, task.lines * len(_METRICS_LINE), samples)
        self._store.publish([reported], key, pieces)


def _keep_beating(url: str, specs: Sequence[NodeSpec], rate: "Synchronized[float]") -> None:
    seconds = min(10.0, MONITOR_SECONDS * max(1.0, len(specs) * _THREADS / 2000))
    connection = Connection(url)
    nodes = [StandIn(connection, spec) for spec in specs]
    due = sorted((time.monotonic() + random.uniform(0, seconds), i) for i in range(len(nodes)))
    while True:
        at, index = due[0]
        time.sleep(max(0.0, at - time.monotonic()))
        try:
            nodes[index].beat(rate.value)
        except Unreachable:
            time.sleep(0.1)
        heapq.heapreplace(due, (max(at + seconds, time.monotonic()), index))


def run(url: str, specs: Sequence[NodeSpec], reports_per_task: "Synchronized[float]") -> None:
    """For a process of its own. Real nodes have their own cores, so this yields the CPU."""
    os.setsid()
    os.nice(19)
    with suppress(OSError):  # where the kernel shares the CPU by session
        Path("/proc/self/autogroup").write_text("19")
    threads = [
        threading.Thread(target=_keep_beating, args=(url, specs[i::_THREADS], reports_per_task))
        for i in range(_THREADS)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
