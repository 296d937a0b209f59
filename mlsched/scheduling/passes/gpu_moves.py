"""Moving jobs that save and resume to the type of GPU on which they gain the most.

A job moves up to idle cards, trades places with one that gains less, or makes way for a waiting job
that can use no other type. Elastic jobs are left to `resize`, which chooses their types too.
"""

from collections.abc import Iterator
from itertools import islice

from mlsched.model.job import Job
from mlsched.model.plan import Plan
from mlsched.scheduling.elastic.sizes import restart_seconds
from mlsched.scheduling.lifecycle import eviction
from mlsched.scheduling.passes.reservation import could_run
from mlsched.scheduling.predict.gpu_speeds import Estimate, estimates
from mlsched.scheduling.resources import placing
from mlsched.scheduling.resources.capacity import Capacity
from mlsched.scheduling.resources.gpu_types import allowed
from mlsched.scheduling.resources.placing import Placement
from mlsched.scheduling.view import View

#: A move must save this many times what its restarts cost: if both speeds are measured, and if not.
_PAYBACK, _PAYBACK_OF_A_GUESS = 2.0, 10.0
#: A smaller ratio of speeds may be noise. By as much, a guess leans towards the move that tests it.
_NOTABLE = 1.25
#: The most running jobs that one pass considers.
_CONSIDERED = 64


class _Mover:
    def __init__(self, job: Job, view: View) -> None:
        self.job, self.later = job, view.after_saving(job, job.spec.shape)
        self.gpu_type = job.attempts[-1].gpu_type
        self._speeds = estimates(self.later, view.family(job), view.gpu_types)
        self.seconds_left = view.median_seconds(job)
        self.restart_seconds = restart_seconds(view.family(job))

    def gains(self) -> dict[str, Estimate]:
        """Its speed on each other type against the present one, the best first."""
        here = self._speeds.get(self.gpu_type)
        found = {
            name: Estimate(there.speed / here.speed, there.is_measured)
            for name, there in self._speeds.items()
            if here and name != self.gpu_type
        }
        return dict(sorted(found.items(), key=lambda each: -each[1].speed))


def move_between_types(view: View, plan: Plan, placement: Placement) -> Plan:
    if not (view.settings.migration and len(view.gpu_types) > 1):
        return plan
    going = {*plan.preemptions, *plan.suspensions, *plan.resizes}
    jobs = (job for job in view.in_rotation(_CONSIDERED) if job.id not in going)
    if movers := [_Mover(job, view) for job in jobs if _may_move(job, view)]:
        _Moves(view, plan, placement, movers).run()
    return plan


def _may_move(job: Job, view: View) -> bool:
    spec = job.spec
    is_fixed = bool(spec.gpus) and not (spec.is_elastic or spec.mix_gpus or spec.exclusive)
    return is_fixed and view.may_restart(job) and eviction.saves(job)


class _Moves:
    def __init__(self, view: View, plan: Plan, placement: Placement, movers: list[_Mover]) -> None:
        self._view, self._plan, self._placement, self._movers = view, plan, placement, movers
        self._capacity, jobs = view.capacity(), view.unfinished()
        for start in (*plan.starts, *plan.claims):
            placing.book(jobs[start.job], start.allocations, self._capacity)
        started = {start.job for start in (*plan.starts, *plan.claims)}
        heads = islice(view.first_of_each_class(), _CONSIDERED)
        self._waiting = [
            job
            for job in heads
            if job.spec.gpus and job.id not in started and could_run(job, self._capacity)
        ]

    def run(self) -> None:
        view, plan = self._view, self._plan
        if view.stopping() or plan.preemptions or plan.suspensions or plan.resizes or plan.moves:
            return  # the cards that look idle may be meant for those
        wanted = {k.name for job in self._waiting for k in allowed(job.spec, view.gpu_types)}
        for job in self._waiting:
            if not job.attempt and self._make_way(job):
                return
        wishes = [
            (gain, name, mover)
            for mover in self._movers
            for name, gain in mover.gains().items()
            if mover.job.attempts[-1].measured
        ]
        for gain, name, mover in sorted(wishes, key=lambda wish: -wish[0].speed):
            if mover.job.id in plan.moves:
                continue
            if name not in wanted and _repays(gain, mover) and self._try({mover: name}):
                continue
            any(
                self._try({mover: name, other: mover.gpu_type})
                for other in self._trades(mover, name)
            )

    def _trades(self, mover: _Mover, name: str) -> Iterator[_Mover]:
        """The jobs on that type that would lose less in the mover's place than it would gain."""
        up = mover.gains()[name]
        for other in self._movers:
            is_there = other.gpu_type == name and other.job.id not in self._plan.moves
            is_peer = (
                other.job.spec.urgency <= mover.job.spec.urgency and not other.job.spec.deadline_at
            )
            if not (is_there and is_peer and other.job.attempts[-1].measured):
                continue
            if (down := other.gains().get(mover.gpu_type)) is None:
                continue
            hopes = (1.0 if each.is_measured else _NOTABLE for each in (up, down))
            ratio = up.speed * down.speed * next(hopes) * next(hopes)
            seconds = min(mover.seconds_left / up.speed, other.seconds_left)
            payback = _PAYBACK if up.is_measured and down.is_measured else _PAYBACK_OF_A_GUESS
            cost = payback * (mover.restart_seconds + other.restart_seconds)
            if min(ratio, up.speed) > _NOTABLE and (ratio - 1) * seconds > cost:
                yield other

    def _try(self, moves: dict[_Mover, str]) -> bool:
        """Plan these moves, if they all fit."""
        trial = self._capacity.copy()
        for mover in moves:
            placing.vacate(mover.job, trial)
        if not all(self._place(mover, name, trial) for mover, name in moves.items()):
            return False
        self._adopt(moves, trial)
        return True

    def _place(self, mover: _Mover, name: str, capacity: Capacity) -> bool:
        """Book the job on that type, on no more nodes than it has now."""
        found = placing.place(mover.later.on_gpu_type(name), capacity, self._placement)
        now_on = {task.allocation.node for task in mover.job.attempts[-1].tasks}
        return bool(found) and len({each.node for each in found or ()}) <= len(now_on)

    def _adopt(self, moves: dict[_Mover, str], capacity: Capacity) -> None:
        self._capacity = capacity
        for mover, name in moves.items():
            self._plan.preemptions.append(mover.job.id)
            self._plan.moves[mover.job.id] = name

    def _make_way(self, waiting: Job) -> bool:
        """Move jobs to idle cards that the waiting job cannot use, until it fits."""
        usable = {kind.name for kind in allowed(waiting.spec, self._view.gpu_types)}
        trial, moves = self._capacity.copy(), dict[_Mover, str]()
        if placing.place(waiting, trial.copy(), self._placement):
            return False  # something else holds it back
        for mover in (each for each in self._movers if each.gpu_type in usable):
            is_worth_it = mover.seconds_left > _PAYBACK * mover.restart_seconds
            for name in mover.gains() if is_worth_it else ():
                placing.vacate(mover.job, after := trial.copy())
                if name not in usable and self._place(mover, name, after):
                    trial, moves[mover] = after, name
                    break
            if mover in moves and placing.place(waiting, trial, self._placement):
                self._adopt(moves, trial)
                return True
        return False


def _repays(gain: Estimate, mover: _Mover) -> bool:
    payback = _PAYBACK if gain.is_measured else _PAYBACK_OF_A_GUESS
    saved_seconds = mover.seconds_left * (1 - 1 / gain.speed)
    return gain.speed > _NOTABLE and saved_seconds > payback * mover.restart_seconds
