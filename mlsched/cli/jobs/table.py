"""The table of jobs that `status`, `wait` and `top` show."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from mlsched.api.views import (
    JobSummary,
    job_note,
    job_view,
    label,
    progress_text,
    value_text,
    whole,
)
from mlsched.cli.terminal import cell, shorten
from mlsched.model import ids, wording
from mlsched.model.job import Job, State
from mlsched.model.overview import Overview

HEADER = ("ID", "NAME", "STATE", "PRIORITY", "RAN", "PROGRESS", "STEP", "METRIC", "NODE", "NOTE")
#: More than this many adjacent jobs of an array, in one state and never run, share one row.
_LISTED = 3


def job_rows(jobs: Iterable[Job | JobSummary], cluster: Overview) -> Iterator[Sequence[str]]:
    firsts = {wait.job for wait in cluster.waits.values()}
    #: For each job class, the cells after the priority. In a long queue most rows share them.
    rests: dict[str | None, tuple[str, ...]] = {}

    def rows_of(neighbours: Iterable[Job | JobSummary]) -> Iterator[Sequence[str]]:
        for job in neighbours:
            is_plain = job.job_class in cluster.waits and job.state == "queued"
            if job.attempts or not is_plain or job.id in firsts:
                yield _row(job_view(job := whole(job), cluster), label(job))
                continue
            if (rest := rests.get(job.job_class)) is None:
                rest = rests[job.job_class] = tuple(_row(job_view(whole(job), cluster), "")[4:])
            spec = job.spec
            name = shorten(label(whole(job)), 40) if spec.element else shorten(spec.name, 30)
            yield (job.id, name, "queued", f"{job.priority.value:.3f}", *rest)

    for shared, neighbours in groupby(jobs, _fate):
        if len(group := list(neighbours)) <= _LISTED or not shared:
            yield from rows_of(group)
            continue
        first, last = whole(group[0]), group[-1]
        row = _row(job_view(first, cluster), first.spec.name)
        row[0] = f"{ids.array_of(first.id)}.[{first.serial[2]}-{last.serial[2]}]"
        row[-1] = f"{len(group)} jobs; {row[-1]}".removesuffix("; ")
        yield row


def _fate(job: Job | JobSummary) -> object:
    if job.attempts or not job.spec.element:
        return None
    return ids.array_of(job.id), job.state, job.held, job.job_class


def _row(view: dict[str, Any], name: str) -> list[str]:
    values = [
        view["id"],
        shorten(name, 40 if view["array"] else 30),
        view["state"],
        None if State(view["state"]).finished else f"{view['priority']:.3f}",
        wording.duration(view["run_seconds"]) if view["started_at"] else None,
        progress_text(view),
        view["value_step"] if view["value_name"] else view["step"],
        value_text(view),
        ",".join(dict.fromkeys(task["node"] for task in view["tasks"])) or None,
        shorten(job_note(view), 60) if view["state"] == "failed" else job_note(view),
    ]
    return list(map(cell, values))
