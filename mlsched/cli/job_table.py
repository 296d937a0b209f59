"""The table of jobs that `status`, `wait` and `top` show."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from mlsched.cli.terminal import shorten
from mlsched.client.views import job_note, job_view, label
from mlsched.model import ids, wording
from mlsched.model.job import Job, State
from mlsched.store.brief import Brief, whole
from mlsched.store.records import Overview

HEADER = ("ID", "NAME", "STATE", "PRIORITY", "RAN", "STEP", "METRIC", "NODE", "NOTE")
#: More neighbours of an array than this, if they fare alike and have never run, share one row.
_LISTED = 3


def job_rows(jobs: Iterable[Job | Brief], cluster: Overview) -> Iterator[list[object]]:
    def fate(job: Job | Brief) -> object:
        is_plain = job.spec.element and not job.attempts
        return (ids.array_of(job.id), job.state, job.held, job.lane) if is_plain else None

    lanes: dict[object, list[object]] = {}

    def row_of(job: Job | Brief) -> list[object]:
        """In a long queue most rows differ only in their id, name and priority."""
        wait = cluster.waits.get(job.lane or "")
        if job.attempts or job.state != "queued" or not wait or wait.job == job.id:
            return _row(job_view(job := whole(job), cluster), label(job))
        if (row := lanes.get(job.lane)) is None:
            row = lanes[job.lane] = _row(job_view(whole(job), cluster), "")
        name = shorten(label(whole(job)), 40) if job.spec.element else shorten(job.spec.name, 30)
        return [job.id, name, row[2], f"{job.priority.value:.3f}", *row[4:]]

    for shared, neighbours in groupby(jobs, fate):
        group = list(neighbours)
        if not shared or len(group) <= _LISTED:
            yield from map(row_of, group)
            continue
        first, last = whole(group[0]), group[-1]
        row = _row(job_view(first, cluster), first.spec.name)
        row[0] = f"{ids.array_of(first.id)}.[{first.serial[2]}-{last.serial[2]}]"
        row[-1] = f"{len(group)} jobs; {row[-1]}".removesuffix("; ")
        yield row


def _row(view: dict[str, Any], name: str) -> list[object]:
    return [
        view["id"],
        shorten(name, 40 if view["array"] else 30),
        view["state"],
        None if State(view["state"]).finished else f"{view['priority']:.3f}",
        wording.duration(view["run_seconds"]) if view["started_at"] else None,
        view["step"],
        view["value"],
        ",".join(dict.fromkeys(task["node"] for task in view["tasks"])) or None,
        shorten(job_note(view), 60) if view["state"] == "failed" else job_note(view),
    ]
