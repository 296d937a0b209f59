"""Learning DL2: imitation, and then an actor and a critic, from a replay buffer.

The reward is -1 for each hour that a job is unfinished, so a return is the completion time to come.
The critic learns that return, and how fast a job progresses at a size. The value of an allocation
is the rise in the return that its progress brings. The actor replays past rounds, samples several
allocations in each, and follows the policy gradient of each one's advantage over the others. As it
samples with its present weights, old rounds need no correction for being off-policy.

The paper rewards the share of its epochs that each job trains. Where lengths differ a hundredfold,
as in its own workload, that starves the long jobs which make up most of the mean.
"""

from collections import deque
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from mlsched.learn import size_episodes
from mlsched.learn.allocations import Rounds, log_chances
from mlsched.learn.networks import Learner, Scorer, under
from mlsched.learn.policies.sizing_state import FEATURES
from mlsched.learn.size_episodes import ABOUT_A_JOB, WINDOW, Experience, Lesson, Round

#: From the paper: the size of the critic's replay buffer, and of a minibatch.
_REPLAY, _BATCH = 8192, 256
_IMITATION_STEPS, _IMITATION_RATE, _LESSONS_IN_A_STEP = 500, 0.005, 4
_CRITIC_STEPS, _ACTOR_STEPS = 100, 60
_ROUNDS_KEPT, _ROUNDS_IN_A_STEP, _SAMPLES = 128, 8, 16
_ENTROPY_WEIGHT = 0.01
#: The power of its priority by which a job's reward counts, so that urgency and waiting do.
_BY_PRIORITY = 0.3
#: For exploration, an untried size counts as this many deviations faster, if a restart is cheap.
_OPTIMISM = 0.5
_SPEEDUP, _DOUBT, _WORK, _WEIGHT, _RESTART = map(
    FEATURES.index, ("speed-up", "doubt", "work", "weight", "restart's share")
)


class Dl2Learner(Learner):
    kind, demonstrations, episodes = "dl2", 4, 4
    demonstrate = staticmethod(size_episodes.demonstrate)
    play = staticmethod(size_episodes.play)

    def __init__(self) -> None:
        super().__init__(
            rate=0.005, pace=Scorer(len(FEATURES), 1), critic=Scorer(len(ABOUT_A_JOB) - 1, 2)
        )
        self._rounds: deque[Round] = deque(maxlen=_ROUNDS_KEPT)
        self._paces = torch.empty(0, len(FEATURES) + 1)
        self._returns = torch.empty(0, WINDOW, len(ABOUT_A_JOB) + 2)

    def imitate(self, demonstrations: list[list[Lesson]]) -> None:
        lessons = [tuple(map(torch.from_numpy, each)) for part in demonstrations for each in part]
        optimizer = torch.optim.Adam(self.networks.parameters(), _IMITATION_RATE)
        for _ in range(_IMITATION_STEPS if lessons else 0):
            losses = []
            for index in torch.randint(len(lessons), (_LESSONS_IN_A_STEP,)):
                rows, at, legal, taken = lessons[index]
                chances = log_chances(self.networks["actor"](rows[at]), legal)
                losses.append(functional.nll_loss(chances, taken))
            self.descend(torch.stack(losses).mean(), optimizer)

    def improve(self, episodes: list[Experience]) -> None:
        for each in episodes:
            self._rounds.extend(each.rounds)
            self._paces = torch.cat([self._paces, torch.from_numpy(each.paces)])[-_REPLAY:]
            self._returns = torch.cat([self._returns, torch.from_numpy(each.returns)])[-_REPLAY:]
        if not (len(self._paces) and len(self._returns) and self._rounds):
            return
        for _ in range(_CRITIC_STEPS):
            self.descend(self._critics_loss())
        for _ in range(_ACTOR_STEPS):
            drawn = torch.randint(len(self._rounds), (_ROUNDS_IN_A_STEP,))
            self.descend(self._actors_loss(Rounds([self._rounds[index] for index in drawn])))

    def _log_pace(self, rows: Tensor) -> Tensor:
        """The share of its remaining work that a job does in an hour at a size."""
        found: Tensor = rows[:, _SPEEDUP] - rows[:, _WORK] + self.networks["pace"](rows)[:, 0] / 4
        return found

    def _log_hours(self, about: Tensor) -> Tensor:
        """Each job's time to its end: a part for its own work, and a part for its rivals'."""
        present, work, thrift, _, load = about.unbind(-1)
        cost = work - thrift
        # A rival delays it by about the lesser of their two amounts of work.
        rivals = (cost[:, None, :] - cost[:, :, None]).sigmoid() * present[:, None, :]
        crowding = (rivals.sum(dim=2) / present.sum(dim=1, keepdim=True) + 1e-3).log() + load
        alone, crowded = self.networks["critic"](about[..., 2:]).unbind(-1)
        return work + torch.logaddexp(alone, crowded + crowding)

    def _critics_loss(self) -> Tensor:
        paces = self._paces[torch.randint(len(self._paces), (_BATCH,))]
        returns = self._returns[torch.randint(len(self._returns), (_BATCH // 4,))]
        # The gamma distribution's likelihood fits the mean, whatever the scale of the job.
        log_pace = self._log_pace(paces[:, :-1])
        of_paces = log_pace + (paces[:, -1] / log_pace.exp()).clamp(max=20)
        is_job = returns[..., 0] > 0
        predicted, real = self._log_hours(returns[..., :-1]), returns[..., -1].clamp(min=1e-4).log()
        return of_paces.mean() + functional.smooth_l1_loss(
            predicted[is_job], real[is_job], beta=0.5
        )

    def _action_values(self, rounds: Rounds) -> Tensor:
        """For each size: the hours that an hour at it takes off its own job and all the others."""
        about = rounds.about.clone().requires_grad_()
        (slopes,) = torch.autograd.grad((about[..., 0] * self._log_hours(about).exp()).sum(), about)
        with torch.no_grad():
            rows, by_work = rounds.rows, slopes[..., 1 + ABOUT_A_JOB.index("work")].flatten()
            hope = _OPTIMISM * rows[:, _DOUBT] * (1 - rows[:, _RESTART])
            weight = _BY_PRIORITY * rows[:, _WEIGHT].clamp(-10, 10)
            worth = by_work[rounds.jobs] * (rounds.jobs >= 0)
            return worth * (self._log_pace(rows) + hope + weight).exp()

    def _actors_loss(self, rounds: Rounds) -> Tensor:
        hopes = rounds.rows[:, _SPEEDUP] + rounds.rows[:, _DOUBT]
        sampled = rounds.sample(self.networks["actor"](rounds.rows), hopes, _SAMPLES)
        values = self._action_values(rounds)[sampled.sizes].sum(dim=2)
        advantages = values - values.mean(dim=1, keepdim=True)
        advantages /= (
            values.std(dim=1, keepdim=True) + 0.01 * values.mean(dim=1, keepdim=True) + 1e-20
        )
        return -(advantages * sampled.log_chance + _ENTROPY_WEIGHT * sampled.entropy).mean()

    def state(self) -> dict[str, Tensor]:
        replay = {
            f"round/{index:05}/{name}": torch.from_numpy(array)
            for index, each in enumerate(self._rounds)
            for name, array in each._asdict().items()
        }
        return super().state() | replay | {"paces": self._paces, "returns": self._returns}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore(state)
        stored = under("round", state)
        for index in sorted({path.partition("/")[0] for path in stored}):
            arrays = {name: each.numpy() for name, each in under(index, stored).items()}
            self._rounds.append(Round(**arrays))
        self._paces, self._returns = state["paces"], state["returns"]
