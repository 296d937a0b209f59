"""Which of the job's nodes, cores and GPUs a step gets, beside the steps that are running."""

import heapq
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mlsched.errors import BadInput
from mlsched.slurm import hostlist, values
from mlsched.slurm.options import Options

from .allocation import Job


class Share(NamedTuple):
    """What a step holds on one worker. Cores and GPUs are counted from 0 within the job's."""

    worker: int
    tasks: int
    cores: list[int]
    gpus: list[int]
    mem_mib: int


class Wish(NamedTuple):
    tasks: int
    nodes: int
    #: The workers that it may use, and the most tasks on one.
    workers: list[int]
    per_node: int | None
    cpus_per_task: int
    gpus_per_task: int
    #: The GPUs on each node. None is all that the job has there.
    gpus_per_node: int | None
    mem_per_node: float
    mem_per_cpu: float
    #: Whether it takes only what its tasks need, and not all the job's cores on its nodes.
    is_exact: bool
    overcommits: bool


def _named(options: Options, name: str, job: Job) -> list[int] | None:
    if (names := options.get(name, hostlist.expand)) is None:
        return None
    found = []
    for each in names:
        same = [n for n, w in enumerate(job.workers) if each == w.host]
        same = same or [n for n, w in enumerate(job.workers) if each in (w.node, w.address)]
        if not same and name == "nodelist":
            listed = hostlist.compress(worker.host for worker in job.workers)
            raise BadInput(f"Requested node configuration is not available: the job has {listed}")
        found += same
    return sorted(set(found))


def wish_of(options: Options, job: Job, variables: Mapping[str, str]) -> Wish:
    """What the options leave open is taken from the job."""

    def count(name: str) -> int:
        return options.get(name, values.count) or 0

    listed, excluded = _named(options, "nodelist", job), _named(options, "exclude", job) or ()
    workers = [n for n in listed or range(len(job.workers)) if n not in excluded]
    workers = workers[options.get("relative", int) or 0 :]
    tasks, per_node = count("ntasks"), count("ntasks-per-node")
    total_gpus, _ = options.get("gpus", values.gpus) or (None, None)
    usual = math.ceil(tasks / per_node) if tasks and per_node else total_gpus or len(workers)
    low, high = options.get("nodes", values.node_range) or (1, usual)
    if not 0 < low <= len(workers):
        raise BadInput(f"Only allocated {len(workers)} nodes asked for {low}")
    nodes = min(high, len(workers))
    gpus_per_task, _ = options.get("gpus-per-task", values.gpus) or (0, None)
    gpus_per_node = (options.get("gpus-per-node", values.gpus) or (None,))[0]
    gpus_per_node = (options.get("gres", values.gres) or (gpus_per_node,))[0]
    names_gpus = bool(gpus_per_task) or gpus_per_node is not None or total_gpus is not None
    counted = variables.get("SLURM_NTASKS", "")
    in_job = int(counted) if counted.isdecimal() else len(job.workers)
    tasks = tasks or per_node * nodes or math.ceil(in_job * nodes / len(job.workers)) or 1
    if total_gpus is not None and not gpus_per_task:
        gpus_per_node = math.ceil(total_gpus / min(nodes, tasks))
    gpus_per_task = gpus_per_task if names_gpus else job.gpus_per_task or 0
    wish = Wish(
        tasks,
        min(nodes, tasks),
        workers,
        per_node or None,
        count("cpus-per-task") or job.cpus_per_task or 1,
        gpus_per_task,
        0 if gpus_per_task and gpus_per_node is None else gpus_per_node,
        options.get("mem", values.size_mib) or 0,
        options.get("mem-per-cpu", values.size_mib) or 0,
        is_exact="whole" not in options
        and (names_gpus or any(n in options for n in ("exact", "exclusive", "cpus-per-task"))),
        overcommits="overcommit" in options or "overcommit" in job.given,
    )
    return wish if "cpus-per-task" in options else _with_default_cores(wish, options, job)


def _with_default_cores(wish: Wish, options: Options, job: Job) -> Wish:
    first = job.workers[wish.workers[0]]
    per_gpu = options.get("cpus-per-gpu", values.count) or int(job.given.get("cpus-per-gpu", 0))
    per_gpu = per_gpu or job.has_open_cores * (first.cores // max(1, len(first.gpus)))
    gpus = wish.gpus_per_task or (wish.gpus_per_node or 0) * wish.nodes / wish.tasks
    generous = wish._replace(cpus_per_task=int(per_gpu * gpus) or wish.cpus_per_task)
    return generous if lay_out(generous, job, ()) else wish._replace(cpus_per_task=1)


def _room(wish: Wish, job: Job, worker: int, held: Sequence[Share]) -> Share:
    """What is free on the worker, and how many of the step's tasks that can hold."""
    own, here = job.workers[worker], [share for share in held if share.worker == worker]
    cores = sorted(set(range(own.cores)).difference(*(share.cores for share in here)))
    gpus = sorted(set(range(len(own.gpus))).difference(*(share.gpus for share in here)))
    mem = job.mem_mib - sum(share.mem_mib for share in here) if job.mem_mib else 1 << 60
    fixed_gpus = len(own.gpus) if wish.gpus_per_node is None else wish.gpus_per_node
    limits = [
        wish.per_node or wish.tasks,
        wish.tasks if wish.overcommits and cores else len(cores) // wish.cpus_per_task,
        len(gpus) // wish.gpus_per_task if wish.gpus_per_task else wish.tasks,
        int(mem // (wish.mem_per_cpu * wish.cpus_per_task)) if wish.mem_per_cpu else wish.tasks,
    ]
    is_free = wish.is_exact or len(cores) == own.cores
    fits = is_free and fixed_gpus <= len(gpus) and wish.mem_per_node <= mem
    return Share(worker, min(limits) if fits else 0, cores, gpus, mem)


def lay_out(wish: Wish, job: Job, held: Sequence[Share]) -> list[Share] | None:
    """None if there is no room beside the shares that are held."""
    rooms = [room for n in wish.workers if (room := _room(wish, job, n, held)).tasks]
    chosen = rooms[: wish.nodes]
    if sum(room.tasks for room in chosen) < wish.tasks:
        chosen = sorted(sorted(rooms, key=lambda room: -room.tasks)[: wish.nodes])
    if len(chosen) < wish.nodes or sum(room.tasks for room in chosen) < wish.tasks:
        return None
    # In proportion to the job's own tasks on each node.
    counts, turns = [0] * len(chosen), [(0.0, place) for place in range(len(chosen))]
    for _ in range(wish.tasks):
        counts[place := heapq.heappop(turns)[1]] += 1
        if counts[place] < chosen[place].tasks:
            heapq.heappush(turns, (counts[place] / job.workers[chosen[place].worker].tasks, place))
    return [_take(wish, room, tasks) for room, tasks in zip(chosen, counts, strict=True)]


def _take(wish: Wish, room: Share, tasks: int) -> Share:
    cores = room.cores[: tasks * wish.cpus_per_task] if wish.is_exact else room.cores
    gpus = room.gpus
    if wish.gpus_per_node is not None:
        gpus = gpus[: max(wish.gpus_per_node, tasks * wish.gpus_per_task)]
    mem = wish.mem_per_node or wish.mem_per_cpu * tasks * wish.cpus_per_task
    return Share(room.worker, tasks, cores, gpus, math.ceil(mem))
