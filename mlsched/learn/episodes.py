"""Where episodes come from: a generated workload, or stretches of a trace."""

import random
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from mlsched.errors import BadInput
from mlsched.learn.candidate import FEWEST_JOBS, Score
from mlsched.learn.policies.agent import Agent
from mlsched.learn.policies.base import with_agent
from mlsched.sim.engine import simulate
from mlsched.sim.machines import choose_machines
from mlsched.sim.readers import read_trace
from mlsched.sim.setup import Setup, prepare
from mlsched.sim.trace import Trace
from mlsched.sim.workloads import dl2, mlfs

#: Episodes are for learning, for picking the best weights, or for the one final evaluation.
Part = Literal["training", "validation", "held-out"]
#: Each part's range of a trace's jobs, in order of arrival.
_SHARES = {"training": (0.0, 0.6), "validation": (0.6, 0.75), "held-out": (0.75, 1.0)}
#: An episode's cluster and jobs: small, so that it is quick, and busy, so that choices matter.
#: For `dl2` that is its paper's testbed.
SCALES = {"mlfs": ("12x4", 200), "dl2": ("13x2", 30)}
_TRACE_JOBS = 300
#: No episode has a seed below this, so those seeds are free for evaluation.
FIRST_SEED = 10**6


@lru_cache(maxsize=1)
def read_once(path: Path, profiles: Path | None) -> Trace:
    trace = read_trace(path, profiles)
    if len(trace.jobs) < FEWEST_JOBS:
        raise BadInput(f"{path} has {len(trace.jobs)} jobs, and training needs {FEWEST_JOBS}")
    return replace(trace, jobs=sorted(trace.jobs, key=lambda job: job.submitted_at))


def mean_score(scores: list[Score]) -> Score:
    ratios = [each.deadline_ratio for each in scores if each.deadline_ratio is not None]
    return Score(fmean(each.avg_jct for each in scores), fmean(ratios) if ratios else None)


@dataclass(frozen=True)
class EpisodeSource:
    workload: str | None = None
    trace: Path | None = None
    cluster: str | None = None
    jobs: int | None = None
    profiles: Path | None = None
    round_seconds: float = 0.0
    restart_seconds: float = 0.0
    settings: dict[str, Any] = field(default_factory=dict)
    seed: int = 0

    def count(self, part: Part, wanted: int) -> int:
        """How many different episodes there are, up to the number wanted."""
        if self.trace is None:
            return wanted
        first, last = _SHARES[part]
        total = len(read_once(self.trace, self.profiles).jobs)
        return min(wanted, max(1, int(total * (last - first)) // (self.jobs or _TRACE_JOBS)))

    def setup(self, part: Part, number: int, policy: str, agent: Agent | None = None) -> Setup:
        draws = random.Random(f"{self.seed} {part} {number}")
        cluster = self.cluster
        if self.trace:
            trace = self._stretch(read_once(self.trace, self.profiles), part, number, draws)
        else:
            usual_cluster, usual_jobs = SCALES[self.workload or "mlfs"]
            cluster, generate = (
                cluster or usual_cluster,
                (dl2 if self.workload == "dl2" else mlfs).generate,
            )
            load = draws.uniform(0.6, 1.4) if part == "training" else 1
            jobs = max(1, round((self.jobs or usual_jobs) * load))
            # Alternate measured and modelled speeds, so that a model cannot memorise one table.
            profiles = self.profiles if number % 2 else None
            trace = generate(jobs, draws.randrange(FIRST_SEED, 2**53), profiles)
        return prepare(
            trace,
            choose_machines(trace, cluster),
            policy,
            settings=self.settings,
            round_seconds=self.round_seconds,
            restart_seconds=self.restart_seconds,
            instance=with_agent(policy, agent),
        )

    def _stretch(self, trace: Trace, part: Part, number: int, draws: random.Random) -> Trace:
        first, last = (round(share * len(trace.jobs)) for share in _SHARES[part])
        length = min(self.jobs or _TRACE_JOBS, last - first)
        start = (
            draws.randint(first, last - length)
            if part == "training"
            else last - (number + 1) * length
        )
        return replace(trace, jobs=trace.jobs[start : start + length], notes=[])

    def score(self, part: Part, number: int, policy: str, agent: Agent | None = None) -> Score:
        summary = simulate(self.setup(part, number, policy, agent)).summary()
        return Score(summary["avg_jct"], summary["deadline_ratio"])
