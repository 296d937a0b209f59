"""Choosing the running jobs that give way to waiting ones."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import islice, takewhile

from mlsched.core import placing
from mlsched.core.fit import barrier
from mlsched.core.placing import Admits, Placement
from mlsched.core.room import Room
from mlsched.core.view import View
from mlsched.model.job import Allocation, Job
from mlsched.model.plan import Wait
from mlsched.policies.order import Order

#: Given a running job, one that is ahead of it, and whether that one is owed its reserved place.
GivesWay = Callable[[Job, Job, bool], bool]
#: A round with a focus tries the nodes of so many jobs, from among so many of the weakest.
_SEEDS, _SEARCHED = 8, 1000


def always(running: Job, waiting: Job, owed: bool) -> bool:
    return True


class Clearance:
    """Keeps the room as it will be once those who are stopping, and a round's victims, are gone."""

    def __init__(
        self,
        view: View,
        room: Room,
        placement: Placement,
        order: Order,
        gives_way: GivesWay | None,
        leaving: list[Job],
    ) -> None:
        self._view, self._present, self._placement = view, room, placement
        self._order, self._gives_way = order, gives_way
        self._leaving = leaving
        self._stale = view.stale_tasks()
        self._future: Room | None = None
        # The running jobs, weakest first, as far as they have been needed; their ranks; and the
        # GPUs of the first so many.
        self._unseen = order.weakest() if gives_way else iter(())
        self._gone = gone = {job.id for job in leaving}
        if gone:
            self._unseen = (job for job in self._unseen if job.id not in gone)
        self._weakest: list[Job] = []
        self._ranks: list[float] = []
        self._gpus_of_weakest = [0]
        self._claims: list[tuple[Job, tuple[Allocation, ...], Admits | None]] = []
        self._known_seeds: dict[object, list[Job]] = {}
        self.evicted: dict[str, Job] = {}
        #: Victims whose own turn in the order has not come yet.
        self._pending: list[Job] = []

    def follow(self, job: Job, allocations: Sequence[Allocation]) -> None:
        """Note a job that starts now."""
        if self._future:
            placing.book(job, allocations, self._future)

    def might_help(self, job: Job) -> bool:
        """Whether anyone is leaving, or is behind the job."""
        return bool(self._leaving or self._stale or self.evicted) or self._is_ahead_of_any(job)

    def _is_ahead_of_any(self, job: Job) -> bool:
        weakest = self._nth_weakest(0)
        return weakest is not None and self._order.rank(weakest) < self._order.rank(job)

    def claim(self, job: Job, owed: bool = False, admits: Admits | None = None) -> Wait | None:
        is_changing = self._leaving or self._stale or self.evicted
        idle_gpus = (self._room() if is_changing else self._present).idle_gpus
        lacking = placing.idle_gpus_needed(job.spec) - idle_gpus
        if self._view.focus is None:
            candidates = self._all_that_give_way(job, owed, lacking)
        else:
            candidates = self._some_that_give_way(job, owed)
        if not (candidates or is_changing) or lacking > sum(c.spec.total_gpus for c in candidates):
            return None
        if not (allocations := self._clear(job, candidates, admits)):
            return None
        # On top of those who leave, so that no later job takes the part that is free now.
        placing.book(job, allocations, self._present)
        self._claims.append((job, allocations, admits))
        self._order.note(job, 1)
        nodes = dict.fromkeys(allocation.node for allocation in allocations)
        replaces = sorted(
            other.id
            for other in (*self._leaving, *self.evicted.values())
            if any(task.allocation.node in nodes for task in other.attempts[-1].tasks)
        )
        return Wait(job.id, node=", ".join(nodes), replaces=tuple(replaces) or ("a stale attempt",))

    def claimed_by(self, job: Job) -> tuple[Allocation, ...]:
        return next(place for other, place, _ in reversed(self._claims) if other.id == job.id)

    def nodes_being_cleared(self) -> set[str]:
        tasks = (task for job in self._leaving for task in job.attempts[-1].tasks)
        return {task.allocation.node for task in tasks if task.outcome is None} | {
            node for _, node in self._stale
        }

    def reconsider(self, rank: float) -> None:
        """Give the victims that are ahead of `rank` their turn: to stay after all, or to move."""
        while self._pending and self._future:
            job = max(self._pending, key=self._order.rank)
            if self._order.rank(job) < rank:
                return
            self._pending = [other for other in self._pending if other is not job]
            if placing.can_stay(job, self._future):
                placing.reinstate(job, self._future)
            elif not self._rearrange_around(job, self._future):
                self.claim(job)
                continue
            del self.evicted[job.id]
            self._order.note(job, 1)

    def _rearrange_around(self, job: Job, future: Room) -> bool:
        """Let a victim stay, if those who claimed its devices fit on others."""
        if not placing.might_fit(job.spec, future):
            return False
        trial, moved = future.copy(), []
        for other, allocations, _ in self._claims:
            placing.unbook(other, allocations, trial)
        if not placing.can_stay(job, trial):
            return False
        placing.reinstate(job, trial)
        for other, _, admits in self._claims:
            if not (found := placing.place(other, trial, self._placement, admits)):
                return False
            moved.append((other, found, admits))
        for (other, before, _), (_, after, _) in zip(self._claims, moved, strict=True):
            placing.unbook(other, before, self._present)
            placing.book(other, after, self._present)
        self._future, self._claims = trial, moved
        return True

    def _all_that_give_way(self, job: Job, owed: bool, lacking_gpus: int) -> list[Job]:
        behind = self._count_behind(job)
        if not self._gives_way or lacking_gpus > self._gpus_of_weakest[behind]:
            return []
        gives_way, evicted = self._gives_way, self.evicted
        return [
            o for o in self._weakest[:behind] if gives_way(o, job, owed) and o.id not in evicted
        ]

    def _some_that_give_way(self, job: Job, owed: bool) -> list[Job]:
        """Node by node: on those of the weakest jobs, where enough would go to hold a task."""
        if not ((gives_way := self._gives_way) and self._is_ahead_of_any(job)):
            return []
        view, spec, rank_of = self._view, job.spec, self._order.rank
        rank, gone = rank_of(job), self._gone.union(self.evicted) if self.evicted else self._gone

        def would_go(other: Job) -> bool:
            could_go = other.spec.preemptible and not other.lane and other.id not in gone
            return (
                could_go
                and rank_of(other) < rank
                and gives_way(other, job, owed)
                and view.may_preempt(other)
            )

        found: dict[str, Job] = {}
        tried, unmoved, roomy = set[str](), set[str](), 0
        for seed in self._seeds(job):
            if seed.user in unmoved or seed.id in gone:
                continue
            if not would_go(seed):
                if not owed and view.may_preempt(seed):
                    unmoved.add(seed.user)  # its owner's next jobs are stronger still
                continue
            for node in {task.allocation.node for task in seed.attempts[-1].tasks} - tried:
                tried.add(node)
                if node not in self._present or barrier(job, ledger := self._present[node]):
                    continue
                gpus, cores = self._room()[node].spare()
                going = {k: o for k, o in view.holders(ledger).items() if o and would_go(o)}
                gpus += sum(len(ledger.holdings[key].gpu_slots) for key in going)
                cores += sum(len(ledger.holdings[key].cpu_slots) for key in going)
                if gpus >= spec.gpus and cores >= (spec.cpus or 1):
                    found |= {other.id: other for other in sorted(going.values(), key=rank_of)}
                    roomy += 1
            if roomy > spec.task_count:
                break
        return list(found.values())

    def _seeds(self, job: Job) -> list[Job]:
        """The weakest that may be preempted and hold what the job needs; and its owner's own."""
        spec, view = job.spec, self._view

        def is_of_use(other: Job) -> bool:
            if (spec.gpus and not other.spec.gpus) or not view.may_preempt(other):
                return False
            nodes = (task.allocation.node for task in other.attempts[-1].tasks)
            return not is_choosy or any(
                node in self._present and not barrier(job, self._present[node]) for node in nodes
            )

        is_choosy = spec.require or job.storage or not all(self._present.access(job.user))
        count = _SEEDS + spec.task_count
        case = job.lane if is_choosy else (bool(spec.gpus), count)
        if (known := self._known_seeds.get(case)) is None:
            weakest = takewhile(bool, map(self._nth_weakest, range(_SEARCHED)))
            known = self._known_seeds[case] = list(
                islice(filter(is_of_use, filter(None, weakest)), count)
            )
        own = islice(view.weakest(job.user), count if self._order.by_user else 0)
        return [*known, *own]

    def _nth_weakest(self, n: int) -> Job | None:
        while len(self._weakest) <= n and self._see_next():
            pass
        return self._weakest[n] if n < len(self._weakest) else None

    def _see_next(self) -> bool:
        if (other := next(self._unseen, None)) is not None:
            self._weakest.append(other)
            self._gpus_of_weakest.append(self._gpus_of_weakest[-1] + other.spec.total_gpus)
            self._ranks.append(self._order.rank(other))
        return other is not None

    def _count_behind(self, job: Job) -> int:
        """How many of the running jobs it is ahead of."""
        rank, ranks = self._order.rank(job), self._ranks
        while not (ranks and ranks[-1] >= rank) and self._see_next():
            pass
        return bisect_left(ranks, rank)

    def _room(self) -> Room:
        if self._future is None:
            self._future = self._present.copy()
            for job in self._leaving:
                placing.vacate(job, self._future)
            for key, node in self._stale:
                self._future.release(key, node)
        return self._future

    def _clear(
        self, job: Job, candidates: list[Job], admits: Admits | None
    ) -> tuple[Allocation, ...] | None:
        """Evict the weakest until the job fits, and then spare whoever can stay."""
        room, victims = self._room(), list[Job]()
        allowed = filter(self._view.may_preempt, candidates)
        while not (allocations := placing.place(job, room, self._placement, admits)):
            if (victim := next(allowed, None)) is None:
                for victim in victims:
                    placing.reinstate(victim, room)
                return None
            placing.vacate(victim, room)
            victims.append(victim)
        for victim in reversed(victims):
            if placing.can_stay(victim, room):
                placing.reinstate(victim, room)
                continue
            if (
                victim is not victims[-1]
                and placing.idle_gpus_needed(victim.spec) <= room.idle_gpus
            ):
                placing.unbook(job, allocations, room)
                placing.reinstate(victim, room)
                if narrower := placing.place(job, room, self._placement, admits):
                    allocations = narrower
                    continue
                placing.vacate(victim, room)
                placing.book(job, allocations, room)
            self.evicted[victim.id] = victim
            self._pending.append(victim)
            self._order.note(victim, -1)
        return allocations
