"""The data of the dashboard's pages about the cluster, and the list of all pages."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from mlsched import registry
from mlsched.api import views
from mlsched.api.nodes import gpu_types, node_view
from mlsched.api.usage import usage_views
from mlsched.model.job import Job, State
from mlsched.web import run_pages
from mlsched.web.page_request import Data, PageRequest

NODES = 24
BARS = 1500


def queue(request: PageRequest) -> Data:
    jobs, state = request.cached.jobs, request.query.get("state")
    if user := request.query.get("user"):
        jobs = [job for job in jobs if job.user == user]
    for word in request.query.get("find", "").lower().split()[:10]:
        jobs = [job for job in jobs if word in job.id.lower() or word in views.label(job).lower()]
    groups = [_group(job) for job in jobs]
    chosen = [job for job, group in zip(jobs, groups, strict=True) if state in (None, "", group)]
    shown, paging = request.page_of(chosen)
    return {"jobs": list(map(request.row, shown)), "counts": Counter(groups), **paging}


def _group(job: Job) -> str:
    return "running" if job.state in (State.STARTING, State.STOPPING) else job.state.value


def nodes(request: PageRequest) -> Data:
    cluster = request.cached.cluster
    shown, paging = request.page_of(list(cluster.nodes.values()), NODES)
    holders: dict[str, dict[str, Data]] = {node.spec.name: {} for node in shown}
    for each in (each for each in request.cached.unfinished if each.holds_devices):
        since = each.attempts[-1].idle_since
        about: Data = {"id": each.id, "name": views.label(each)[:60]}
        for task in each.attempts[-1].tasks:
            if task.allocation.node in holders and task.allocation.cpu_slots and not task.outcome:
                blank: Data = about | {
                    "idle_seconds": since and cluster.now - since,
                    "cores": [],
                    "gpus": [],
                }
                held = holders[task.allocation.node].setdefault(each.id, blank)
                for kind, devices in ("cores", task.cpus), ("gpus", task.gpus):
                    held[kind] = sorted({*held[kind], *devices})
    kinds = gpu_types(cluster)
    cards = [node_view(node, cluster, kinds) for node in shown]
    for card in cards:
        card["holders"] = list(holders[card["name"]].values())
        card["cores"] = [
            {"index": core, "percent": card["core_percent"].get(str(core))}
            for core in card["cores"]
        ]
        for kind, devices in ("cores", card["cores"]), ("gpus", card["devices"]):
            for device in devices:
                device["jobs"] = [h["id"] for h in card["holders"] if device["index"] in h[kind]]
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


def usage(request: PageRequest) -> Data:
    cluster, days = request.cached.cluster, request.number("days", 30)
    since = cluster.now - 86400 * (days - 1) if days else 0
    return {"users": usage_views(request.session, cluster, request.cached.unfinished, since)}


PAGES: Mapping[str, Callable[[PageRequest], Data]] = {
    **{page.__name__: page for page in (queue, nodes, timeline, usage)},
    **{
        page.__name__: page
        for page in (run_pages.job, run_pages.sweeps, run_pages.sweep, run_pages.compare)
    },
    **registry.PAGES,
}
