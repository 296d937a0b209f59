"""The data of each page of the dashboard."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from mlsched import registry
from mlsched.api import arrays, output, views
from mlsched.api.forecasts import forecast_text
from mlsched.api.nodes import gpu_types, node_view, nodes_up
from mlsched.api.session import Session
from mlsched.api.usage import usage_views
from mlsched.api.why import term_sources, why_view
from mlsched.errors import BadInput
from mlsched.model import metrics, values
from mlsched.model.job import Job, State
from mlsched.scheduling.reasons import describe_request
from mlsched.web.cluster_cache import CachedCluster

T = TypeVar("T")
Data = dict[str, Any]

ROWS = 50
NODES = 24
BARS = 1500
CURVES = 24
POINTS = 400


class PageRequest(NamedTuple):
    session: Session
    cached: CachedCluster
    query: Mapping[str, str]

    def number(self, name: str, default: int, most: int = 10**9) -> int:
        try:
            return values.whole(0, most)(self.query.get(name) or default)
        except ValueError as error:
            raise BadInput(f"{name}: {error}") from None

    def page_of(self, items: Sequence[T], size: int = ROWS) -> tuple[Sequence[T], Data]:
        pages = max(1, -(-len(items) // size))
        page = max(1, min(self.number("page", 1), pages))
        return items[(page - 1) * size :][:size], {
            "page": page,
            "pages": pages,
            "total": len(items),
        }

    def row(self, job: Job) -> Data:
        view = views.job_view(job, self.cached.cluster)
        return view | {
            "name": views.label(job)[:200],
            "note": views.job_note(view)[:300],
            "asked": describe_request(job.spec),
            "nodes": list(dict.fromkeys(task["node"] for task in view["tasks"])),
            "may_cancel": not job.state.finished and self.session.may_act_for(job.user),
            "command": [],
            "tasks": [],
        }


def queue(request: PageRequest) -> Data:
    jobs, state = request.cached.jobs, request.query.get("state")
    for word in request.query.get("find", "").lower().split()[:10]:
        jobs = [job for job in jobs if word in job.id.lower() or word in views.label(job).lower()]
    groups = [_group(job) for job in jobs]
    chosen = [job for job, group in zip(jobs, groups, strict=True) if state in (None, "", group)]
    shown, paging = request.page_of(chosen, ROWS)
    return {"jobs": list(map(request.row, shown)), "counts": Counter(groups), **paging}


def _group(job: Job) -> str:
    return "running" if job.state in (State.STARTING, State.STOPPING) else job.state.value


def nodes(request: PageRequest) -> Data:
    cluster = request.cached.cluster
    holders: dict[tuple[str, str, int], list[str]] = defaultdict(list)
    for job in (job for job in request.cached.unfinished if job.holds_devices):
        for task in (task for task in job.attempts[-1].tasks if not task.outcome):
            for kind, devices in ("core", task.cpus), ("gpu", task.gpus):
                for device in devices:
                    holders[task.allocation.node, kind, device].append(job.id)
    shown, paging = request.page_of(list(cluster.nodes.values()), NODES)
    kinds = gpu_types(cluster)
    cards = [node_view(node, cluster, kinds) for node in shown]
    for card in cards:
        card["cores"] = [
            {"index": core, "percent": card["core_percent"].get(str(core))}
            for core in card["cores"]
        ]
        for kind, devices in ("core", card["cores"]), ("gpu", card["devices"]):
            for device in devices:
                device["jobs"] = list(dict.fromkeys(holders[card["name"], kind, device["index"]]))
    return {"nodes": cards, **paging}


def timeline(request: PageRequest) -> Data:
    now = request.cached.cluster.now
    since = now - 60 * (request.number("minutes", 60, 10**6) or 1)
    names, paging = request.page_of(list(request.cached.cluster.nodes), NODES)
    rows: dict[str, list[Data]] = {name: [] for name in names}
    runs = [
        (max(since, attempt.placed_at), end, node, job, attempt)
        for job in request.cached.jobs
        for attempt in job.attempts
        if (end := attempt.finished_at or now) > since
        for node in {task.allocation.node for task in attempt.tasks} & rows.keys()
    ]
    longest = heapq.nlargest(BARS, runs, key=lambda run: run[1] - run[0])
    row_ends: dict[str, list[float]] = defaultdict(list)
    for start, end, node, job, attempt in sorted(longest, key=lambda run: run[0]):
        ends = row_ends[node]
        row_number = next((n for n, last in enumerate(ends) if last <= start), len(ends))
        ends[row_number : row_number + 1] = [end]
        is_last = attempt is job.attempts[-1] and job.state is not State.QUEUED
        bar = {
            "id": job.id,
            "name": job.spec.name,
            "state": job.state if is_last else "interrupted",
        }
        rows[node].append(bar | {"start": start, "end": end, "lane": row_number})
    listed = [{"node": name, "bars": bars} for name, bars in rows.items()]
    return {"since": since, "rows": listed, "left_out": len(runs) - len(longest), **paging}


def job(request: PageRequest) -> Data:
    session, cluster = request.session, request.cached.cluster
    record = session.load(request.query.get("id", ""))
    if record.spec.expands:
        return {"array": record.id, "is_array": True}
    why = why_view(record, cluster, session.family(record))
    data = request.row(record) | views.job_view(record, cluster) | {"why": why}
    data["forecast_text"] = why["forecast"] and forecast_text(record, why["forecast"])
    data |= {"history": views.history_view(record), "sources": term_sources(why["factors"])}
    if not session.may_act_for(record.user):
        return data | {"series": None, "log": None}
    rank = request.number("task", 0) if request.query.get("task") else None
    log = output.log_end(session, record, nodes_up(cluster), rank)
    points = output.read_metrics(session, record, lambda note: None)
    return data | {"series": _series(points, record.spec.metric), "log": log}


def _series(points: list[Data], metric: str) -> list[Data]:
    names = dict.fromkeys(name for point in points for name in point)
    return [
        {
            "name": name,
            "points": _thinned([(p["step"], p[name]) for p in points if p.get(name) is not None]),
        }
        for name in metrics.forms(metric, names)
        if name
    ]


def _thinned(points: list[T]) -> list[T]:
    return points[:: -(len(points) // POINTS + 1)][::-1]


def _summary(array_id: str, jobs: list[Job]) -> Data:
    element, spec = jobs[0].spec.element, jobs[0].spec
    bests = [best for job in jobs if (best := job.progress.best) is not None]
    return {
        "id": array_id,
        "name": spec.family,
        "state": arrays.overall_state(jobs),
        "counts": Counter(map(_group, jobs)),
        "names": list(element.parameters) if element else [],
        "metric": spec.metric,
        "best": (min if spec.mode == "min" else max)(bests, default=None),
        "submitted_at": max(job.submitted_at for job in jobs),
    }


def sweeps(request: PageRequest) -> Data:
    shown, paging = request.page_of(list(request.cached.arrays.items()), ROWS)
    return {"sweeps": [_summary(*array) for array in shown], **paging}


def sweep(request: PageRequest) -> Data:
    session = request.session
    whole = session.load(request.query.get("id", ""))
    jobs = {job.id: job for job in session.trials(whole)}
    ranking = arrays.leaderboard(jobs.values(), request.cached.cluster.now)
    shown, paging = request.page_of(ranking, ROWS)
    drawn = (jobs[row["id"]] for row in ranking[:CURVES] if row["best"] is not None)
    return _summary(whole.id, list(jobs.values())) | {
        "name": whole.spec.name,
        "command": whole.spec.command,
        "mode": whole.spec.mode,
        "may_cancel": not whole.state.finished and session.may_act_for(whole.user),
        "core_hours": sum(row["core_hours"] for row in ranking),
        "gpu_hours": sum(row["gpu_hours"] for row in ranking),
        "rows": shown,
        "first_rank": (paging["page"] - 1) * ROWS + 1,
        "series": list(map(_curve, drawn)) if session.may_act_for(whole.user) else None,
        **paging,
    }


def _curve(job: Job) -> Data:
    """Return the curve in the job's record, assuming that its reports are evenly spaced."""
    points, step = job.progress.decisive.points, job.progress.step or 0
    steps = (step * (place + 1) / len(points) for place in range(len(points)))
    return {"name": job.id, "points": list(zip(steps, points, strict=True))}


def usage(request: PageRequest) -> Data:
    cluster, days = request.cached.cluster, request.number("days", 30)
    since = cluster.now - 86400 * (days - 1) if days else 0
    return {"users": usage_views(request.session, cluster, request.cached.unfinished, since)}


PAGES: Mapping[str, Callable[[PageRequest], Data]] = {
    **{page.__name__: page for page in (queue, nodes, timeline, job, sweeps, sweep, usage)},
    **registry.PAGES,
}
