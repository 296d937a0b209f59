"""Placing all the tasks of a job or none, within its owner's quota."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from mlsched.model import ids
from mlsched.model.job import Allocation, Job, State, Task
from mlsched.model.plan import Obstacle
from mlsched.model.shares import Amount
from mlsched.model.spec import JobSpec
from mlsched.scheduling.resources import gpu_types, suspended
from mlsched.scheduling.resources.accounts import gpu_weight
from mlsched.scheduling.resources.capacity import Capacity, Group
from mlsched.scheduling.resources.fit import fit
from mlsched.scheduling.resources.node_info import NodeInfo

Admits = Callable[[Allocation], bool]
#: With more nodes than this, those that lack GPUs or cores are explained by one example per kind.
_JUDGED_SINGLY = 32


def smallest_first(job: Job, capacity: Capacity) -> list[str]:
    return [kind.name for kind in gpu_types.allowed(job.spec, capacity.gpu_types)]


class Placement(NamedTuple):
    """A way to choose among the nodes on which a task fits."""

    #: The nodes to try for a task, best first, given the nodes of the tasks placed so far.
    nodes: Callable[[Job, int, Mapping[int, str], Capacity], Iterable[NodeInfo]]
    #: The order in which a job's tasks choose.
    order: Callable[[JobSpec], Sequence[int]] = lambda spec: range(spec.task_count)
    #: Replaces both for a placement that lays out all tasks at once. It behaves like `place`.
    whole: Callable[[Job, Capacity, Admits | None], tuple[Allocation, ...] | None] | None = None
    #: The types of GPU to try, best first.
    gpu_types: Callable[[Job, Capacity], Sequence[str]] = smallest_first


def draft_key(job: Job, task: int) -> str:
    """The task key for a booking that is only planned."""
    return ids.task_key(job.id, 0, task)


def idle_gpus_needed(spec: JobSpec) -> int:
    return 0 if spec.gpu_mem_mib else spec.total_gpus


def groups_with_space(spec: JobSpec, task: int, capacity: Capacity) -> list[Group]:
    return capacity.groups(0 if spec.gpu_mem_mib else spec.gpus_of(task), spec.cpus or 1)


first_fit = Placement(
    lambda job, task, _, capacity: capacity.nodes(groups_with_space(job.spec, task, capacity))
)


def both(one: Admits, other: Admits | None) -> Admits:
    return one if other is None else lambda allocation: one(allocation) and other(allocation)


def on_nodes(nodes: Sequence[str]) -> Placement:
    """Each task on the node that is named for it."""
    return Placement(lambda job, task, _, c: [c[n] for n in nodes[task : task + 1] if n in c])


def might_fit(spec: JobSpec, capacity: Capacity) -> bool:
    cores = spec.task_count * (spec.cpus or 1)
    return idle_gpus_needed(spec) <= capacity.idle_gpus and cores <= capacity.free_cores


def could_fit(spec: JobSpec, capacity: Capacity) -> bool:
    """A stricter check than `might_fit` that still looks at no single node."""
    return might_fit(spec, capacity) and bool(groups_with_space(spec, 0, capacity))


def within_quota(job: Job, capacity: Capacity) -> bool:
    if (left := capacity.allowances.get(job.user)) is None:
        return True
    spec = job.spec
    memory = capacity.cores_for_memory(spec.mem_mib) * spec.task_count if spec.mem_mib else 0
    is_suspended = job.state is State.SUSPENDED
    weight = (
        job.attempts[-1].gpu_weight
        if is_suspended
        else gpu_types.least_weight(spec, capacity.gpu_types)
    )
    return Amount(spec.total_gpus * weight, max(spec.amount.cpus, memory), 1).within(left)


def _only_within_quota(job: Job, capacity: Capacity, admits: Admits | None) -> Admits:
    """Wrap `admits` to check the quota per node, since memory counts as more cores on some."""

    def within(found: Allocation) -> bool:
        node = capacity[found.node].node.spec
        cores = max(node.cores_for_memory(found.mem_mib), job.spec.exclusive * len(found.cpu_slots))
        amount = Amount(gpu_weight(found, node, capacity.gpu_types), cores)
        return amount.within(capacity.allowances[job.user]) and (admits is None or admits(found))

    return within


def place(
    job: Job, capacity: Capacity, placement: Placement, admits: Admits | None = None
) -> tuple[Allocation, ...] | None:
    """Book every task of the job in `capacity`. If one does not fit, book none."""
    if not (might_fit(job.spec, capacity) and within_quota(job, capacity)):
        return None
    if job.user in capacity.allowances:
        admits = _only_within_quota(job, capacity, admits)
    if job.state is State.SUSPENDED:
        return _place_again(job, capacity, admits)
    spec = job.spec
    if not spec.gpus or len(capacity.gpu_types) < 2:
        return _lay_out(job, capacity, placement, admits)
    tried = spec.on_gpu_type
    for name in placement.gpu_types(job, capacity) if tried is None else [tried]:
        if capacity.idle_by_type.get(name, 0) >= idle_gpus_needed(spec):
            with capacity.narrowed_to(None if spec.servers else name):
                if found := _lay_out(job.on_gpu_type(name), capacity, placement, admits):
                    return found
    return _lay_out(job, capacity, placement, admits) if spec.mix_gpus else None


def _lay_out(
    job: Job, capacity: Capacity, placement: Placement, admits: Admits | None
) -> tuple[Allocation, ...] | None:
    if placement.whole:
        return placement.whole(job, capacity, admits)
    nodes: dict[int, str] = {}
    booked: dict[int, Allocation] = {}
    for task in placement.order(job.spec):
        for node_info in placement.nodes(job, task, nodes, capacity):
            found = fit(job, node_info, task)
            if isinstance(found, Allocation) and (admits is None or admits(found)):
                break
        else:
            for earlier, node in nodes.items():
                capacity.release(draft_key(job, earlier), node)
            return None
        capacity.book(draft_key(job, task), found)
        nodes[task], booked[task] = found.node, found
    return tuple(booked[task] for task in range(len(booked)))


def _place_again(
    job: Job, capacity: Capacity, admits: Admits | None
) -> tuple[Allocation, ...] | None:
    """Book a suspended job where it is. A task that has ended gets an empty allocation."""
    booked: list[Allocation] = []
    needs = (task.allocation.resumes_as for task in _live(job, capacity))
    for need in filter(None, needs):  # the usual answer, found without booking anything
        if not all(capacity[need.node].gpu_has_room(s, need.gpu_mem_mib) for s in need.gpu_slots):
            return None
    for index, task in enumerate(job.attempts[-1].tasks):
        found: Allocation | Obstacle = Allocation(node := task.allocation.node, ())
        if task.outcome is None:
            found = fit(job, capacity[node], index) if node in capacity else Obstacle.NODE_DOWN
        if isinstance(found, Obstacle) or (found.cpu_slots and admits and not admits(found)):
            unbook(job, booked, capacity)
            return None
        capacity.book(draft_key(job, index), found)
        booked.append(found)
    return tuple(booked)


def book(job: Job, allocations: Sequence[Allocation], capacity: Capacity) -> None:
    for task, allocation in enumerate(allocations):
        capacity.book(draft_key(job, task), allocation)


def unbook(job: Job, allocations: Sequence[Allocation], capacity: Capacity) -> None:
    for task, allocation in enumerate(allocations):
        capacity.release(draft_key(job, task), allocation.node)


def _live(job: Job, capacity: Capacity) -> Iterator[Task]:
    return (t for t in job.attempts[-1].tasks if not t.outcome and t.allocation.node in capacity)


def vacate(job: Job, capacity: Capacity, suspends: bool = False) -> None:
    """Release a running job's allocations in `capacity`. If it is suspended, its memory stays."""
    attempt = job.attempts[-1]
    suspends = suspends or (attempt.is_frozen and not attempt.stop)
    for task in _live(job, capacity):
        capacity.release(task.key, node := task.allocation.node)
        if suspends:
            capacity.book(task.key, suspended.booking(task, capacity[node]))


def reinstate(job: Job, capacity: Capacity) -> None:
    for task in _live(job, capacity):
        if task.key in capacity[task.allocation.node].allocations:
            capacity.release(task.key, task.allocation.node)
        capacity.book(task.key, task.allocation)


def can_stay(job: Job, capacity: Capacity) -> bool:
    """Whether the allocations of a vacated job are still free."""
    for task in _live(job, capacity):
        node_info, held = capacity[task.allocation.node], task.allocation
        kept_memory = task.key in node_info.allocations
        if node_info.conflict(replace(held, mem_mib=0) if kept_memory else held):
            return False
    return True


def obstacles(
    job: Job, capacity: Capacity, refusal: Callable[[Allocation], Obstacle | None] = lambda _: None
) -> dict[Obstacle, int]:
    """For a job that could not be placed: how many nodes each obstacle ruled out."""
    counts: Counter[Obstacle] = Counter()
    spec, node_infos = job.spec, list(capacity)
    minds_which = job.storage or job.attempt or spec.card_mib or "node" in spec.require
    if len(node_infos) > _JUDGED_SINGLY and not (minds_which or spec.selector):
        short, node_infos = capacity.alike(spec.gpus, spec.cpus or 1)
        for example, count in short:
            counts[
                found if isinstance(found := fit(job, example), Obstacle) else Obstacle.CPUS
            ] += count
    for node_info in node_infos:
        if isinstance(found := fit(job, node_info), Allocation):
            is_shared = any(held.caches for held in node_info.allocations.values())
            plain = Obstacle.CACHE if is_shared else Obstacle.PARTIAL
            plain = Obstacle.OVERLOADED if node_info.node.reading.contended else plain
            found = refusal(found) or plain
        counts[found] += 1
    return dict(counts)
