"""MLF-RL's three choices: the next job, a task's node, and what leaves an overloaded node."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

from mlsched.learn.policies.agent import WINDOW, Agent, Choice, as_rows
from mlsched.model.job import Allocation, Job
from mlsched.scheduling.placements import pack
from mlsched.scheduling.placements.ideal_point import peer_traffic
from mlsched.scheduling.placements.use import RESOURCES, node_use, task_use
from mlsched.scheduling.policies.base import BasePolicy
from mlsched.scheduling.resources import placing
from mlsched.scheduling.resources.capacity import Capacity
from mlsched.scheduling.resources.fit import fit
from mlsched.scheduling.resources.node_info import NodeInfo
from mlsched.scheduling.resources.placing import Placement
from mlsched.scheduling.view import View

_JOB = (
    *("priority", "urgency", "gain", "iteration", "waited", "ran", "has deadline", "slack"),
    *("time to deadline", "length known", "remaining", "devices", "servers", "traffic"),
)
FEATURES = {
    "order": (*_JOB, "share of cluster", "share of spare", "spare", "load"),
    "node": (
        *(f"{resource} use" for resource in RESOURCES),
        *("overloaded", "empty", "last node", "peers' traffic", "peers", "holds of the rest"),
        *("holds all", "holds exactly", "rest", "is server"),
    ),
    "relief": (*_JOB, *(f"its {resource} use" for resource in RESOURCES), "its use of the short"),
}
#: Nodes with equal spare capacity are nearly alike, so only a few of each group are offered.
_PER_GROUP, _NODES = 2, 24


def _hours(seconds: float) -> float:
    return math.copysign(math.log1p(abs(seconds) / 3600), seconds)


def _job_row(job: Job, now: float) -> list[float]:
    """The ingredients of MLF-H's priority, and the job's size."""
    spec, factors = job.spec, job.priority.factors
    slack, remaining = factors.get("slack_seconds"), factors.get("remaining_seconds")
    traffic = sum(spec.graph[0].traffic_mb.values()) if spec.graph else 0.0
    return [
        math.log1p(max(0.0, job.priority.value)),
        spec.urgency / 10,
        factors.get("gain") or 0.0,
        1 / (factors.get("iteration") or 1.0),
        _hours(job.waited_seconds(now)),
        _hours(job.run_seconds(now)),
        slack is not None,
        _hours(slack or 0.0),
        _hours(spec.deadline_at - job.submitted_at) if spec.deadline_at else 0.0,
        remaining is not None,
        _hours(remaining or 0.0),
        math.log(job.spec.devices),
        spec.servers / spec.task_count,
        math.log1p(traffic) / 5,
    ]


def _highest_priority(jobs: Sequence[Job], view: View) -> Callable[[BasePolicy], int]:
    return lambda teacher: max(
        range(len(jobs)), key=lambda i: teacher.priority(jobs[i], view).value
    )


def waiting(
    agent: Agent, view: View, capacity: Capacity, closed: set[str]
) -> Iterator[tuple[str, Job]]:
    """Yield queued jobs in the agent's order as capacity fills. Jobs that cannot fit come last."""
    window: list[tuple[str, Job]] = []
    too_large: set[str] = set()
    for job_class, job in () if view.is_full(capacity) else view.queued(too_large):
        if not placing.might_fit(job.spec, capacity):
            too_large.add(job_class)
        elif len(window) < WINDOW:
            window.append((job_class, job))
        else:
            break
    known: dict[str, list[float]] = {}
    while window := [
        e for e in window if e[0] not in closed and placing.might_fit(e[1].spec, capacity)
    ]:
        jobs, chosen = [job for _, job in window], 0
        if len(jobs) > 1:
            known = known or {job.id: _job_row(job, view.now) for job in jobs}
            rows = as_rows([known[job.id] + _pressure(job, view, capacity) for job in jobs])
            chosen = agent.choose(Choice("order", rows, view, jobs, _highest_priority(jobs, view)))
        yield window.pop(chosen)
    yield from view.queued(closed)


def _pressure(job: Job, view: View, capacity: Capacity) -> list[float]:
    gpus, cores = capacity.total
    whole, spare = (gpus, capacity.idle_gpus) if job.spec.gpus else (cores, capacity.free_cores)
    devices, whole = job.spec.devices, max(1, whole)
    load = math.log1p(len(view.unfinished()) / whole)
    return [devices / whole, min(1.0, devices / max(1, spare)), spare / whole, load]


def placement(agent: Agent, view: View) -> Placement:
    def nodes(
        job: Job, task: int, placed: Mapping[int, str], capacity: Capacity
    ) -> Iterator[NodeInfo]:
        names = dict.fromkeys(placed.values())
        for group in placing.groups_with_space(job.spec, task, capacity)[:_NODES]:
            names |= dict.fromkeys(
                each.name for each in islice(capacity.nodes([group]), _PER_GROUP)
            )
        node_infos = (capacity[name] for name in names)
        legal = [each for each in node_infos if isinstance(fit(job, each, task), Allocation)][
            -WINDOW:
        ]

        def advice(teacher: BasePolicy) -> int:
            order = (
                each.name for each in teacher.placement(view).nodes(job, task, placed, capacity)
            )
            offered = {node_info.name: index for index, node_info in enumerate(legal)}
            return next((offered[name] for name in order if name in offered), 0)

        if len(legal) > 1:
            rows = as_rows(_node_rows(job, task, placed, legal))
            yield legal[agent.choose(Choice("node", rows, view, [job], advice))]
        yield from pack.nodes(job, task, placed, capacity)

    return Placement(nodes)


def _node_rows(
    job: Job, task: int, placed: Mapping[int, str], node_infos: Sequence[NodeInfo]
) -> list[list[float]]:
    spec, traffic, peers = job.spec, peer_traffic(job.spec, task, placed), Counter(placed.values())
    most, is_server = max(traffic.values(), default=0.0) or 1.0, task >= spec.workers
    rest = (spec.task_count if is_server else spec.workers) - task
    earlier = job.attempts[-1].tasks if job.attempts else []
    home = earlier[task].allocation.node if task < len(earlier) else None
    rows = []
    for node_info in node_infos:
        gpus, cores = node_info.spare()
        holds = cores // (spec.cpus or 1)
        if spec.gpus_of(task) and not spec.gpu_mem_mib:
            holds = min(holds, gpus // spec.gpus)
        name, is_overloaded = node_info.name, bool(node_info.node.reading.contended)
        rows.append(
            [
                *(*node_use(node_info), is_overloaded, not node_info.allocations, name == home),
                *(traffic.get(name, 0.0) / most, name in peers, min(1, holds / rest)),
                *(holds >= rest, holds == rest, math.log(rest), is_server),
            ]
        )
    return rows


def leaving_first(agent: Agent, view: View, node_info: NodeInfo, jobs: list[Job]) -> list[Job]:
    """Move the job that the agent would migrate to the front. The rest keep MLF-H's order."""
    if len(jobs := jobs[:WINDOW]) < 2:
        return jobs
    uses = {job.id: [0.0] * len(RESOURCES) for job in jobs}
    for key, job in view.holders(node_info).items():
        if job and job.id in uses:
            uses[job.id] = [
                a + b for a, b in zip(uses[job.id], task_use(node_info, key), strict=True)
            ]
    short = [
        RESOURCES.index(name) for name in node_info.node.reading.contended if name in RESOURCES
    ]
    rows = [
        [*_job_row(job, view.now), *uses[job.id], sum(uses[job.id][index] for index in short)]
        for job in jobs
    ]
    return [jobs.pop(agent.choose(Choice("relief", as_rows(rows), view, tuple(jobs)))), *jobs]
