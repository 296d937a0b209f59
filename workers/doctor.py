"""What `mlsched doctor` finds out about this machine as a node."""

import os
from collections.abc import Iterator

from mlsched.local.cpus import read_cpus
from mlsched.model import wording
from mlsched.model.node import Finding, GpuSlot
from mlsched.registry import NODE_PLUGINS

from .hardware.attribution import sees_host_pids
from .hardware.gpu_suspension import idle_gpu, run_trial
from .hardware.nvml import Nvml, visible


def findings() -> Iterator[Finding]:
    cpus = read_cpus()
    cores, numa = len({slot.core for slot in cpus}), len({slot.numa for slot in cpus})
    topology = f"{wording.count(cores, 'physical core')}, {wording.count(numa, 'NUMA node')}"
    yield Finding("cores", "ok", f"{len(cpus)} usable ({topology})")
    for plugin in NODE_PLUGINS.values():
        yield from plugin.findings()
    yield from _gpu_findings()


def _gpu_findings() -> Iterator[Finding]:
    nvml = Nvml()
    gpus = visible(nvml.gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))
    if nvml.problem:
        found = "some are unusable" if nvml.gpus else "none found"
        remedy = "if the machine has NVIDIA GPUs, check the driver with nvidia-smi"
        yield Finding("GPUs", "note", f"{found} ({nvml.problem})", remedy)
    for gpu in gpus:
        yield Finding(f"GPU {gpu.index}", "ok", f"{gpu.name}, {wording.size(gpu.mem_mib)}")
    if hidden := len(nvml.gpus) - len(gpus):
        yield Finding(
            "GPUs", "note", f"{hidden} hidden by CUDA_VISIBLE_DEVICES", "unset it to use all"
        )
    if gpus:
        yield _suspension_finding(nvml, gpus)
    if gpus and not sees_host_pids():
        yield Finding("GPU users", "note", "in a container, outside users of a GPU cannot be named")


def _suspension_finding(nvml: Nvml, gpus: list[GpuSlot]) -> Finding:
    if not (uuid := idle_gpu(nvml, gpus)):
        return Finding("GPU suspension", "note", "not tried, as no whole GPU is idle")
    if problem := run_trial(uuid).get("problem"):
        return Finding("GPU suspension", "note", f"off: {problem}")
    return Finding("GPU suspension", "ok", "a trial process was suspended, and came back intact")
