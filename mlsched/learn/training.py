"""One run of training: imitation, iterations of reinforcement, and a verdict on held-out jobs."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch

from mlsched.errors import BadInput
from mlsched.learn import weights
from mlsched.learn.candidate import Score
from mlsched.learn.dl2 import Dl2Learner
from mlsched.learn.episodes import EpisodeSource, Part, mean_score, read_once
from mlsched.learn.mlf_rl import MlfRlLearner
from mlsched.learn.networks import Learner, under
from mlsched.learn.policies import FEATURE_VERSION
from mlsched.learn.policies.model import TrainedModel
from mlsched.learn.rollout_workers import RolloutWorkers
from mlsched.registry import POLICIES

LEARNERS: dict[str, Callable[[], Learner]] = {"mlf-rl": MlfRlLearner, "dl2": Dl2Learner}
_EPISODES = {"validation": 8, "held-out": 8}
#: How often, in a run, the weights are tried on the validation episodes.
_VALIDATIONS = 8


def usual_teacher(kind: str, wished: str = "") -> str:
    """`wished` if that policy can teach this kind of model, or else the default teacher."""
    is_heuristic = wished in POLICIES and not POLICIES[wished].model_kind
    if is_heuristic and (kind != "dl2" or POLICIES[wished].sizes):
        return wished
    return "drf" if kind == "dl2" else "mlf-h"


class CurvePoint(NamedTuple):
    """A point on the learning curve. Iteration 0 is before any reinforcement."""

    iteration: int
    avg_jct: float
    deadline_ratio: float | None


@dataclass
class Training:
    kind: str
    source: EpisodeSource
    teacher: str
    iterations: int
    #: Weights to continue from, instead of imitating the teacher.
    start: TrainedModel | None = None
    #: Where the run is kept after each iteration.
    checkpoint: Path | None = None

    def __post_init__(self) -> None:
        jobs = self.source.setup("validation", 0, "auto").jobs
        if self.source.trace:
            jobs = read_once(self.source.trace, self.source.profiles).jobs
        if self.kind == "dl2" and not any(job.spec.is_resizable for job in jobs):
            raise BadInput("dl2 has nothing to learn from these jobs: none allows a range of sizes")
        torch.set_num_threads(1)
        torch.manual_seed(self.source.seed)
        self._learner = LEARNERS[self.kind]()
        self.curve: list[CurvePoint] = []
        self.done = -1
        #: The weights at the start, and those that did best on the validation episodes.
        self.first = self.best = self._learner.model()
        self._workers = RolloutWorkers()

    def close(self) -> None:
        self._workers.close()

    def score(self, part: Part, policy: str, model: TrainedModel | None = None) -> Score:
        numbers = range(self.source.count(part, _EPISODES[part]))
        return mean_score(
            self._workers.map(partial(self.source.score, part, policy=policy, agent=model), numbers)
        )

    def run(self, progress: Callable[[int], None] = lambda done: None) -> None:
        learner, every = self._learner, max(1, self.iterations // _VALIDATIONS)
        for iteration in range(self.done + 1, self.iterations + 1):
            torch.manual_seed(hash((self.source.seed, iteration)))
            if iteration:
                numbers = range(iteration * 100, iteration * 100 + learner.episodes)
                learner.slow_down(iteration / self.iterations)
                learner.improve(self._gather(learner.play, numbers, learner.model()))
            elif self.start:
                learner.start_from(self.start)
            else:
                numbers = range(learner.demonstrations)
                learner.imitate(self._gather(learner.demonstrate, numbers, self.teacher))
            if iteration % every == 0 or iteration == self.iterations:
                self._validate(iteration)
            self.done = iteration
            self._save()
            progress(iteration)

    def _gather(
        self, run: Callable[..., object], numbers: Iterable[int], who: object
    ) -> list[object]:
        return self._workers.map(partial(run, self.source), numbers, repeat(who))

    def _validate(self, iteration: int) -> None:
        model = self._learner.model()
        point = CurvePoint(iteration, *self.score("validation", self.kind, model)[:2])
        if not self.curve:
            self.first = model
        self.curve.append(point)
        punctual = (
            p for p in self.curve if (p.deadline_ratio or 0) >= (self.curve[0].deadline_ratio or 0)
        )
        if point is min(punctual, key=lambda each: each.avg_jct):
            self.best = model

    @cached_property
    def _identity(self) -> str:
        trace = self.source.trace and hashlib.sha256(self.source.trace.read_bytes()).hexdigest()
        start = self.start and self.start.label
        return repr((FEATURE_VERSION, self.kind, self.teacher, self.source, trace, start))

    def _save(self) -> None:
        if self.checkpoint is None:
            return
        state = self._learner.state()
        for name, model in (("first", self.first), ("best", self.best)):
            state |= {f"{name}/{key}": torch.tensor(each) for key, each in model.tensors.items()}
        about = {"run": self._identity, "progress": json.dumps([self.done, self.curve])}
        draft = self.checkpoint.with_name(f".{self.checkpoint.name}")
        draft.write_bytes(safetensors.torch.save({n: t.clone() for n, t in state.items()}, about))
        draft.replace(self.checkpoint)

    def resume(self) -> None:
        assert self.checkpoint
        try:
            data = self.checkpoint.read_bytes()
            state, about = safetensors.torch.load(data), weights.describe(data)
            if about["run"] != self._identity:
                raise ValueError("it is of a run with other options or jobs")
            self._learner.restore(state)
            self.done, points = json.loads(about["progress"])
            self.first, self.best = (
                TrainedModel(
                    self.kind, {key: each.numpy() for key, each in under(name, state).items()}
                )
                for name in ("first", "best")
            )
        except Exception as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise BadInput(f"cannot resume from {self.checkpoint}: {cause}") from None
        self.curve = [CurvePoint(*point) for point in points]
