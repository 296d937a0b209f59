"""Fair share: users take turns by their past use, and priority orders only each user's own jobs.

So no urgency, deadline or reported loss can win anyone more of the cluster.
"""

import math
from bisect import insort
from collections.abc import Iterator
from itertools import takewhile

from mlsched.model.job import Job
from mlsched.model.shares import Amount, FairShareUsage
from mlsched.scheduling.passes.order import Order, by_priority
from mlsched.scheduling.passes.reservation import is_overdue
from mlsched.scheduling.resources.accounts import allocated
from mlsched.scheduling.view import View

#: What a user holds counts as if they kept it for this long. That makes users alternate within one
#: pass, and is too short to bias their shares in the long run.
LOOKAHEAD_SECONDS = 600.0
#: What they hold beyond an equal share counts for this long. So a user who is behind catches up
#: over hours, and does not take the whole cluster with jobs that may keep it for days.
CATCH_UP_SECONDS = 12 * 3600.0
#: Allocations within this factor are left to even out as jobs end. Preempting for less sets off
#: chains in which users' large and small jobs displace each other without end.
_UNEVEN = 2.0
#: The gap in rank between two users. It exceeds any job's priority.
_USER_RANKS = 1e7
#: A job that has held the reservation for this many times `reserve_after` goes before all others.
#: Otherwise its owner's own backfill could keep their turn from ever coming.
_RESERVATIONS = 24
_SLACK = 1e-9
_NOTHING, _NEWCOMER = Amount(), FairShareUsage()


def _amount(job: Job) -> Amount:
    return allocated(job) if job.holds_devices else job.spec.amount


class FairShare:
    """The fair-share order for one pass, which reports each start and eviction to it."""

    def __init__(self, view: View) -> None:
        self._view, self._accounts = view, view.accounts
        self._usages = self._accounts.fair_shares.users
        self._held = dict(self._accounts.held)
        users = {*self._held, *view.waiting_users()}
        self._equal = 1 / (len(users) or 1)
        share = self._accounts.share
        self._shares = {user: share(self._held.get(user, _NOTHING)) for user in users}
        self._loads = {user: self._load(user) for user in users}
        #: The users whose loads have changed since the turns were last sorted.
        self._noted: set[str] = set()
        #: For each user, the other users whose jobs they may displace.
        self._ahead: dict[str, list[str]] = {}
        self._due = view.reserved_for(_RESERVATIONS * view.settings.least_wait_seconds)
        if self._due and not is_overdue(self._due, view):
            self._due = None
        for job in view.stopping():
            if job.holds_devices:
                self._note(job, -1)
        by_load = sorted(zip(self._loads.values(), self._loads, strict=True))
        self._places = {user: place for place, (_, user) in enumerate(by_load)}

    @property
    def order(self) -> Order:
        if len(self._places) < 2 or not self._view.settings.half_life_seconds:
            return by_priority(self._view)
        return Order(self._waiting, self._weakest, self._rank, self._note, True, self._within_reach)

    def _usage(self, user: str) -> FairShareUsage:
        return self._usages.get(user, _NEWCOMER)

    def _load(self, user: str, less: float = 0.0) -> float:
        usage, share = self._usages.get(user, _NEWCOMER), self._shares[user] - less
        surplus = CATCH_UP_SECONDS * (share - self._equal) if share > self._equal else 0.0
        return usage.excess + LOOKAHEAD_SECONDS * (usage.use + share) + surplus

    def _note(self, job: Job, sign: int) -> None:
        self._held[job.user] = self._held.get(job.user, _NOTHING).plus(_amount(job), sign)
        self._shares[job.user] = self._accounts.share(self._held[job.user])
        self._loads[job.user] = self._load(job.user)
        self._noted.add(job.user)
        self._ahead.clear()

    def _waiting(self, closed: set[str]) -> Iterator[tuple[str, Job]]:
        """Yield queued jobs in fair order. A user's classes are read only when their turn comes."""
        view = self._view
        positions = {user: position for position, user in enumerate(view.waiting_users())}
        queues: dict[str, Iterator[tuple[str, Job]]] = {}
        heads: dict[str, tuple[str, Job]] = {}

        def turn(user: str) -> tuple[bool, float, float, int, str]:
            if user not in heads:
                return user not in urgent, self._loads[user], -math.inf, positions[user], user
            job = heads[user][1]
            load = self._loads[user]
            return not job.spec.persistent, load, -job.priority.value, positions[user], user

        if self._due:
            yield self._due.job_class or "", self._due
        urgent, user = view.users_with_persistent_jobs_waiting(), None
        turns: list[tuple[bool, float, float, int, str]] = []
        while positions:
            if user is None or self._noted - {user}:  # the last user's turn is up to date
                turns = sorted(map(turn, positions))
            self._noted.clear()
            if (user := turns.pop(0)[-1]) not in queues:
                queues[user] = view.queued_of(user, closed)
            elif heads[user][1] is not self._due:
                yield heads[user]
            if following := next(queues[user], None):
                heads[user] = following
                insort(turns, turn(user))
            else:
                del positions[user]

    def _weakest(self) -> Iterator[Job]:
        return (job for user in reversed(self._places) for job in self._view.weakest(user))

    def _rank(self, job: Job) -> float:
        if self._due and job.id == self._due.id:
            return _USER_RANKS
        return (
            job.priority.value
            - (0 if job.spec.persistent else self._places[job.user]) * _USER_RANKS
        )

    def _within_reach(self, job: Job, lacking_gpus: int) -> list[Job]:
        """The jobs that `job` might displace, skipping users for whom `gives_way` is never true."""
        if self._displaces_anyone(job):
            rank = self._rank(job)
            return [other for other in self._weakest() if self._rank(other) < rank]
        view, user, found = self._view, job.user, list[Job]()
        if (ahead := self._ahead.get(user)) is None:
            others = takewhile(user.__ne__, reversed(self._places))
            ahead = self._ahead[user] = [
                other for other in others if other in self._held and any(self._claim(other, user))
            ]
        if ahead:
            load, wanted = self._loads[user], self._accounts.share(_amount(job))
            for other in ahead:
                found += view.weakest(other) if load < self._load(other, less=wanted) else ()
        value = job.priority.value
        found += takewhile(lambda own: own.priority.value < value, view.weakest(user))
        if lacking_gpus > len(found) and lacking_gpus > sum(o.spec.total_gpus for o in found):
            return []
        return found

    def _displaces_anyone(self, job: Job) -> bool:
        return bool(job.spec.persistent or (self._due and job.id == self._due.id))

    def gives_way(self, running: Job, waiting: Job, is_outranked: bool) -> bool:
        """Whether `running` should be preempted for `waiting`, which is another user's job."""
        if self._displaces_anyone(waiting):
            return True
        by_usage, by_share = self._claim(running.user, waiting.user)
        if not (by_usage or by_share):
            return False
        share = self._accounts.share
        wanted = share(_amount(waiting))
        moved = max(share(_amount(running)), wanted)
        if self._loads[waiting.user] >= self._load(running.user, less=moved):
            return False  # once the job had stopped, its owner would be first in line
        theirs, ours = self._shares[running.user], self._shares[waiting.user]
        return by_usage or is_outranked or theirs - moved + _SLACK >= ours + wanted

    def _claim(self, holder: str, waiter: str) -> tuple[bool, bool]:
        """Whether `waiter` may displace `holder`'s jobs: by past usage, and by present share."""
        theirs = self._shares[holder]
        excess = self._usage(holder).excess - self._usage(waiter).excess
        return (
            excess > self._view.settings.turn_seconds * theirs,
            theirs > _UNEVEN * self._shares[waiter] + _SLACK,
        )


def fair_order(view: View) -> Order:
    return FairShare(view).order
