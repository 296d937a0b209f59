"""The testbed experiment of MLFS (Wang, Liu and Shen, CoNEXT 2020).

Each parameter names its source: [paper], [Philly] for a statistic of that trace (Jeon et al., ATC
2019), [DL2] for that system's measurements, or [ours] where no source gives one.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from mlsched.model.spec import JobSpec, Shape, TaskSpec
from mlsched.sim.network import LINK_MB_PER_SECOND
from mlsched.sim.trace import Machine, StepTime, Trace, TraceJob, Work, alike, gang, packed
from mlsched.sim.workloads.curves import Measured, measured_curves

JOBS = 620  # [paper] the middle of its five loads
NODES, GPUS_PER_NODE = 20, 4  # [paper]
CORES_PER_NODE = 8  # [ours] one for each worker, and as many again for parameter servers
DAYS = 7  # [paper]
GPU_COUNTS = (1, 2, 4, 8, 16, 32)  # [paper], equally likely [ours]
EXCHANGE_MB = (50, 100)  # [paper]
URGENCY = (1, 10)  # [paper]
DEADLINE_FACTOR, DEADLINE_HOURS = 1.1, (0.5, 24)  # [paper]
#: [Philly] The mean and deviation of ln(seconds). [ours] Cut to between a minute and the week.
LOG_SECONDS = (6.79, 2.16)
#: [Philly] 53% of jobs come within 10 s of the one before.
BURST_CHANCE, BURST_SECONDS = 0.53, 10
#: [Philly] Arrivals by the day of the week, from Monday, and by quarter of the day.
DAY_WEIGHTS = (0.86, 1.07, 1.14, 1.29, 1.44, 0.61, 0.59)
QUARTER_WEIGHTS = (1.05, 1.3, 0.72, 0.94)
#: [DL2] The range of the time that a step computes for.
STEP_SECONDS = (0.075, 0.815)
#: [paper] Model partitions times data shards. [ours] These counts; an SVM is not partitioned.
PARTITIONS = (1, 2, 4)
#: [paper] Shards are joined by parameter servers or by all-reduce. [ours] Half each.
SERVER_CHANCE, WORKERS_PER_SERVER = 0.5, 4
#: [ours] An owner requires this share of the best that some run of the family has reached.
REQUIRED_SHARE = (0.97, 1.0)
#: [paper] From the dearest to the cheapest. [ours] Equally likely; under load, any cheaper one.
STOP_CHOICES = ("never", "converged", "target")


def generate(jobs: int | None, seed: int, profiles: Path | None) -> Trace:
    draws, curves = random.Random(seed), measured_curves(profiles)
    arrivals = _arrivals(jobs or JOBS, draws)
    machines = alike(Machine("", GPUS_PER_NODE, CORES_PER_NODE, 256 * 1024), NODES)
    return Trace("mlfs", [_job(n, at, curves, draws) for n, at in enumerate(arrivals)], machines)


def _arrivals(count: int, draws: random.Random) -> list[float]:
    weights = [day * quarter for day in DAY_WEIGHTS[:DAYS] for quarter in QUARTER_WEIGHTS]
    times: list[float] = []
    while len(times) < count:
        if times and draws.random() < BURST_CHANCE:
            times.append(times[-1] + draws.uniform(0, BURST_SECONDS))
        else:
            quarter = draws.choices(range(len(weights)), weights)[0]
            times.append((quarter + draws.random()) * 86400 / len(QUARTER_WEIGHTS))
    return sorted(round(at, 3) for at in times)


def _graph(partitions: int, shards: int, servers: int, mb: float) -> tuple[TaskSpec, ...]:
    """Each shard is a chain of partitions. Shards meet in the servers, or else in a ring."""
    workers = partitions * shards
    traffic: defaultdict[int, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))

    def link(one: int, other: int, amount: float) -> None:
        traffic[one][other] += amount
        traffic[other][one] += amount

    tasks = []
    for task in range(workers):
        children = (task + 1,) if (task + 1) % partitions else ()
        for child in children:
            link(task, child, mb)
        for server in range(workers, workers + servers):
            link(task, server, mb / servers)
        if shards > 1 and not servers:
            link(task, (task + partitions) % workers, mb)
        tasks.append(TaskSpec(1 / partitions, children))
    tasks += [TaskSpec(1 / max(1, servers))] * servers
    return tuple(replace(task, traffic_mb=dict(traffic[n])) for n, task in enumerate(tasks))


def _step_time(
    spec: JobSpec,
    epochs: int,
    steps: float,
    step_seconds: float,
    shape: Shape,
    nodes: Sequence[str],
) -> StepTime:
    """A step computes, and then waits for the node that has the most to exchange."""
    remote = [
        sum(mb for peer, mb in task.traffic_mb.items() if nodes[peer] != node)
        for task, node in zip(spec.graph, nodes, strict=True)
    ]
    by_node: Counter[str] = Counter()
    for node, mb in zip(nodes, remote, strict=True):
        by_node[node] += round(mb)
    seconds = steps * (step_seconds + max(by_node.values()) / LINK_MB_PER_SECOND)
    return StepTime((seconds,) * epochs, [mb * steps for mb in remote] if any(remote) else ())


def _job(
    number: int, at: float, curves: dict[str, list[Measured]], draws: random.Random
) -> TraceJob:
    family = draws.choice(sorted(curves))
    run, gpus = draws.choice(curves[family]), draws.choice(GPU_COUNTS)
    partitions = draws.choice([p for p in PARTITIONS if p <= (1 if family == "svm" else gpus)])
    shards, epochs = gpus // partitions, len(run.metric)
    has_servers = shards > 1 and draws.random() < SERVER_CHANCE
    servers = max(1, gpus // WORKERS_PER_SERVER) if has_servers else 0
    graph = _graph(partitions, shards, servers, draws.uniform(*EXCHANGE_MB))
    required = max(draws.choice(curves[family]).accuracy) * draws.uniform(*REQUIRED_SHARE)
    # The metric is the accuracy times a constant, or for an error a constant over it.
    scale = run.metric[-1] * (run.accuracy[-1] if run.mode == "min" else 1 / run.accuracy[-1])
    stop = draws.randrange(len(STOP_CHOICES))
    spec = gang(
        name := f"{family}-{number}",
        family,
        gpus,
        servers=servers,
        graph=graph,
        urgency=draws.randint(*URGENCY),
        steps=epochs,
        metric="score",
        mode=run.mode,
        stop=STOP_CHOICES[stop],
        under_load=draws.choice(STOP_CHOICES[stop + 1 :] or (None,)),
        target=scale / required if run.mode == "min" else scale * required,
    )
    compute_seconds = min(max(draws.lognormvariate(*LOG_SECONDS), 60), DAYS * 86400)
    step_seconds = draws.uniform(*STEP_SECONDS)
    step_time = partial(
        _step_time, spec, epochs, compute_seconds / step_seconds / epochs, step_seconds
    )
    run_seconds = sum(step_time(spec.shape, packed(spec, GPUS_PER_NODE)).epoch_seconds)
    allowed = max(DEADLINE_FACTOR * run_seconds, 3600 * draws.uniform(*DEADLINE_HOURS))
    work = Work(
        step_time, 1, validation=run.metric, accuracy=run.accuracy, required_accuracy=required
    )
    return TraceJob(name, "lab", at, replace(spec, deadline_at=at + allowed), work)
