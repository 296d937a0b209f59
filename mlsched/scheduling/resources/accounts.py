"""What each user has allocated, and their fair-share usage."""

import math
from collections.abc import Collection, Iterable

from mlsched.model.job import Allocation, Job
from mlsched.model.node import NodeSpec
from mlsched.model.shares import Amount, FairShares, FairShareUsage, Quota, allowance
from mlsched.scheduling.resources.gpu_types import GpuTypes
from mlsched.scheduling.resources.node_info import NodeInfo

_NOTHING = Amount()
#: Usage that has decayed below this is forgotten.
_FADED = 1e-9


def gpu_share(allocation: Allocation, node_info: NodeInfo) -> float:
    """The GPUs that an allocation counts as. A shared GPU counts by the memory booked."""
    if not allocation.gpu_mem_mib:
        return len(allocation.gpu_slots)
    sizes = (node_info.node.spec.gpus[slot].mem_mib for slot in allocation.gpu_slots)
    return sum(min(1.0, allocation.gpu_mem_mib / (size or 1)) for size in sizes)


def gpu_weight(allocation: Allocation, node: NodeSpec, gpu_types: GpuTypes) -> float:
    """The sum of the weights of the GPUs that an allocation touches."""
    kinds = (
        gpu_types.get(name) for s in allocation.gpu_slots for name in node.gpu_types[s : s + 1]
    )
    return sum(kind.weight for kind in kinds if kind)


def memory_excess(allocation: Allocation, node: NodeSpec) -> int:
    """The cores that an allocation's memory counts as, beyond the cores that it has."""
    return max(0, node.cores_for_memory(allocation.mem_mib) - len(allocation.cpu_slots))


def allocated(job: Job) -> Amount:
    return Amount(job.attempts[-1].gpus, job.attempts[-1].cores, 1)


class Accounts:
    def __init__(self, fair_shares: FairShares, half_life_seconds: float) -> None:
        self.fair_shares = fair_shares
        self._mean_life = half_life_seconds / math.log(2)
        self.held: dict[str, Amount] = {}
        #: For quotas, which count a shared GPU as a whole one.
        self._gpus_touched: dict[str, float] = {}
        #: The cluster's GPUs and cores, and the users left waiting, as of the last pass.
        self.capacity = (0, 0)
        self.mean_gpu_weight = 1.0
        self.waiting: Collection[str] = ()
        #: Shorter intervals are merged into the next, since each advance visits all users.
        self.min_interval_seconds = 0.0

    def add(self, job: Job, sign: int) -> None:
        """Add the job's latest attempt to its owner's allocation, or with -1 remove it."""
        user, counted = job.user, allocated(job).plus(Amount(cpus=job.attempts[-1].memory_excess))
        self.held[user] = self.held.get(user, _NOTHING).plus(counted, sign)
        touched = job.spec.total_gpus * job.attempts[-1].gpu_weight
        self._gpus_touched[user] = self._gpus_touched.get(user, 0) + sign * touched
        if not self.held[user].jobs:
            del self.held[user], self._gpus_touched[user]

    def allowances(self, quotas: Iterable[tuple[str, Quota]]) -> dict[str, Amount]:
        """What each of these users may still take."""
        return {
            user: allowance(
                quota, self.held.get(user, _NOTHING)._replace(gpus=self._gpus_touched.get(user, 0))
            )
            for user, quota in quotas
        }

    def share(self, amount: Amount) -> float:
        """The dominant share: of the cluster's GPUs or of its cores, whichever is larger."""
        gpus, cores = self.capacity[0] * self.mean_gpu_weight, self.capacity[1]
        of_gpus, of_cores = gpus and amount.gpus / gpus, cores and amount.cpus / cores
        return of_gpus if of_gpus > of_cores else of_cores

    def advance(self, now: float) -> None:
        """Account for the time up to now. It must come before each change to what is held."""
        users, seconds = self.fair_shares.users, now - self.fair_shares.at
        if seconds <= self.min_interval_seconds or not self._mean_life:
            return
        is_first, self.fair_shares.at = not self.fair_shares.at and not users, now
        faded = 0.0 if is_first else -math.expm1(-seconds / self._mean_life)
        shares = {user: self.share(held) for user, held in self.held.items()}
        waiting = self.waiting
        # While nobody waits, hardware is free. Nor does anyone gain credit by staying away.
        equal = sum(shares.get(user, 0) for user in waiting) / len(waiting) if waiting else math.inf
        for user in {*users, *shares, *waiting}:
            usage, share = users.get(user) or FairShareUsage(), shares.get(user, 0.0)
            excess = share - equal if user in waiting else max(0.0, share - equal)
            usage.excess += faded * (excess * self._mean_life - usage.excess)
            usage.use += faded * (share - usage.use)
            users[user] = usage
            if usage.use + abs(usage.excess) < _FADED:
                del users[user]
