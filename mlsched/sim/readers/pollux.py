"""Pollux's workloads (Qiao et al., OSDI 2021): runs of applications that have measured profiles."""

from functools import partial
from pathlib import Path

from msgspec.structs import replace

from mlsched.errors import BadInput
from mlsched.model import values, wording
from mlsched.sim.readers.application import Application, application_folders
from mlsched.sim.readers.table import Row, Table
from mlsched.sim.trace import Trace, TraceJob, Work, gang
from mlsched.spec.graph import MAX_TASKS

COLUMNS = ("time", "application", "num_replicas", "batch_size")


def find_applications(table: Table, profiles: Path | None) -> dict[str, Path]:
    beside = table.path.absolute().parent.parent / "traces"
    if profiles is None and not beside.is_dir():
        raise BadInput("a Pollux workload needs its applications' folder; give it with --profiles")
    return application_folders(profiles or beside)


def application_of(row: Row, folders: dict[str, Path]) -> str:
    if (kind := row.text("application").lower()) not in folders:
        raise row.fail(f"no profile of {wording.excerpt(kind)}; {values.suggest(kind, folders)}")
    return kind


def job_of(row: Row, kind: str, application: Application, default_name: str) -> TraceJob:
    gpus, batch = row.whole("num_replicas", 1, MAX_TASKS), row.whole("batch_size", 1)
    run, name = application.nearest_run(batch), row.text("name") or default_name
    span = (1, max(gpus, application.most_workers(batch)))
    spec = gang(name, kind, gpus, steps=application.epochs, batch=batch, worker_range=span)
    spec = replace(spec, metric="score", mode=application.mode)
    smallest, largest = application.runs[0].batch, application.runs[-1].batch
    adaptive = replace(
        spec,
        worker_range=(1, max(gpus, application.most_workers(largest))),
        batch_range=(min(batch, smallest), max(batch, largest)),
    )
    work = Work(
        partial(application.step_time, batch),
        adaptive=adaptive,
        steps_per_epoch=1,
        validation=run.metric,
        accuracy=application.accuracy(run),
    )
    return TraceJob(name, "trace", row.moment("time"), spec, work)


def read(table: Table, profiles: Path | None) -> Trace:
    folders = find_applications(table, profiles)
    applications: dict[str, Application] = {}
    jobs: list[TraceJob] = []
    for row in table:
        if (kind := application_of(row, folders)) not in applications:
            applications[kind] = Application(folders[kind])
        jobs.append(job_of(row, kind, applications[kind], str(len(jobs))))
    return Trace("Pollux", jobs)
