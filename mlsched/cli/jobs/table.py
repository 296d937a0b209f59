"""The table of jobs that `status`, `wait` and `top` show."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from mlsched.api.views import (
    JobSummary,
    Listing,
    job_note,
    job_view,
    label,
    progress_text,
    value_text,
)
from mlsched.cli.terminal import cell, shorten
from mlsched.model import ids, wording
from mlsched.model.job import Job, State
from mlsched.model.overview import Overview

HEADER = ("ID", "NAME", "STATE", "PRIORITY", "RAN", "PROGRESS", "STEP", "METRIC", "NODE", "NOTE")
#: More than this many adjacent jobs of an array, in one state and never run, share one row.
_LISTED = 3


def job_rows(jobs: Iterable[Job] | Listing, cluster: Overview) -> Iterator[Sequence[str]]:
    """In a long queue most rows differ only in their first cells, so few records are needed."""
    listing = jobs if isinstance(jobs, Listing) else Listing.of(jobs)
    #: The job of each row, and the adjacent jobs of an array that a shared row stands for.
    shown: list[JobSummary] = []
    shared: dict[str, list[JobSummary]] = {}
    for fate, neighbours in groupby(listing.summaries, _fate):
        if len(group := list(neighbours)) > _LISTED and fate:
            shared[group[0].id], group = group, group[:1]
        shown += group
    waits, firsts = cluster.waits, {wait.job for wait in cluster.waits.values()}
    plain = {
        each.id: each.job_class
        for each in shown
        if each.state is State.QUEUED and each.job_class in waits
        if not (each.has_run or each.is_element or each.id in firsts)
    }
    examples = dict(zip(plain.values(), plain, strict=True))
    wanted = [each.id for each in shown if each.id not in plain] + list(examples.values())
    records = {job.id: job for job in listing.load(wanted)}
    rests: dict[str | None, list[str]] = {
        job_class: _row(job_view(records[job_id], cluster), "")[4:]
        for job_class, job_id in examples.items()
        if job_id in records
    }
    for each in shown:
        if each.id in plain and (rest := rests.get(each.job_class)):
            yield (each.id, shorten(each.name, 30), "queued", f"{each.priority:.3f}", *rest)
        elif job := records.get(each.id):
            group = shared.get(job.id, [])
            row = _row(job_view(job, cluster), job.spec.name if group else label(job))
            if group:
                row[0] = f"{ids.array_of(job.id)}.[{job.serial[2]}-{group[-1].serial[2]}]"
                row[-1] = f"{len(group)} jobs; {row[-1]}".removesuffix("; ")
            yield row


def _fate(job: JobSummary) -> object:
    if job.has_run or not job.is_element:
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
