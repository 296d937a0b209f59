"""The cluster of a simulation: the trace's own, a shape such as 16x4, or a file."""

import re
from pathlib import Path

from mlsched.errors import BadInput
from mlsched.model import wording
from mlsched.sim.readers import read_machines
from mlsched.sim.trace import GPU_MEM_MIB, MAX_CORES, MAX_GPUS, MAX_NODES, Machine, Trace, alike

_SHAPE = re.compile(r"(\+?)(\d{1,9})\s*[x*]\s*(\d{1,9})(?:\s*[x*]\s*(\d{1,9}))?", re.IGNORECASE)
#: What a node gets for each GPU if jobs ask for cores or memory and nothing says what nodes have.
_CORES_PER_GPU = 12
_MEM_MIB_PER_GPU = 96 * 1024


def choose_machines(trace: Trace, given: str | None) -> list[Machine]:
    """The machines that `--cluster` names. Any assumptions are added to the trace's notes."""
    if given is None:
        if not trace.machines:
            raise BadInput(f"a {trace.kind} trace names no cluster; give one, as in --cluster 16x4")
        return trace.machines
    if not (shape := _SHAPE.fullmatch(given.strip())):
        if not Path(given).exists():
            raise BadInput(
                f"--cluster {wording.excerpt(given)}: expected NODESxGPUS, as in 16x4, or a file"
            )
        return read_machines(Path(given))
    count, gpus, cores = int(shape[2]), int(shape[3]), int(shape[4]) if shape[4] else None
    if not (
        1 <= count <= MAX_NODES and gpus <= MAX_GPUS and (cores is None or 0 < cores <= MAX_CORES)
    ):
        raise BadInput(
            f"--cluster {given}: expected 1 to {MAX_NODES} nodes, each with up to {MAX_GPUS} GPUs "
            f"and 1 to {MAX_CORES} cores"
        )
    if shape[1] and not trace.machines:
        raise BadInput(
            f"--cluster {given}: a {trace.kind} trace has no cluster of its own to add to"
        )
    model = _model(trace, gpus, cores)
    return [*trace.machines, *alike(model, count, "added")] if shape[1] else alike(model, count)


def _model(trace: Trace, gpus: int, cores: int | None) -> Machine:
    """A node with so many GPUs, and otherwise in proportion to the trace's largest."""
    if trace.machines:
        like = max(trace.machines, key=lambda machine: (machine.gpus, machine.cpus))
        scale = gpus / like.gpus if gpus and like.gpus else 1
        cores = cores or min(MAX_CORES, max(1, gpus, round(like.cpus * scale)))
        mem_mib, gpu_mem_mib = round(like.mem_mib * scale), like.gpu_mem_mib or GPU_MEM_MIB
        return Machine("", gpus, cores, mem_mib, gpu_mem_mib, cache=like.cache)
    specs = [job.spec for job in trace.jobs]
    mem_mib = max(max(1, gpus) * _MEM_MIB_PER_GPU, *(spec.mem_mib or 0 for spec in specs))
    if all(spec.gpus == 1 and (spec.cpus, spec.mem_mib) == (1, None) for spec in specs):
        return Machine("", gpus, cores or max(1, gpus), mem_mib)
    cores = cores or min(MAX_CORES, max(gpus * _CORES_PER_GPU, *(spec.cpus or 1 for spec in specs)))
    trace.notes.append(
        f"each node is taken to have {wording.count(cores, 'core')} and {wording.size(mem_mib)} "
        "of memory; --cluster also takes NODESxGPUSxCORES, or a file"
    )
    return Machine("", gpus, cores, mem_mib)
