"""Tuning `auto`: search its settings on a trace's earlier jobs, and judge them on later ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mlsched.errors import BadInput
from mlsched.learn.candidate import FEWEST_JOBS, Candidate, Score
from mlsched.model.settings import KEYS, Settings
from mlsched.scheduling.policies import tuning
from mlsched.scheduling.policies.tuning import CHOICES, Tuning
from mlsched.sim.engine import simulate
from mlsched.sim.setup import prepare
from mlsched.sim.trace import Machine, Trace, TraceJob

#: The share of the jobs, in order of arrival, that the search sees.
SEARCHED_SHARE = 2 / 3
#: The most simulations in one search.
STEPS = 1 + sum(len(values) for values in CHOICES.values())


@dataclass
class AutoSearch:
    trace: Trace
    machines: Sequence[Machine]
    #: What `auto` has been tuned to so far.
    current: Tuning = field(default_factory=dict)
    #: Settings by their fields, in place of the trace's own.
    settings: dict[str, Any] = field(default_factory=dict)
    round_seconds: float = 0.0
    restart_seconds: float = 0.0

    def score(self, jobs: list[TraceJob], tuned: Tuning, policy: str = "auto") -> Score:
        setup = prepare(
            replace(self.trace, jobs=jobs),
            self.machines,
            policy,
            settings=self.settings | {KEYS[key][0]: value for key, value in tuned.items()},
            round_seconds=self.round_seconds,
            restart_seconds=self.restart_seconds,
        )
        return Score.of(simulate(setup).summary())

    def search(self, jobs: list[TraceJob], progress: Callable[[int, Score], None]) -> Tuning:
        """Try each value of each setting once, and keep every change that wins."""
        given = Settings(**self.trace.settings | self.settings)
        keys = [key for key in CHOICES if key in self.current or tuning.is_free(key, given)]
        if not any(job.spec.preemptible for job in jobs):
            keys = [key for key in keys if key != "auto.preempt_margin"]
        best, best_score = self.current, self.score(jobs, self.current)
        trials = [(key, value) for key in keys for value in CHOICES[key]]
        progress(1, best_score)
        for step, (key, value) in enumerate(trials, 2):
            is_new = value != self.current.get(key, getattr(given, KEYS[key][0]))
            if is_new and (score := self.score(jobs, best | {key: value})).beats(best_score):
                best, best_score = best | {key: value}, score
            progress(step, best_score)
        return best

    def run(
        self, incumbent: str = "auto", progress: Callable[[int, Score], None] = lambda *_: None
    ) -> Candidate:
        jobs = sorted(self.trace.jobs, key=lambda job: job.submitted_at)
        if len(jobs) < FEWEST_JOBS:
            raise BadInput(f"there are {len(jobs)} jobs, and training needs {FEWEST_JOBS}")
        split = round(SEARCHED_SHARE * len(jobs))
        found, later = self.search(jobs[:split], progress), jobs[split:]
        old = self.score(later, self.current, incumbent)
        is_same = incumbent == "auto" and found == self.current
        return Candidate(
            "auto", tuning.dump(found), old if is_same else self.score(later, found), old
        )
