"""Whether a job's task may run on a node, whether it fits there, and on which devices."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from mlsched.model import ids
from mlsched.model.job import Allocation, Job, State
from mlsched.model.members import Roster
from mlsched.model.node import NODE_REVISION, Booking, CpuSlot, Node, NodeSpec
from mlsched.model.plan import Obstacle
from mlsched.model.spec import JobSpec
from mlsched.scheduling.predict.remaining import limit_seconds
from mlsched.scheduling.resources.node_info import NodeInfo

_SUSPENDED = State.SUSPENDED
#: A job without a time limit starts on a node only if no booking of others begins this soon.
NOTICE_SECONDS = 86400.0


def accepts(node: NodeSpec, user: str, roster: Roster) -> bool:
    if node.owner and user != node.owner:
        return False
    if node.is_root:
        # Only the lone admin of a cluster on their own machine gets to run as root.
        return bool(roster.account(user)) if roster.shared else node.machine == roster.machine
    if node.trust_all or node.owner or not roster.shared:
        return True
    # All of its jobs run as one account, so it cannot keep people apart.
    return node.account == (roster.account(user) or user)


def access_key(node: NodeSpec, roster: Roster) -> tuple[object, ...]:
    """A key for everything that `accepts` reads of a node."""
    return node.owner, node.is_root, node.machine == roster.machine, node.trust_all, node.account


def suitable_gpus(spec: JobSpec, node: NodeSpec) -> Sequence[int]:
    """The GPU slots that the job could use.

    A process can use one MIG slice, and NCCL none. Beside whole cards, slices must be asked for.
    """
    gpus = node.gpus
    slices = node.slices
    if not (slices or _minds_which_gpus(spec)):
        return range(len(gpus))
    asks_for_slices = spec.gpu_mem_mib or spec.gpu_types or slices == len(gpus)
    takes_slices = spec.gpus == spec.workers == 1 and asks_for_slices
    return [
        slot
        for slot, gpu in enumerate(gpus)
        if (takes_slices or not gpu.is_slice)
        and not 0 < gpu.mem_mib < spec.card_mib
        and _is_right_type(spec, node, slot)
    ]


def _minds_which_gpus(spec: JobSpec) -> bool:
    return bool(spec.gpu_mem_mib or spec.least_card_mib or spec.gpu_types) or (
        spec.on_gpu_type is not None
    )


def _is_right_type(spec: JobSpec, node: NodeSpec, slot: int) -> bool:
    is_tried = spec.on_gpu_type in (None, node.gpu_types[slot])
    return is_tried and (not spec.gpu_types or node.is_gpu_type(slot, spec.gpu_types))


def _alike(spec: JobSpec, node: NodeSpec, slots: Sequence[int]) -> Sequence[int]:
    """The most of these slots that the job may use together."""
    if spec.mix_gpus or not (node.has_mixed_gpus and slots):
        return slots
    commonest = Counter(node.gpu_types[slot] for slot in slots).most_common(1)[0][0]
    return [slot for slot in slots if node.gpu_types[slot] == commonest]


def mismatch(spec: JobSpec, node: NodeSpec, task: int = 0) -> Obstacle | None:
    """Why the node could not run the task even when empty."""
    if node.revision < NODE_REVISION and node.revision < spec.node_revision:
        return Obstacle.LABEL
    if spec.selector and not node.matches(spec.selector):
        return Obstacle.LABEL
    if spec.require:
        labels = {"node": node.name, **node.labels}
        if any(labels.get(label) != value for label, value in spec.require.items()):
            return Obstacle.LABEL
    is_typed = spec.gpus_of(task) and (spec.gpu_types or spec.on_gpu_type is not None)
    if is_typed and not any(_is_right_type(spec, node, slot) for slot in range(len(node.gpus))):
        return Obstacle.GPU_TYPE
    if (
        (spec.cpus or 1) > len(node.cpus)
        or (spec.mem_mib or 0) > node.mem_mib
        or spec.gpus_of(task) > len(_alike(spec, node, suitable_gpus(spec, node)))
    ):
        return Obstacle.TOO_SMALL
    return None


def _meets_booking(job: Job, node_info: NodeInfo) -> bool:
    """Whether the job might still be on the node when a booking of others begins."""
    now, spec = node_info.now, job.spec
    if not (booking := node_info.node.next_booking_of_others(job.user, now)):
        return False
    if spec.persistent or (spec.preemptible and spec.time_seconds is None):
        return booking.start_at <= now
    left = limit_seconds(job, now)
    return booking.start_at <= now + (NOTICE_SECONDS if left is None else left)


def booking_in_the_way(
    job: Job, time_seconds: float | None, nodes: Mapping[str, Node], now: float
) -> Booking | None:
    """The booking of others that a running job would reach if its limit were raised to this."""
    old, new = job.spec.time_seconds or math.inf, time_seconds or math.inf
    if not job.attempt or new <= old:
        return None
    end_at = now + (NOTICE_SECONDS if new == math.inf else new - job.attempt.run_seconds(now))
    own = filter(None, (nodes.get(task.allocation.node) for task in job.attempt.tasks))
    bookings = filter(None, (node.next_booking_of_others(job.user, now) for node in own))
    return next((booking for booking in bookings if booking.start_at < end_at), None)


def permanent_obstacle(job: Job, node_info: NodeInfo, task: int = 0) -> Obstacle | None:
    """Why the job could not run on the node even if all other jobs ended."""
    node = node_info.node.spec
    if node_info.node.bookings and _meets_booking(job, node_info):
        return Obstacle.BOOKED
    if job.state is _SUSPENDED:
        is_here = any(each.key in node_info.allocations for each in job.attempts[-1].tasks)
        return None if is_here else Obstacle.SUSPENDED_ELSEWHERE
    if not accepts(node, job.user, node_info.roster):
        return Obstacle.OWNER
    storage = job.task_storage.get(task) if task else job.storage
    if storage is not None and storage != node.storage:
        return Obstacle.CHECKPOINT_ELSEWHERE
    return mismatch(job.spec, node, task)


def tasks_that_fit(spec: JobSpec, node: NodeSpec, with_gpus: bool = True) -> int:
    """How many of the job's tasks the empty node fits, ignoring GPUs unless `with_gpus`."""
    holds = len(node.cpus) // (spec.cpus or 1)
    holds = min(holds, node.mem_mib // spec.mem_mib) if spec.mem_mib else holds
    holds = min(holds, 1) if spec.apart or spec.exclusive else holds
    if not (with_gpus and spec.gpus):
        return holds
    return min(holds, len(suitable_gpus(spec, node)) // spec.gpus)


def has_peer(job: Job, node_info: NodeInfo, slot: int) -> bool:
    """Whether another task of the job is planned on that GPU. NCCL refuses two ranks on one."""
    if job.spec.workers == 1 or not job.spec.gpu_mem_mib:
        return False
    return any(ids.split_task_key(key)[:2] == (job.id, 0) for key in node_info.gpu_holders(slot))


def has_peer_on_node(job: Job, node_info: NodeInfo) -> bool:
    """Whether the job's workers must be apart, and another is planned on this node."""
    planned = f"{job.id}.0."
    return job.spec.apart and any(key.startswith(planned) for key in node_info.allocations)


def fit(
    job: Job, node_info: NodeInfo, task: int = 0, among: list[int] | None = None
) -> Allocation | Obstacle:
    """Choose devices on the node for a task, or say why not. `among` limits the cores."""
    spec, node = job.spec, node_info.node.spec
    if obstacle := permanent_obstacle(job, node_info, task):
        return obstacle
    if job.state is _SUSPENDED:
        return _fit_again(job, node_info, task, among)
    if spec.apart and has_peer_on_node(job, node_info):
        return Obstacle.PARTIAL
    gpu_slots = _choose_gpus(job, node_info) if spec.gpus_of(task) else ()
    if isinstance(gpu_slots, Obstacle):
        return gpu_slots
    free = node_info.free_cpu_slots() if among is None else among
    wanted = spec.cpus or _share_of_cores(spec, node, gpu_slots)
    # A GPU should not stand idle for want of cores that nobody asked for, so half will do.
    if len(free) < (spec.cpus or math.ceil(wanted / 2)):
        return Obstacle.CPUS
    if spec.mem_mib and spec.mem_mib > node_info.available_mem_mib():
        return Obstacle.MEMORY
    if spec.exclusive:
        if len(free) < len(node.cpus):
            return Obstacle.CPUS
        usable = tuple(filter(node_info.gpu_usable, range(len(node.gpus))))
        cpu_slots, gpu_slots = tuple(free), gpu_slots if node.slices else usable
    elif node_info.uniform:
        cpu_slots = tuple(free[:wanted])
    else:
        near = node.gpus[gpu_slots[0]].numa if gpu_slots else None
        cpu_slots = _choose_cpus(node.cpus, free, min(wanted, len(free)), near)
    gpu_mem_mib = spec.gpu_mem_mib if gpu_slots else None
    return Allocation(node.name, cpu_slots, gpu_slots, gpu_mem_mib, spec.mem_mib or 0)


def _fit_again(
    job: Job, node_info: NodeInfo, task: int, among: list[int] | None
) -> Allocation | Obstacle:
    """A suspended task needs the GPUs that it had, and any cores. Its memory is booked already."""
    tasks = job.attempts[-1].tasks
    key = next(each.key for each in (tasks[task], *tasks) if each.key in node_info.allocations)
    before = node_info.allocations[key].resumes_as or node_info.allocations[key]
    gpu_slots, wanted = before.gpu_slots, max(1, len(before.cpu_slots))
    if not all(node_info.gpu_has_room(slot, before.gpu_mem_mib) for slot in gpu_slots):
        return Obstacle.GPUS
    is_whole = len(gpu_slots) >= job.spec.gpus_of(ids.split_task_key(key)[2])
    if not (is_whole and all(map(node_info.gpu_usable, gpu_slots))):
        return Obstacle.FOREIGN_GPU
    free = node_info.free_cpu_slots() if among is None else among
    if len(free) < (wanted if job.spec.cpus or job.spec.exclusive else math.ceil(wanted / 2)):
        return Obstacle.CPUS
    cpu_slots = sorted(sorted(free, key=lambda slot: slot not in before.cpu_slots)[:wanted])
    return Allocation(node_info.name, tuple(cpu_slots), gpu_slots, before.gpu_mem_mib)


def _choose_gpus(job: Job, node_info: NodeInfo) -> tuple[int, ...] | Obstacle:
    """The caller has checked that the node has enough suitable ones."""
    spec = job.spec
    if node_info.uniform and not (
        spec.gpu_mem_mib or node_info.node.reading.gpus or node_info.node.gpu_health
    ):
        idle = node_info.idle_gpu_slots()
        if node_info.suspended:
            idle.sort(key=node_info.lent_gpu_slots().__contains__)
        return tuple(sorted(idle[: spec.gpus])) if len(idle) >= spec.gpus else Obstacle.GPUS
    gpus = node_info.node.spec.gpus
    suitable = suitable_gpus(spec, node_info.node.spec)
    roomy = [slot for slot in suitable if node_info.gpu_has_room(slot, spec.gpu_mem_mib)]
    usable = [
        slot for slot in roomy if node_info.gpu_usable(slot) and not has_peer(job, node_info, slot)
    ]
    usable = list(_alike(spec, node_info.node.spec, usable))
    if len(usable) < spec.gpus:
        if len(usable) + sum(not node_info.gpu_usable(s) for s in suitable) >= spec.gpus:
            return Obstacle.FOREIGN_GPU
        return Obstacle.GPU_MEMORY if spec.gpu_mem_mib else Obstacle.GPUS
    if spec.gpu_mem_mib:
        # The tightest fit keeps other cards whole.
        usable.sort(
            key=lambda slot: (not node_info.gpu_holders(slot), node_info.free_gpu_mem_mib(slot))
        )
    else:
        beside = Counter(gpus[slot].numa for slot in usable)
        usable.sort(key=lambda slot: _group_rank(beside[gpus[slot].numa], spec.gpus))
    if node_info.suspended:
        usable.sort(key=node_info.lent_gpu_slots().__contains__)
    return tuple(sorted(usable[: spec.gpus]))


def _group_rank(size: int, wanted: int) -> tuple[bool, int]:
    """Prefer the smallest group that is large enough, and failing that the largest."""
    return (size < wanted, size if size >= wanted else -size)


def _share_of_cores(spec: JobSpec, node: NodeSpec, gpu_slots: tuple[int, ...]) -> int:
    if not gpu_slots:
        return 1
    cards = sum(
        spec.gpu_mem_mib / size if spec.gpu_mem_mib and (size := node.gpus[slot].mem_mib) else 1
        for slot in gpu_slots
    )
    return max(1, int(len(node.cpus) * cards / len(node.gpus)))


def _choose_cpus(
    slots: tuple[CpuSlot, ...], free: list[int], wanted: int, near: int | None
) -> tuple[int, ...]:
    """Keep to one NUMA node, the GPU's if it has room, and to one cache, with siblings together."""
    # On an oversubscribed node several slots are one CPU. Use each CPU once before any twice.
    depth = Counter(slot.cpu for slot in slots)
    depth.subtract(slots[index].cpu for index in free)
    cores: defaultdict[tuple[int, int, int, int], list[int]] = defaultdict(list)
    for index in free:
        slot = slots[index]
        cores[depth[slot.cpu], slot.numa, slot.cache, slot.core].append(index)
        depth[slot.cpu] += 1
    in_numa = Counter(slots[index].numa for index in free)
    in_cache = Counter(slots[index].cache for index in free)
    chosen: list[int] = []

    def rank(core: tuple[int, int, int, int]) -> tuple[object, ...]:
        layer, numa, cache, _ = core
        far = numa != near or in_numa[numa] < wanted
        siblings = _group_rank(len(cores[core]), wanted - len(chosen))
        together = (_group_rank(in_numa[numa], wanted), numa, _group_rank(in_cache[cache], wanted))
        return (layer, far, together, cache, siblings)

    while len(chosen) < wanted:
        chosen += cores.pop(min(cores, key=rank))[: wanted - len(chosen)]
    return tuple(sorted(chosen))
