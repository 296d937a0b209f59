"""Measuring the machine and each task, with psutil and NVML."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from mlsched.model.job import Usage
from mlsched.model.node import GpuReading, NodeSpec, Reading

from ..supervisor import family
from .attribution import Attribution, Holder, sees_host_pids
from .nvml import Nvml


class Watched(NamedTuple):
    key: str
    gpu_uuids: tuple[str, ...]
    #: Its supervisor, while that lives.
    supervisor: int | None
    #: Processes that it is known to have had.
    former_pids: frozenset[int] = frozenset()


class Monitor:
    def __init__(self, node: NodeSpec, nvml: Nvml, foreign_mib: int) -> None:
        self._nvml = nvml
        self._cpus = {slot.cpu for slot in node.cpus}
        self._gpus = {
            gpu.uuid: Attribution(foreign_mib, sees_host_pids(), node.oversubscribed)
            for gpu in node.gpus
        }
        #: Each task's CPU seconds at the last measurement, and when that was.
        self._before: dict[str, tuple[float, float]] = {}

    def measure(self, tasks: Sequence[Watched]) -> Reading:
        # The GPUs first: a process that they list is then either found below, or has ended.
        samples = {uuid: self._nvml.sample(uuid) for uuid in self._gpus}
        pids = {t.key: family.descendants(t.supervisor) if t.supervisor else [] for t in tasks}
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
        usage = {task.key: self._usage(task, pids[task.key], gpu_mem[task.key]) for task in tasks}
        busy = [p for cpu, p in enumerate(psutil.cpu_percent(percpu=True)) if cpu in self._cpus]
        memory = psutil.virtual_memory()
        cpu_percent = round(sum(busy) / max(1, len(busy)), 1)
        return Reading(cpu_percent, (memory.total - memory.available) >> 20, gpus, usage)

    def is_on_gpu(self, key: str) -> bool:
        """Whether the last measurement found a process of the task on a GPU."""
        return any(key in attribution.owners.values() for attribution in self._gpus.values())

    def _usage(self, task: Watched, pids: list[int], gpu_mem: dict[str, int]) -> Usage:
        seconds, resident = 0.0, 0
        for pid in filter(None, [task.supervisor, *pids]):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                times = process.cpu_times()
                seconds += times.children_user + times.children_system
                if pid != task.supervisor:
                    seconds += times.user + times.system
                    resident += process.memory_info().rss
        now = time.monotonic()
        seconds_before, then = self._before.get(task.key, (seconds, now))
        self._before[task.key] = (seconds, now)
        percent = 100 * max(0.0, seconds - seconds_before) / max(now - then, 0.1)
        return Usage(round(seconds, 2), round(percent, 1), resident >> 20, gpu_mem)
