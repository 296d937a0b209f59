"""The Philly trace (Jeon et al., ATC 2019) as a table. Each virtual cluster counts as a user."""

from pathlib import Path

from mlsched.model import ids
from mlsched.model.spec import JobSpec
from mlsched.sim.readers.table import Table
from mlsched.sim.trace import Trace, TraceJob, Work, gang, lasting
from mlsched.spec.graph import MAX_TASKS

COLUMNS = ("timestamp", "duration", "num_gpus")


def read(table: Table, profiles: Path | None) -> Trace:
    jobs: list[TraceJob] = []
    specs: dict[int, JobSpec] = {}
    for row in table:
        if (gpus := row.whole("num_gpus", 0, MAX_TASKS)) not in specs:
            specs[gpus] = gang("philly", "philly", gpus)
        user = ids.tidy_name(row.text("cluster").lower() or "trace")
        work = Work(lasting(row.seconds("duration")))
        jobs.append(TraceJob(str(len(jobs)), user, row.date("timestamp"), specs[gpus], work))
    return Trace("Philly", jobs)
