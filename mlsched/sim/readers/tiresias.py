"""Tiresias's traces (Gu et al., NSDI 2019): GPUs, an arrival and a duration for each job."""

from pathlib import Path

from mlsched.sim.readers.table import Table
from mlsched.sim.trace import Trace, TraceJob, Work, gang, lasting
from mlsched.spec.graph import MAX_TASKS

COLUMNS = ("num_gpu", "submit_time", "duration")


def read(table: Table, profiles: Path | None) -> Trace:
    jobs: list[TraceJob] = []
    for row in table:
        name = row.text("job_id") or str(len(jobs))
        spec = gang(name, row.text("model_name").lower(), row.whole("num_gpu", 1, MAX_TASKS))
        work = Work(lasting(row.seconds("duration")))
        jobs.append(TraceJob(name, "trace", row.moment("submit_time"), spec, work))
    return Trace("Tiresias", jobs)
