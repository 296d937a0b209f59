"""Why a job waits or cannot run, in words."""

from collections.abc import Sequence
from itertools import islice

from msgspec.structs import replace

from mlsched.model import wording
from mlsched.model.members import Roster
from mlsched.model.node import NodeSpec
from mlsched.model.plan import Obstacle, Wait
from mlsched.model.settings import GpuWeights
from mlsched.model.shares import Amount, allowance
from mlsched.model.spec import JobSpec
from mlsched.scheduling.resources import gpu_types
from mlsched.scheduling.resources.fit import accepts, mismatch, tasks_that_fit

_OBSTACLES = {
    Obstacle.NODE_DOWN: "down or out of use",
    Obstacle.OWNER: "closed to its owner",
    Obstacle.LABEL: "without the required label",
    Obstacle.TOO_SMALL: "too small for it",
    Obstacle.GPU_TYPE: "without its type of GPU",
    Obstacle.CHECKPOINT_ELSEWHERE: "without its checkpoint or its inputs",
    Obstacle.SUSPENDED_ELSEWHERE: "without its processes",
    Obstacle.GPUS: "with too few free GPUs",
    Obstacle.GPU_MEMORY: "with too little free GPU memory",
    Obstacle.FOREIGN_GPU: "with GPUs that are faulty or in use outside the queue",
    Obstacle.CPUS: "with too few free cores",
    Obstacle.MEMORY: "with too little free memory",
    Obstacle.CACHE: "whose cache or memory bandwidth is booked",
    Obstacle.RESERVED: "reserved",
    Obstacle.BOOKED: "booked by an admin, now or before its --time would be up",
    Obstacle.OVERLOADED: "overloaded",
    Obstacle.PARTIAL: "with room for only some of its tasks",
}


def describe_wait(job_id: str, wait: Wait) -> str:
    if wait.over_quota:
        cause = "its owner's quota is used up"
    elif wait.replaces:
        cause = f"waiting for {', '.join(wait.replaces)} to stop on {wait.node}"
    elif wait.paused:
        cause = "paused, so that jobs with less work left can grow"
    elif not wait.obstacles:
        cause = "no node is up"
    else:
        cause = ", ".join(
            f"{wording.count(nodes, 'node')} {_OBSTACLES[obstacle]}"
            + (f" for {wait.reserved_for}" if obstacle is Obstacle.RESERVED else "")
            for obstacle, nodes in wait.obstacles.items()
        )
    if wait.job != job_id:
        return f"behind {wait.job}: {cause}"
    if wait.replaces or not wait.node:
        return cause
    return f"{cause}; {wait.node} {'are' if ', ' in wait.node else 'is'} reserved for it"


def impossible(
    spec: JobSpec,
    user: str,
    all_nodes: Sequence[NodeSpec],
    roster: Roster,
    weights: GpuWeights = None,
) -> str | None:
    """Why none of the nodes could ever run the job, with what they do have."""
    quota, least = roster.quotas.get(user), spec.shaped(spec.least).amount
    kinds = gpu_types.survey(all_nodes, weights) if spec.gpus else {}
    weight = gpu_types.least_weight(spec, kinds)
    if quota and not least._replace(gpus=weight * least.gpus).within(allowance(quota, Amount())):
        asked = describe_request(spec) + f", and such a GPU counts as {weight:g}" * (weight != 1)
        return f"job asks for {asked}; the quota of {user} is {quota.describe()}"
    if quota and quota.cpus is not None and spec.mem_mib and all_nodes:
        least_worth = min(node.cores_for_memory(spec.mem_mib) for node in all_nodes)
        if (worth := least_worth * spec.shaped(spec.least).task_count) > quota.cpus:
            return f"its memory counts as {worth} cores; the quota of {user} is {quota.describe()}"
    if nodes := [node for node in all_nodes if accepts(node, user, roster)]:
        problem = (
            _too_large(spec, nodes)
            if len(kinds) < 2 and not spec.gpu_types
            else _lacks_types(spec, nodes)
        )
        closed = len(all_nodes) - len(nodes)
        return f"{problem} ({closed} more closed to {user})" if problem and closed else problem
    if any(node.is_root for node in all_nodes):
        return (
            f"no node takes jobs of {user}: a node that is root needs a Unix account to run them "
            "as; an admin gives one with `mlsched user add NAME --account ACCOUNT`"
        )
    return (
        f"no node takes jobs of {user}: a node that is not root takes only its owner's; "
        "start it with --owner or --trust-all"
    )


def describe_gpus(kinds: gpu_types.GpuTypes) -> str:
    each = (f"{kind.cards} {kind.name or 'unnamed'}" for kind in islice(kinds.values(), 20))
    return ", ".join(each) or "no GPU"


def _lacks_types(spec: JobSpec, nodes: Sequence[NodeSpec]) -> str | None:
    """Like `_too_large`, for a job whose GPUs must be of certain types, or of one."""
    kinds = gpu_types.survey(nodes)
    there = f"the cluster has {describe_gpus(kinds)}"
    if not gpu_types.allowed(replace(spec, gpu_mem_mib=None, least_card_mib=0), kinds):
        return f"no GPU is of type {' or '.join(map(wording.excerpt, spec.gpu_types))}; {there}"
    nodes = [node.with_only(spec.gpu_types) for node in nodes] if spec.gpu_types else nodes
    if problem := _too_large(replace(spec, mix_gpus=True), nodes):
        return f"{problem}; {there}"
    if spec.mix_gpus or not all(_too_large(replace(spec, on_gpu_type=k), nodes) for k in kinds):
        return None
    remedy = "" if spec.is_elastic else "; --mix-gpus allows several"
    return f"job asks for {describe_request(spec)}, and no one type has enough; {there}{remedy}"


def _too_large(spec: JobSpec, nodes: Sequence[NodeSpec]) -> str | None:
    obstacles = [mismatch(spec, node) for node in nodes]
    if not all(obstacles):
        return _too_many(spec, [n for n in nodes if mismatch(spec, n) is not Obstacle.LABEL])
    ruled_out = (Obstacle.LABEL, Obstacle.GPU_TYPE)
    fitting = [node for node, why in zip(nodes, obstacles, strict=True) if why not in ruled_out]
    if all(node.revision < spec.node_revision for node in nodes):
        return "this job needs a later mlsched on the nodes; upgrade and restart them"
    if not any(node.matches(spec.selector) for node in nodes):
        groups = (" or ".join(group[:10]).replace("!", "not ") for group in spec.selector[:10])
        return f"no single node has {', and '.join(groups)}"
    if not fitting:
        wanted = " ".join(f"{label}={value}" for label, value in spec.require.items())
        present = {f"{k}={v}" for n in nodes for k, v in {"node": n.name, **n.labels}.items()}
        return f"job requires {wanted}; the nodes have {', '.join(sorted(present)[:20])}"
    largest = "the largest node" + (" with that label" if spec.require or spec.selector else "")
    largest += " of that type" if spec.gpu_types else ""
    if spec.gpus > (most := max(len(node.gpus) for node in fitting)):
        problem = (
            f"job asks for {wording.count(spec.gpus, 'GPU')} on one node; {largest} has {most}"
        )
        if (
            most
            and spec.workers == 1
            and not spec.gpus % most
            and spec.gpus <= sum(len(n.gpus) for n in fitting)
        ):
            problem += f". Use --workers {spec.gpus // most} --gpus {most}"
        return problem
    if (spec.cpus or 1) > (most := max(len(node.cpus) for node in fitting)):
        return f"job asks for {spec.cpus} cores on one node; {largest} has {most}"
    if spec.mem_mib and spec.mem_mib > (most := max(node.mem_mib for node in fitting)):
        asked, have = wording.size(spec.mem_mib), wording.size(most)
        return f"job asks for {asked} of memory; {largest} has {have}"
    most = max((gpu.mem_mib for node in fitting for gpu in node.gpus), default=0)
    if spec.gpu_mem_mib and spec.gpu_mem_mib > most > 0:
        asked, have = wording.size(spec.gpu_mem_mib), wording.size(most)
        return f"job asks for {asked} on one GPU; the largest GPU has {have}"
    if spec.total_gpus > 1 and any(node.slices for node in fitting):
        return f"job asks for {describe_request(spec)}; a MIG slice serves only a job of one GPU"
    shapes = sorted({describe_node(node) for node in fitting})[:10]
    return f"no single node has {describe_request(spec)}; the nodes have {' or '.join(shapes)}"


def _too_many(spec: JobSpec, nodes: Sequence[NodeSpec]) -> str | None:
    """A message if the job's smallest size has more tasks than all the nodes together fit."""
    least = spec.least
    tasks = sum(tasks_that_fit(spec, node, with_gpus=False) for node in nodes)
    workers = sum(tasks_that_fit(spec, node) for node in nodes if not mismatch(spec, node))
    if least.workers + least.servers == 1 or (
        least.workers <= workers and least.workers + least.servers <= tasks
    ):
        return None
    if spec.apart:
        each = describe_request(replace(spec, worker_range=None))
        return f"job asks for {least.workers} nodes, each with {each}; the cluster has {workers}"
    held = (
        wording.count(workers, "worker")
        if least.workers > workers
        else wording.count(tasks, "task")
    )
    return f"job asks for {describe_request(spec)}; all the nodes together hold {held} of that size"


def describe_node(node: NodeSpec) -> str:
    cores, gpus = wording.count(len(node.cpus), "core"), wording.count(len(node.gpus), "GPU")
    return f"{cores}, {gpus}, {wording.size(node.mem_mib)} of memory"


def describe_request(spec: JobSpec) -> str:
    parts = ["no hardware of its own"] * spec.books_nothing
    if spec.gpus:
        share = f"{wording.size(spec.gpu_mem_mib)} on " if spec.gpu_mem_mib else ""
        kinds = f" of type {' or '.join(spec.gpu_types)}" if spec.gpu_types else ""
        parts.append(share + wording.count(spec.gpus, "GPU") + kinds)
    if spec.exclusive:
        parts.append("a whole node")
    elif spec.cpus or not (spec.gpus or spec.books_nothing):
        parts.append(wording.count(spec.cpus or 1, "core"))
    if spec.mem_mib:
        parts.append(f"{wording.size(spec.mem_mib)} of memory")
    each = ", ".join(parts)
    if not spec.worker_range:
        return each
    counts = (("worker", spec.worker_range), ("server", spec.server_range or (spec.servers,) * 2))
    roles = [
        wording.count(low, role) if low == high else f"{low} to {high} {role}s"
        for role, (low, high) in counts
        if high
    ]
    return f"{' and '.join(roles)}{' ' if roles == ['1 worker'] else ', each '}with {each}"
