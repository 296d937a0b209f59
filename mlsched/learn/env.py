"""The learned policies' choices as a Gymnasium environment, for a learner of your own."""

import os
import threading
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from mlsched.errors import BadInput
from mlsched.learn.episodes import EpisodeSource
from mlsched.learn.policies import sizing_state, tasks
from mlsched.learn.policies.agent import WINDOW, Agent, Choice
from mlsched.learn.policies.model import CLIP
from mlsched.learn.rewards import Reward
from mlsched.registry import POLICIES, known_name
from mlsched.sim.engine import Simulation

__all__ = ["SchedulingEnv"]

Observation = dict[str, Any]
_FEATURES = {
    "mlf-rl": tasks.FEATURES,
    "dl2": {"size": (*sizing_state.FEATURES, *sizing_state.STEPS)},
}


class _Abandoned(BaseException):
    """Ends an episode. It is no Exception, which the scheduler would take for a policy fault."""


class _Caller(Agent):
    """Passes each choice from the simulator's thread to the caller, and waits for the answer."""

    def __init__(self) -> None:
        #: None is the end of the episode, in both directions.
        self.questions: SimpleQueue[Choice | Exception | None] = SimpleQueue()
        self.answers: SimpleQueue[int | None] = SimpleQueue()

    def choose(self, choice: Choice) -> int:
        self.questions.put(choice)
        if (answer := self.answers.get()) is None:
            raise _Abandoned
        return answer

    def run(self, simulation: Simulation) -> None:
        try:
            with suppress(_Abandoned):
                simulation.run()
            self.questions.put(None)
        except Exception as error:
            self.questions.put(error)


class SchedulingEnv(gymnasium.Env[Observation, int]):
    """A step is one choice among up to 256 candidates. See docs/policies/learning.md."""

    def __init__(
        self,
        policy: str = "mlf-rl",
        *,
        trace: str | os.PathLike[str] | None = None,
        cluster: str | None = None,
        jobs: int | None = None,
        profiles: str | os.PathLike[str] | None = None,
    ) -> None:
        self._policy = known_name(policy, ("mlf-rl", "mlfs", "dl2"), "learned policy")
        #: The names of the features, by kind of choice, in the order of the observation's `kind`.
        self.features = _FEATURES[POLICIES[self._policy].model_kind or ""]
        self._source = EpisodeSource(
            None if trace else "dl2" if self._policy == "dl2" else "mlfs",
            Path(trace) if trace else None,
            cluster,
            jobs,
            Path(profiles) if profiles else None,
        )
        self._width = max(map(len, self.features.values()))
        self.action_space = spaces.Discrete(WINDOW)  # type: ignore[assignment]
        self.observation_space = spaces.Dict(
            candidates=spaces.Box(-CLIP, CLIP, (WINDOW, self._width), np.float32),
            action_mask=spaces.MultiBinary(WINDOW),
            kind=spaces.Discrete(len(self.features)),
        )
        self._caller = _Caller()
        self._thread: threading.Thread | None = None
        self._choice: Choice | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.close()
        self._caller, number = _Caller(), int(self.np_random.integers(2**62))
        setup = self._source.setup("training", number, self._policy, self._caller)
        self._simulation = simulation = Simulation(setup)
        self._reward = Reward(simulation)
        self._counted, self._banked, self._paid = 0, 0.0, 0.0
        self._thread = threading.Thread(target=self._caller.run, args=(simulation,), daemon=True)
        self._thread.start()
        observation = self._observe()
        if self._choice is None:
            raise BadInput(f"these jobs leave {self._policy} nothing to choose")
        return observation, {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if self._choice is None:
            raise gymnasium.error.ResetNeeded("call reset to start an episode")
        legal = 0 <= action < len(self._choice.rows)
        self._caller.answers.put(int(action) if legal else 0)
        observation = self._observe()
        earned = self._earned()
        reward, self._paid = earned - self._paid, earned
        info: dict[str, Any] = {"masked": not legal}
        if self._choice is None:
            info["result"] = self._simulation.result.summary()
        return observation, reward, self._choice is None, False, info

    def close(self) -> None:
        if self._thread:
            self._caller.answers.put(None)
            self._thread.join()
        self._thread = self._choice = None

    def _observe(self) -> Observation:
        self._choice, question = None, self._caller.questions.get()
        if isinstance(question, Exception):
            raise question
        candidates, mask = np.zeros((WINDOW, self._width), np.float32), np.zeros(WINDOW, np.int8)
        if question:
            count, width = question.rows.shape
            candidates[:count, :width], mask[:count] = question.rows.clip(-CLIP, CLIP), 1
        self._choice, kind = question, list(self.features).index(question.kind) if question else 0
        return {"candidates": candidates, "action_mask": mask, "kind": np.int64(kind)}

    def _earned(self) -> float:
        """The total reward of the episode so far."""
        simulation, reward = self._simulation, self._reward
        finished, now = simulation.result.jobs, simulation.now
        if self._policy == "dl2":
            return len(finished) + sum(each.share_done(now) for each in simulation.underway())
        news, self._counted = finished[self._counted :], len(finished)
        self._banked += sum(reward.for_time(job.jct) + reward.at_end(job) for job in news)
        ages = sum(now - each.traced.submitted_at for each in simulation.underway())
        return self._banked + reward.for_time(ages)
