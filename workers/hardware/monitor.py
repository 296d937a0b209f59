"""Measuring the machine and each task, with psutil and NVML."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil
from msgspec.structs import replace

from mlsched.model.job import Usage
from mlsched.model.node import GpuReading, GpuSlot, NodeSpec, Reading

from ..supervisor import process_tree
from . import contention
from .attribution import Attribution, Holder, sees_host_pids
from .idleness import BUSY_GPU_PERCENT, Activity, Idleness
from .nvml import Nvml


class Watched(NamedTuple):
    key: str
    gpu_uuids: tuple[str, ...]
    #: The pid of the task's supervisor, while that lives.
    supervisor: int | None
    #: The pids that the task is known to have had.
    former_pids: frozenset[int] = frozenset()
    cpus: tuple[int, ...] = ()
    #: The memory that the task booked on each GPU, if it shares them.
    gpu_mem_mib: int | None = None
    #: The CPU time of earlier tasks that the same supervisor ran.
    cpu_seconds_before: float = 0.0
    #: The first process of its container, which need not descend from the supervisor.
    container_pid: int | None = None
    #: As in `Activity`.
    traces: object = None

    def pids(self) -> list[int]:
        if not self.supervisor:
            return []
        top = self.container_pid
        inside = [top, *process_tree.descendants(top)] if top else []
        return list(dict.fromkeys([*process_tree.descendants(self.supervisor), *inside]))


class Monitor:
    def __init__(
        self, node: NodeSpec, nvml: Nvml, foreign_mib: int, overload_seconds: float
    ) -> None:
        self._node, self._nvml = node, nvml
        self._sustained = contention.Sustained(overload_seconds)
        self._counters = contention.read_counters(time.monotonic())
        self._cpus = {slot.cpu for slot in node.cpus}
        self._gpus = {
            gpu.uuid: Attribution(foreign_mib, sees_host_pids(), node.oversubscribed)
            for gpu in node.gpus
        }
        #: Each task's CPU seconds at the last measurement, and when that was.
        self._before: dict[str, tuple[float, float]] = {}
        self._footprints: dict[str, process_tree.Footprint] = {}
        self._used_gpus: dict[str, list[GpuSlot]] = {}
        self._idleness: dict[str, Idleness] = {}

    def measure(self, tasks: Sequence[Watched]) -> Reading:
        # The GPUs first: a process that they list is then either found below, or has ended.
        every = {*self._gpus, *(gpu.uuid for gpu in self._nvml.gpus)}
        samples = {uuid: self._nvml.sample(uuid) for uuid in every}
        pids = {task.key: task.pids() for task in tasks}
        self._used_gpus = {
            key: [
                gpu
                for gpu in self._nvml.gpus
                if any(each.pid in own for each in samples[gpu.uuid].processes)
            ]
            for key, own in pids.items()
        }
        gpus: dict[str, GpuReading] = {}
        gpu_mem: dict[str, dict[str, int]] = {task.key: {} for task in tasks}
        for uuid, attribution in self._gpus.items():
            holders = [
                Holder(task.key, task.former_pids.union(pids[task.key]))
                for task in tasks
                if uuid in task.gpu_uuids
            ]
            gpus[uuid], used = attribution.read(samples[uuid], holders)
            for key, mib in used.items():
                gpu_mem[key][uuid] = mib
        self._before = {key: before for key, before in self._before.items() if key in pids}
        self._footprints = {
            key: self._footprints.get(key) or process_tree.Footprint() for key in pids
        }
        self._idleness = {key: each for key, each in self._idleness.items() if key in pids}
        # A shared GPU may be busy with others' work. A task that uses it also uses a core.
        holders_of = Counter(uuid for task in tasks for uuid in task.gpu_uuids)
        busy_gpus = {
            uuid
            for uuid, gpu in gpus.items()
            if (gpu.percent or 0) >= BUSY_GPU_PERCENT and holders_of[uuid] == 1
        }
        usage = {
            task.key: self._usage(task, pids[task.key], gpu_mem[task.key], busy_gpus)
            for task in tasks
        }
        busy = {
            cpu: p for cpu, p in enumerate(psutil.cpu_percent(percpu=True)) if cpu in self._cpus
        }
        memory = psutil.virtual_memory()
        cpu_percent = round(sum(busy.values()) / max(1, len(busy)), 1)
        cores = {cpu: round(percent) for cpu, percent in busy.items()}
        used_mib = (memory.total - memory.available) >> 20
        reading = Reading(cpu_percent, used_mib, gpus, usage, cores=cores)
        if self._nvml.problem and not self._nvml.lacks_driver:
            reading = replace(reading, gpu_problem=f"NVML fails: {self._nvml.problem}")
        return self._with_contention(reading, tasks, busy)

    def _with_contention(
        self, reading: Reading, tasks: Sequence[Watched], busy: dict[int, float]
    ) -> Reading:
        before, after = self._counters, contention.read_counters(time.monotonic())
        self._counters, net_percent = after, contention.link_percent(before, after)
        booked = [busy.get(cpu, 0.0) for cpu in {cpu for task in tasks for cpu in task.cpus}]
        own = sum(usage.cpu_percent for usage in reading.tasks.values())
        short = {
            # An oversubscribed node was declared to share its cores.
            "cpu": not self._node.oversubscribed and contention.cores_are_stolen(booked, own),
            "memory": bool(tasks) and contention.memory_is_short(before, after),
            "gpu": any(self._overfills_gpu(task, reading) for task in tasks),
            "network": net_percent > contention.FULL_PERCENT,
        }
        lasting = self._sustained.update(filter(short.get, short), set(reading.tasks), after.at)
        return replace(reading, net_percent=net_percent, contended=lasting)

    def _overfills_gpu(self, task: Watched, reading: Reading) -> bool:
        return any(
            task.gpu_mem_mib is not None
            and reading.tasks[task.key].gpu_mem_mib.get(gpu.uuid, 0) > task.gpu_mem_mib
            and 100 * reading.gpus[gpu.uuid].used_mib > contention.FULL_PERCENT * gpu.mem_mib > 0
            for gpu in self._node.gpus
        )

    def is_over_on_shared_gpu(self, task: Watched, reading: Reading) -> int | None:
        """Return the MiB that the task is known to use of a shared GPU, if over its booking."""
        for uuid, used in reading.tasks[task.key].gpu_mem_mib.items():
            is_shared = any(
                uuid in u.gpu_mem_mib for k, u in reading.tasks.items() if k != task.key
            )
            is_known = task.key in self._gpus[uuid].certain
            if task.gpu_mem_mib and used > task.gpu_mem_mib and is_shared and is_known:
                return used
        return None

    def gpus_used_by(self, key: str) -> list[GpuSlot]:
        """The machine's GPUs on which the last measurement is sure that it saw the task."""
        return self._used_gpus[key] if self._used_gpus[key] and sees_host_pids() else []

    def is_on_gpu(self, key: str) -> bool:
        """Whether the last measurement found a process of the task on a GPU."""
        return any(key in attribution.owners.values() for attribution in self._gpus.values())

    def _usage(
        self, task: Watched, pids: list[int], gpu_mem: dict[str, int], busy_gpus: set[str]
    ) -> Usage:
        seconds, resident, io_bytes = 0.0, 0, 0
        for pid in filter(None, [task.supervisor, *pids]):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                times = process.cpu_times()
                seconds += times.children_user + times.children_system
                if pid != task.supervisor:
                    seconds += times.user + times.system
                    resident += process.memory_info().rss
                    with suppress(AttributeError):  # not every kernel counts it
                        io_bytes += (io := process.io_counters()).read_chars + io.write_chars
        seconds = max(0.0, seconds - task.cpu_seconds_before)
        if len(pids) > 1:  # forked processes share most of their pages
            resident = self._footprints[task.key].read(pids, resident)
        now = time.monotonic()
        seconds_before, then = self._before.get(task.key, (seconds, now))
        self._before[task.key] = (seconds, now)
        percent = 100 * max(0.0, seconds - seconds_before) / max(now - then, 0.1)
        activity = Activity(
            now, seconds, io_bytes, task.traces, not busy_gpus.isdisjoint(task.gpu_uuids)
        )
        idleness = self._idleness.setdefault(task.key, Idleness(activity))
        idle_seconds = idleness.seconds(activity)
        return Usage(round(seconds, 2), round(percent, 1), resident >> 20, gpu_mem, idle_seconds)
