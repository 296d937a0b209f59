"""Making a trace, a cluster and the user's choices into one run of the simulator."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from mlsched.errors import BadInput
from mlsched.model import wording
from mlsched.model.job import Job, State
from mlsched.model.members import Roster
from mlsched.model.node import CpuSlot, GpuSlot, Node, NodeSpec, NodeState
from mlsched.model.settings import Settings
from mlsched.model.spec import JobSpec
from mlsched.registry import PLACEMENTS, POLICIES, PROFILERS
from mlsched.scheduling.policies.base import BasePolicy
from mlsched.scheduling.reasons import describe_request
from mlsched.scheduling.resources import placing
from mlsched.scheduling.resources.capacity import Capacity
from mlsched.scheduling.resources.node_info import NodeInfo
from mlsched.scheduling.state import ClusterState, Records
from mlsched.scheduling.view import View
from mlsched.sim.trace import Machine, Trace, TraceJob
from mlsched.spec.graph import MAX_TASKS

#: The placement that ignores node boundaries. Only the simulator has it.
POOL = "pool"
#: Simulated jobs are known to resume, and `--restart-cost` is what a preemption costs them.
_DEFAULTS = {"min_run_seconds": 0.0, "min_run_startups": 0.0}
_FIXED = {"node_timeout_seconds": math.inf, "queue_limit": 10**9}


@dataclass
class Setup:
    #: In order of arrival.
    jobs: list[TraceJob]
    nodes: list[NodeSpec]
    settings: Settings
    placement: str
    round_seconds: float
    restart_seconds: float
    has_rules: bool
    #: Jobs that the cluster could never hold.
    left_out: list[TraceJob]
    #: Replaces the registered policy, for example with a learned one that has other weights.
    instance: BasePolicy | None = None
    #: The runs from which programs have been profiled.
    earlier: "Setup | None" = None
    #: Whether no job may learn from another.
    is_cold: bool = False
    has_free_moves: bool = False

    @property
    def pooled(self) -> bool:
        return self.placement == POOL


def prepare(
    trace: Trace,
    machines: Sequence[Machine],
    policy: str,
    placement: str | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    round_seconds: float | None = None,
    restart_seconds: float = 0.0,
    load_control: bool = False,
    adapt_batch: bool = False,
    is_cold: bool = False,
    instance: BasePolicy | None = None,
) -> Setup:
    fields = {**_DEFAULTS, **trace.settings, **(settings or {}), **_FIXED, "policy": policy}
    placement = placement or fields.get("placement") or POLICIES[policy].default_placement
    fields["placement"] = "pack" if placement == POOL else placement
    load_control = load_control or POLICIES[policy].controls_load
    adapt_batch = adapt_batch or (trace.rules.adapts_batch and POLICIES[policy].sizes)
    has_types = any(machine.cards for machine in machines)
    chosen = Settings(**fields)
    nodes = [_node(machine, placement == POOL) for machine in machines]
    empty = Capacity(NodeInfo(Node(node, NodeState.UP, 0.0), Roster()) for node in nodes)
    view = View(ClusterState(chosen, Records()), 0.0)
    fits: dict[object, bool] = {}
    jobs: list[TraceJob] = []
    left_out: list[TraceJob] = []
    for number, job in enumerate(sorted(trace.jobs, key=lambda job: job.submitted_at)):
        spec = (adapt_batch and job.work.adaptive) or job.spec
        spec = replace(spec, family=str(number)) if is_cold else spec
        spec = replace(spec, gpu_types=()) if spec.gpu_types and not has_types else spec
        if spec.is_elastic and POLICIES[policy].sizes:
            spec = spec.shaped(spec.least)
        elif spec.is_elastic:
            # Other traces have what a job asked for. A history has what it had grown to.
            spec = spec.shaped(spec.least) if trace.kind == "history" else spec
            spec = replace(spec, worker_range=None, server_range=None, batch_range=None)
        spec = _pooled(spec) if placement == POOL else spec
        if not load_control and spec.has_rule:
            spec = replace(spec, stop="never", under_load=None)
        shape = (spec.workers, spec.servers, spec.gpus, spec.cpus, spec.mem_mib, spec.gpu_mem_mib)
        if (request := (shape, spec.node_needs)) not in fits:
            trial = Job("trial-1", "trial", 1, spec, 0.0, State.QUEUED)
            way = PLACEMENTS.get(fields["placement"], PLACEMENTS["pack"])(view)
            fits[request] = bool(placing.place(trial, empty.copy(), way))
        (jobs if fits[request] else left_out).append(job._replace(spec=spec))
    if not jobs:
        raise BadInput(f"no job fits the cluster: {describe_job(left_out[0])}")
    has_rules = any(job.spec.has_rule for job in jobs)
    setup = Setup(
        jobs,
        nodes,
        chosen,
        placement,
        trace.rules.round_seconds if round_seconds is None else round_seconds,
        restart_seconds,
        has_rules,
        left_out,
        instance,
        is_cold=is_cold,
        has_free_moves=trace.rules.has_free_moves,
    )
    if trace.earlier and placement in PROFILERS and not is_cold:
        before = Trace(trace.kind, trace.earlier)
        setup.earlier = prepare(before, machines, "fifo", placement, settings=settings)
    return setup


def describe_job(job: TraceJob) -> str:
    spec = job.spec
    if (
        spec.workers > 1
        and spec.gpus == 1
        and not spec.gpu_types
        and (spec.cpus, spec.mem_mib) == (1, None)
    ):
        return f"job {job.name} needs {wording.count(spec.workers, 'GPU')}"
    each = f" on each of {spec.workers} nodes" if spec.workers > 1 else " on one node"
    return f"job {job.name} needs {describe_request(spec)}{each}"


def _pooled(spec: JobSpec) -> JobSpec:
    """Reshape a job so that only its GPUs count, or else its cores, and they may be anywhere."""
    if spec.graph or spec.servers or spec.gpu_mem_mib or max(spec.gpus, spec.cpus or 1) == 1:
        return replace(spec, cpus=1, mem_mib=None, require={})
    workers = spec.total_gpus or spec.workers * (spec.cpus or 1)
    if workers > MAX_TASKS:
        return replace(spec, mem_mib=None, require={})
    return replace(spec, workers=workers, gpus=min(1, spec.gpus), cpus=1, mem_mib=None, require={})


def _node(machine: Machine, pooled: bool) -> NodeSpec:
    name, cpus = machine.name, max(machine.cpus, machine.gpus if pooled else 0)
    cards = machine.cards or (("", machine.gpu_mem_mib),) * machine.gpus
    return NodeSpec(
        name,
        tuple(CpuSlot(core, core) for core in range(cpus)),
        machine.mem_mib,
        tuple(GpuSlot(i, f"{name}/{i}", *card) for i, card in enumerate(cards)),
        dict(machine.labels),
        trust_all=True,
        caches=(machine.cache,) if machine.cache and not pooled else (),
    )
