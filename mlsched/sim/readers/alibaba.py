"""Alibaba's GPU trace of 2023 (Weng et al., ATC 2023): pods, some on part of a GPU."""

import math
from pathlib import Path

from mlsched.model import wording
from mlsched.model.values import MAX_MIB
from mlsched.sim.readers.table import Table
from mlsched.sim.trace import GPU_MEM_MIB, MAX_CORES, MAX_GPUS, Trace, TraceJob, Work, gang, lasting
from mlsched.spec.options import gpu_types

COLUMNS = ("cpu_milli", "memory_mib", "num_gpu", "gpu_milli", "creation_time", "deletion_time")


def _types(text: str) -> tuple[str, ...]:
    return gpu_types(sorted(filter(str.strip, text.split("|"))))


def read(table: Table, profiles: Path | None) -> Trace:
    trace, never_ran = Trace("Alibaba", []), 0
    began = "scheduled_time" if table.has("scheduled_time") else "creation_time"
    for row in table:
        created, gpus = row.moment("creation_time"), row.whole("num_gpu", 0, MAX_GPUS)
        cores = max(1, math.ceil(row.number("cpu_milli", 0, 1000 * MAX_CORES) / 1000))
        share = row.whole("gpu_milli", 0, 1000) / 1000
        if not (row.text(began) and row.text("deletion_time")):
            never_ran += 1
            continue
        if (seconds := row.moment("deletion_time") - row.moment(began)) < 0:
            raise row.fail(f"deletion_time is before {began}")
        name = row.text("name") or str(len(trace.jobs))
        spec = gang(
            name,
            row.text("qos").lower(),
            1,
            cpus=cores,
            gpus=gpus,
            mem_mib=row.whole("memory_mib", 0, MAX_MIB) or None,
            gpu_mem_mib=round(share * GPU_MEM_MIB) if gpus and 0 < share < 1 else None,
            gpu_types=row.parse("gpu_spec", _types) if gpus and row.text("gpu_spec") else (),
        )
        trace.jobs.append(TraceJob(name, "trace", created, spec, Work(lasting(seconds))))
    if never_ran:
        trace.notes.append(f"left out {wording.count(never_ran, 'pod')} with no start or no end")
    return trace
