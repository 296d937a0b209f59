"""What a simulation replays. A job's `spec` is what the scheduler is told; its `work` is not."""

import dataclasses
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from mlsched.model.cache import CacheDomain
from mlsched.model.spec import JobSpec, Shape

#: The largest cluster, and the most that one of its nodes may have.
MAX_NODES, MAX_GPUS, MAX_CORES = 20_000, 4096, 4096
#: The memory of a GPU whose size nothing states.
GPU_MEM_MIB = 16_000


class Machine(NamedTuple):
    name: str
    gpus: int
    cpus: int
    mem_mib: int
    gpu_mem_mib: int = GPU_MEM_MIB
    labels: tuple[tuple[str, str], ...] = ()
    cache: CacheDomain | None = None
    #: Each GPU's type and memory, if they have types.
    cards: tuple[tuple[str, int], ...] = ()


class Appetite(NamedTuple):
    """What each core of a job wants of the cache and the memory bus."""

    #: The share of its time that it waits for memory if nothing is cached, and its MB/s then.
    waiting: float
    bandwidth: float
    #: Each `hot_mib` of cache cuts misses to 1/e, down to the `floor` that no cache avoids.
    hot_mib: float
    floor: float
    #: The share of time that each doubling of the job's nodes adds.
    spread_cost: float


class StepTime(NamedTuple):
    """How a job runs on certain nodes, when nothing contends with it."""

    epoch_seconds: Sequence[float]
    #: For each task, the megabytes that it exchanges with other nodes in an epoch.
    remote_mb: Sequence[float] = ()
    #: What the torch helper would measure: the real batch size, the time of an iteration, and
    #: the gradient noise scale in each epoch.
    batch: int | None = None
    iteration_seconds: float | None = None
    noise_scales: Sequence[float] = ()


#: Gives the step time for a job's present size and the node of each task.
StepTimeOf = Callable[[Shape, Sequence[str]], StepTime]


@dataclass(frozen=True, slots=True)
class Work:
    """The ground truth about a job."""

    step_time: StepTimeOf
    #: What it reports after each epoch. With neither steps nor a series, it reports nothing.
    steps_per_epoch: float = 0.0
    training: Sequence[float] = ()
    validation: Sequence[float] = ()
    #: The accuracy after each epoch, from 0 to 1, and the accuracy that its owner needs.
    accuracy: Sequence[float] = ()
    required_accuracy: float | None = None
    #: The delay from each start until the job makes progress, if the trace gives it.
    startup_seconds: float = 0.0
    #: The spec that the job would have if it let the scheduler choose its batch size.
    adaptive: JobSpec | None = None
    appetite: Appetite | None = None
    #: In place of `step_time`, on the types of GPU on which it was measured.
    by_gpu_type: Mapping[str, StepTimeOf] = field(default_factory=dict)


class TraceJob(NamedTuple):
    name: str
    user: str
    submitted_at: float
    spec: JobSpec
    work: Work


class Rules(NamedTuple):
    """How the trace's own simulator ran it."""

    round_seconds: float = 0.0
    adapts_batch: bool = False
    #: Whether a job goes on at once if it keeps its type of GPU, and as many on each node.
    has_free_moves: bool = False


@dataclass
class Trace:
    kind: str
    jobs: list[TraceJob]
    #: The cluster that it comes with, if any, and that cluster's settings.
    machines: list[Machine] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    #: Earlier runs, from which `sns` gets its cache profiles. They count in no result.
    earlier: list[TraceJob] = field(default_factory=list)
    #: What was left out or assumed, for the user to read.
    notes: list[str] = field(default_factory=list)
    rules: Rules = field(default_factory=Rules)


def set_preemptible(trace: Trace, share: float, seed: int = 0) -> None:
    """Let this share of the jobs give way, drawn at random, whatever the trace says."""
    draws, jobs = random.Random(seed), list(trace.jobs)
    chosen = set(draws.sample(range(len(jobs)), round(share * len(jobs))))
    for index, job in enumerate(jobs):
        spec, adaptive = (
            each and replace(each, preemptible=index in chosen)
            for each in (job.spec, job.work.adaptive)
        )
        work = dataclasses.replace(job.work, adaptive=adaptive) if adaptive else job.work
        trace.jobs[index] = job._replace(spec=spec or job.spec, work=work)


def alike(model: Machine, count: int, prefix: str = "node") -> list[Machine]:
    return [model._replace(name=f"{prefix}-{index:05}") for index in range(count)]


def lasting(seconds: float, epochs: int = 1) -> StepTimeOf:
    """A step time that adds up to `seconds` under every placement."""
    step_time = StepTime((seconds / epochs,) * epochs)
    return lambda shape, nodes: step_time


def gang(name: str, family: str, gpus: int, /, **fields: Any) -> JobSpec:
    """The spec of a preemptible job with a worker for each GPU, or with one core if it has none."""
    shape = {"workers": max(1, gpus), "gpus": min(1, gpus), "cpus": 1}
    fields = {**shape, "preemptible": True, "resumes": True, "stop_unsaved": True, **fields}
    return JobSpec(("simulated",), name[:200] or "-", family[:200] or "-", "/", **fields)


def packed(spec: JobSpec, gpus_per_node: int) -> list[str]:
    """Each task's node in an empty cluster: as few nodes as possible, with servers spread out."""
    per_node = max(1, gpus_per_node // (spec.gpus or 1))
    used = -(-spec.workers // per_node)
    workers = [str(task // per_node) for task in range(spec.workers)]
    return workers + [str(server % used) for server in range(spec.servers)]
