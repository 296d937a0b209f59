"""The cluster of a simulation: the trace's own, shapes such as 16x4 or 2x8:a100, or a file."""

import os
import re
from collections import Counter
from pathlib import Path

from mlsched.errors import BadInput
from mlsched.model import cards, wording
from mlsched.sim import gpu_types
from mlsched.sim.readers import read_machines
from mlsched.sim.readers.clusters import CORES_PER_GPU, MEM_MIB_PER_GPU, card
from mlsched.sim.trace import GPU_MEM_MIB, MAX_CORES, MAX_GPUS, MAX_NODES, Machine, Trace, alike

_SHAPE = re.compile(
    r"(\d{1,9})\s*[x*]\s*(\d{1,9})(?:\s*[x*]\s*(\d{1,9}))?(?:\s*:\s*(\w[\w .-]{0,99}))?",
    re.IGNORECASE,
)


def choose_machines(trace: Trace, given: str | None) -> list[Machine]:
    """The machines that `--cluster` names. Any assumptions are added to the trace's notes."""
    machines = _machines(trace, given)
    trace.notes += [n for n in gpu_types.assumptions(trace, machines) if n not in trace.notes]
    return machines


def _machines(trace: Trace, given: str | None) -> list[Machine]:
    if given is None:
        if not trace.machines:
            raise BadInput(f"a {trace.kind} trace names no cluster; give one, as in --cluster 16x4")
        return trace.machines
    adds, parts = given.strip().startswith("+"), re.split("[,+]", given.strip().removeprefix("+"))
    shapes = [shape for part in parts if (shape := _SHAPE.fullmatch(part.strip()))]
    if len(shapes) < len(parts):
        if not os.path.exists(given):
            expected = "expected NODESxGPUS, as in 16x4 or 2x8:a100, or a file"
            raise BadInput(f"--cluster {wording.excerpt(given)}: {expected}")
        return read_machines(Path(given))
    if adds and not trace.machines:
        raise BadInput(
            f"--cluster {given}: a {trace.kind} trace has no cluster of its own to add to"
        )
    machines = list(trace.machines if adds else ())
    for index, shape in enumerate(shapes):
        count, gpus, cores = int(shape[1]), int(shape[2]), int(shape[3]) if shape[3] else None
        is_sound = gpus <= MAX_GPUS and (cores is None or 0 < cores <= MAX_CORES)
        if not (1 <= count <= MAX_NODES - len(machines) and is_sound):
            raise BadInput(
                f"--cluster {given}: expected 1 to {MAX_NODES} nodes, each with up to {MAX_GPUS} "
                f"GPUs and 1 to {MAX_CORES} cores"
            )
        model = _model(trace, gpus, cores)._replace(cards=_card(trace, shape[4]) * gpus)
        machines += alike(model, count, ("added" if adds else "node") + str(index or ""))
    return machines


def _card(trace: Trace, name: str | None) -> tuple[tuple[str, int], ...]:
    """The card of that name, or else the trace's commonest. Empty if that has no types."""
    own = Counter(each for machine in trace.machines for each in machine.cards)
    if name is None:
        return tuple(each for each, _ in own.most_common(1))
    return (next((each for each in own if cards.matches(name, each[0])), card(name.strip())),)


def _model(trace: Trace, gpus: int, cores: int | None) -> Machine:
    """A node with so many GPUs, and otherwise in proportion to the trace's largest."""
    if trace.machines:
        like = max(trace.machines, key=lambda machine: (machine.gpus, machine.cpus))
        scale = gpus / like.gpus if gpus and like.gpus else 1
        cores = cores or min(MAX_CORES, max(1, gpus, round(like.cpus * scale)))
        mem_mib, gpu_mem_mib = round(like.mem_mib * scale), like.gpu_mem_mib or GPU_MEM_MIB
        return Machine("", gpus, cores, mem_mib, gpu_mem_mib, cache=like.cache)
    specs = [job.spec for job in trace.jobs]
    mem_mib = max(max(1, gpus) * MEM_MIB_PER_GPU, *(spec.mem_mib or 0 for spec in specs))
    if all(spec.gpus == 1 and (spec.cpus, spec.mem_mib) == (1, None) for spec in specs):
        return Machine("", gpus, cores or max(1, gpus), mem_mib)
    cores = cores or min(MAX_CORES, max(gpus * CORES_PER_GPU, *(spec.cpus or 1 for spec in specs)))
    note = (
        f"each node is taken to have {wording.count(cores, 'core')} and {wording.size(mem_mib)} "
        "of memory; --cluster also takes NODESxGPUSxCORES, or a file"
    )
    trace.notes += [note] * (note not in trace.notes)
    return Machine("", gpus, cores, mem_mib)
