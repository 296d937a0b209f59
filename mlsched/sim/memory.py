"""Contention for each node's cache and memory bus, under every placement.

A job with booked ways has those, and its part of the spare ones. The others divide the rest by how
fast each fills it. All share the bus, which answers more slowly as it fills, and can carry no more
than its bandwidth. A job runs at the speed of its slowest node.
"""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from mlsched.model.cache import CacheDomain, CachePoint, CacheProfile, condense, share_out
from mlsched.model.job import Job
from mlsched.model.node import NodeSpec
from mlsched.sim.trace import Appetite

#: Synthetic: the latency that a full bus adds, and the deviation of a sampled speed.
_FULL_LATENCY, _NOISE = 0.3, 0.01


class Tenant(NamedTuple):
    appetite: Appetite
    cores: int
    ways: int = 0


def _misses(appetite: Appetite, mib: float) -> float:
    return appetite.floor + (1 - appetite.floor) * math.exp(-mib / appetite.hot_mib)


def _divide(domain: CacheDomain, tenants: Sequence[Tenant]) -> list[float]:
    """The ways that each tenant gets."""
    booked = [tenant.ways for tenant in tenants if tenant.ways]
    fills = [0 if t.ways else t.cores * t.appetite.bandwidth for t in tenants]
    *own, common = share_out(domain.ways, [*booked, domain.kept])
    if not any(fills):
        own = share_out(domain.bookable if len(booked) > 1 else domain.ways, booked)
    return [
        own.pop(0) if t.ways else common * f / sum(fills)
        for t, f in zip(tenants, fills, strict=True)
    ]


def contend(
    domain: CacheDomain, tenants: Sequence[Tenant], ways: Sequence[float]
) -> list[tuple[float, float]]:
    """Each tenant's time for a unit of work, and the MB/s of each of its cores."""
    misses = [
        _misses(t.appetite, own * domain.mib / domain.ways / t.cores)
        for t, own in zip(tenants, ways, strict=True)
    ]

    def at(latency: float) -> list[tuple[float, float]]:
        found = []
        for (appetite, _, _), missed in zip(tenants, misses, strict=True):
            time = 1 - appetite.waiting + appetite.waiting * missed * latency
            found.append((time, appetite.bandwidth * missed / time))
        return found

    low, high = 1.0, 1024.0
    for _ in range(24):
        middle = math.sqrt(low * high)
        moved = sum(t.cores * rate for t, (_, rate) in zip(tenants, at(middle), strict=True))
        use = moved / domain.bandwidth
        low, high = (
            (middle, high) if use > 1 or middle < 1 + _FULL_LATENCY * use**2 else (low, middle)
        )
    return at(high)


class Memory:
    def __init__(self, nodes: Sequence[NodeSpec]) -> None:
        self._domains = {node.name: node.caches[0] for node in nodes if node.caches}
        self._largest = max(nodes, key=lambda node: (bool(node.caches), len(node.cpus)))
        self._jobs: dict[str, tuple[Job, Appetite, Counter[str]]] = {}
        self._on: defaultdict[str, list[str]] = defaultdict(list)
        self._times: dict[tuple[str, str], float] = {}
        self._changed: set[str] = set()

    def join(self, job: Job, appetite: Appetite) -> None:
        cores: Counter[str] = Counter()
        for task in job.attempts[-1].tasks:
            if task.allocation.node in self._domains:
                cores[task.allocation.node] += len(task.allocation.cpu_slots)
        if cores:
            self._jobs[job.id] = (job, appetite, cores)
            for node in cores:
                self._on[node].append(job.id)
            self.touch(job.id)

    def touch(self, job_id: str) -> None:
        self._changed.update(self._jobs[job_id][2])

    def leave(self, job_id: str) -> None:
        if job_id in self._jobs:
            self.touch(job_id)
            for node in self._jobs.pop(job_id)[2]:
                self._on[node].remove(job_id)
                self._times.pop((job_id, node), None)

    def _tenant(self, job_id: str, node: str) -> Tenant:
        job, appetite, cores = self._jobs[job_id]
        held = (t.allocation for t in job.attempts[-1].tasks if t.allocation.node == node)
        return Tenant(appetite, cores[node], sum(s.ways for each in held for s in each.caches))

    def _sampled(self, job_id: str) -> list[CachePoint]:
        """The points that profiling would sample on the job's first node."""
        job, appetite, cores = self._jobs[job_id]
        domain = self._domains[node := job.attempts[-1].tasks[0].allocation.node]
        tenant, points = Tenant(appetite, cores[node]), []
        for ways in domain.sampled_ways():
            ((time, rate),) = contend(domain, [tenant], [ways])
            speed = 1 / (time * _spreading(appetite, len(cores)))
            points.append(CachePoint(ways * domain.mib / domain.ways / tenant.cores, speed, rate))
        return points

    def profile(self, job_id: str) -> CacheProfile:
        draws = random.Random(job_id)
        noisy = [p._replace(speed=p.speed * draws.gauss(1, _NOISE)) for p in self._sampled(job_id)]
        points, noise = condense(noisy)
        return CacheProfile(points, noise=noise)

    def take_changes(self) -> Mapping[str, float]:
        """The changed slowdowns by job, relative to its time when compact and alone."""
        touched: dict[str, None] = {}
        for node in sorted(self._changed):
            tenants = [self._tenant(job_id, node) for job_id in self._on[node]]
            results = contend(self._domains[node], tenants, _divide(self._domains[node], tenants))
            for job_id, (time, _) in zip(self._on[node], results, strict=True):
                self._times[job_id, node], touched[job_id] = time, None
        self._changed.clear()
        return {job_id: self._time(job_id) / self._alone(job_id) for job_id in touched}

    def _time(self, job_id: str) -> float:
        job, appetite, cores = self._jobs[job_id]
        if job.attempts[-1].tasks[0].allocation.trial:
            return 1 / fmean(point.speed for point in self._sampled(job_id))
        return max(self._times[job_id, node] for node in cores) * _spreading(appetite, len(cores))

    def _alone(self, job_id: str) -> float:
        _, appetite, cores = self._jobs[job_id]
        nodes, domain = math.ceil(cores.total() / len(self._largest.cpus)), self._largest.caches[0]
        tenant = Tenant(appetite, math.ceil(cores.total() / nodes))
        return contend(domain, [tenant], [domain.ways])[0][0] * _spreading(appetite, nodes)


def _spreading(appetite: Appetite, nodes: int) -> float:
    return 1 + appetite.spread_cost * math.log2(nodes)
