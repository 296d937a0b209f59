"""What users' jobs use of what they have booked, summed over the nodes' readings."""

from collections import defaultdict

from mlsched.model.job import Job, Task, Usage
from mlsched.model.node import Node
from mlsched.model.shares import DAY_SECONDS

#: A longer gap between two readings is time in which nothing was measured.
_LONGEST_SECONDS = 30.0


class Meter:
    def __init__(self) -> None:
        #: By user and kind, such as `gpu_mem_used`: the amount times the seconds.
        self._sums: defaultdict[str, defaultdict[str, float]] = defaultdict(
            lambda: defaultdict(float)
        )

    def add(self, job: Job, task: Task, usage: Usage, node: Node, seconds: float) -> None:
        held = task.allocation
        if not (held.cpu_slots and 0 < seconds <= _LONGEST_SECONDS):
            return
        sums = self._sums[job.user]
        sums["cpu_booked"] += len(held.cpu_slots) * seconds
        sums["cpu_used"] += usage.cpu_percent / 100 * seconds
        if job.spec.mem_mib:
            sums["mem_booked"] += job.spec.mem_mib * seconds
            sums["mem_used"] += usage.mem_mib * seconds
        for gpu in map(node.spec.gpus.__getitem__, held.gpu_slots):
            if (reading := node.reading.gpus.get(gpu.uuid)) and reading.percent is not None:
                sums["gpu_booked"] += seconds
                sums["gpu_used"] += reading.percent / 100 * seconds
            if gpu.mem_mib:
                sums["gpu_mem_booked"] += (held.gpu_mem_mib or gpu.mem_mib) * seconds
                sums["gpu_mem_used"] += usage.gpu_mem_mib.get(gpu.uuid, 0) * seconds
        if job.attempts[-1].idle_since and held.gpu_slots:
            sums["idle_gpus"] += len(held.gpu_slots) * job.attempts[-1].gpu_weight * seconds

    def take(self, now: float) -> dict[tuple[int, str, str], float]:
        """All that was added since the last call, by day, user and kind."""
        day, sums = int(now // DAY_SECONDS), self._sums
        taken = {(day, u, kind): round(n, 3) for u in sums for kind, n in sums[u].items() if n}
        sums.clear()
        return taken
