"""Sia's workloads (Subramanya et al., SOSP 2023): Pollux's format, with speeds on several GPUs.

Its rules differ from Pollux's. Each application has its own cost of a start, and a slowdown. A move
that keeps the type and the GPUs per node is free. Rounds are a minute apart, and batch sizes adapt.
"""

import dataclasses
from functools import partial
from pathlib import Path

from mlsched.errors import BadInput
from mlsched.model import values, wording
from mlsched.sim.readers import clusters, pollux
from mlsched.sim.readers.application import Application
from mlsched.sim.readers.table import Row, Table, read_text
from mlsched.sim.trace import Rules, Trace

RULES = Rules(round_seconds=60.0, adapts_batch=True, has_free_moves=True)
_APPLICATIONS, _CLUSTER = "applications.csv", "cluster.csv"


def has_types(folders: dict[str, Path]) -> bool:
    return all(any(folder.glob("placements-*.csv")) for folder in folders.values())


def read(table: Table, folders: dict[str, Path], cluster: Path | None) -> Trace:
    """The cluster file says which speeds are each card's. By default it is beside the profiles."""
    beside = next(iter(folders.values())).absolute().parent.parent
    kinds = cluster and Table.find(cluster, read_text(cluster), clusters.TYPED_COLUMNS)
    if not (kinds or (beside / _CLUSTER).exists()):
        raise BadInput(f"a Sia workload needs its {_CLUSTER}; give it with --cluster")
    kinds = kinds or Table.open(beside / _CLUSTER, clusters.TYPED_COLUMNS)
    profiles = _profiles(kinds)
    costs = _costs([kinds.path.absolute().parent, beside])
    trace = Trace("Sia", [], clusters.read_typed(kinds), rules=RULES)
    applications: dict[str, dict[str, Application]] = {}
    for row in table:
        if (kind := pollux.application_of(row, folders)) not in costs:
            raise row.fail(f"{_APPLICATIONS} has no {wording.excerpt(kind)}")
        if kind not in applications:
            slowdown = costs[kind].number("slowdown", 0.001, 1000)
            applications[kind] = {
                gpu: Application(folders[kind], profile, slowdown)
                for gpu, profile in profiles.items()
            }
        on_types = applications[kind]
        job = pollux.job_of(row, kind, next(iter(on_types.values())), str(len(trace.jobs)))
        work = dataclasses.replace(
            job.work,
            startup_seconds=costs[kind].seconds("restart_seconds"),
            by_gpu_type={
                g: partial(on.step_time, job.spec.batch or 1) for g, on in on_types.items()
            },
        )
        trace.jobs.append(job._replace(work=work))
    return trace


def _profiles(kinds: Table) -> dict[str, str]:
    """By GPU, the name that its files of speeds have."""
    found: dict[str, str] = {}
    for row in kinds:
        gpu, profile = row.parse("gpu", values.text(100)), row.parse("type", values.text(100))
        if found.setdefault(gpu, profile.lower()) != profile.lower():
            raise row.fail(f"{wording.excerpt(gpu)} has two types; give each a name of its own")
    if not found:
        raise BadInput(f"{kinds.path}: it has no nodes")
    return found


def _costs(places: list[Path]) -> dict[str, Row]:
    if not (
        path := next((p / _APPLICATIONS for p in places if (p / _APPLICATIONS).exists()), None)
    ):
        raise BadInput(f"a Sia workload needs {_APPLICATIONS} in {places[0]}")
    table = Table.open(path, ("application", "restart_seconds", "slowdown"))
    return {row.text("application").lower(): row for row in table}
