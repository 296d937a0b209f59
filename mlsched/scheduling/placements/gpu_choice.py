"""The order in which a job tries the types of GPU.

It begins with the smallest cards, which leaves the large ones to the jobs that need them. A type
moves ahead where the job is known to be faster, unless queued jobs would gain more from it.
"""

import math
from functools import cached_property
from itertools import islice

from mlsched.model.job import Job
from mlsched.scheduling.predict.gpu_speeds import Estimate, estimates
from mlsched.scheduling.resources.capacity import Capacity
from mlsched.scheduling.resources.gpu_types import LARGER, size_class
from mlsched.scheduling.view import View

#: The gain for which a job may take a larger card, while at least half of them stay idle and after.
_GAIN_IF_PLENTY, _GAIN_IF_SCARCE = 1.1, 1.5
#: How many of the first queued jobs are asked what they would gain.
_RIVALS = 32


def advantage(speeds: dict[str, Estimate], name: str) -> float:
    """The measured speed on this type against the best other; infinite if there is no other."""
    others = [each for other, each in speeds.items() if other != name]
    if name not in speeds or not others:
        return math.inf if name in speeds else 0.0
    measured = [each.speed for each in others if each.is_measured]
    return speeds[name].speed / max(measured) if measured and speeds[name].is_measured else 1.0


class GpuChoice:
    def __init__(self, view: View) -> None:
        self._view = view
        self._known: dict[str, dict[str, Estimate]] = {}

    def _speeds(self, job: Job) -> dict[str, Estimate]:
        if job.id not in self._known:
            self._known[job.id] = estimates(job, self._view.family(job), self._view.gpu_types)
        return self._known[job.id]

    @cached_property
    def _rivals(self) -> list[Job]:
        return [job for _, job in islice(self._view.queued(set()), _RIVALS) if job.spec.gpus]

    def __call__(self, job: Job, capacity: Capacity) -> list[str]:
        speeds, kinds = self._speeds(job), capacity.gpu_types
        if len(speeds) < 2:
            return list(speeds)
        smallest, outgrown = next(iter(speeds)), self._view.family(job).outgrown_mib
        slowest = min((each.speed for each in speeds.values() if each.is_measured), default=None)
        base = speeds[smallest].speed

        def rank(name: str) -> tuple[bool, bool, float]:
            kind, own = kinds[name], speeds[name]
            left = capacity.idle_by_type[name] - job.spec.total_gpus
            is_scarce, is_larger = (
                left < kind.cards / 2,
                size_class(kind) > size_class(kinds[smallest]),
            )
            is_believed = slowest is not None and (own.is_measured or not (is_scarce and is_larger))
            gain = own.speed / base if is_believed else 1.0
            gain /= (_GAIN_IF_SCARCE if is_scarce else _GAIN_IF_PLENTY) if is_larger else 1.0
            is_too_small = 0 < kind.mem_mib < LARGER * outgrown
            return is_too_small, self._is_wanted_more(job, name, left), -gain

        return sorted(speeds, key=rank)

    def _is_wanted_more(self, job: Job, name: str, left: int) -> bool:
        """Whether the queued jobs that gain more from this type would not all fit beside it."""
        own = _GAIN_IF_PLENTY * max(1.0, advantage(self._speeds(job), name))
        keener = (r for r in self._rivals if advantage(self._speeds(r), name) > own)
        return 0 <= left < sum(rival.spec.total_gpus for rival in keener)
