"""Fair share: users take turns by their past use, and priority orders only each user's own jobs.

So no urgency, deadline or reported loss can win anyone more of the cluster.
"""

import math
from bisect import insort
from collections.abc import Iterator
from typing import NamedTuple

from mlsched.core.accounts import holding
from mlsched.core.view import View
from mlsched.model.job import Job
from mlsched.model.shares import Amount, Standing
from mlsched.policies.order import Order, by_priority

#: What a user holds now counts as if they kept it for this long. That makes users alternate within
#: one round, and is too short to bias their shares in the long run.
LOOKAHEAD_SECONDS = 600.0
#: What they hold beyond an equal share counts for this long. So a user who is behind catches up
#: over hours, and does not take the whole cluster with jobs that may keep it for days.
CATCH_UP_SECONDS = 12 * 3600.0
#: Holdings within this factor are left to even out as jobs end. To preempt for less sets off
#: chains in which users' large and small jobs displace each other without end.
_UNEVEN = 2.0
#: More than any priority.
_USER_RANKS = 1e7
#: After so many times `reserve_after` with a reservation, a job goes before all users' others. Its
#: owner's own backfill could otherwise keep their turn from ever coming.
_RESERVATIONS = 24
_SLACK = 1e-9
_NOTHING, _NEWCOMER = Amount(), Standing()


class _Claim(NamedTuple):
    """The grounds on which one user may displace another's jobs."""

    by_lead: bool
    by_share: bool


def _amount(job: Job) -> Amount:
    return holding(job) if job.attempt else job.spec.amount


class FairShare:
    """For one pass over the queue, which tells it what is started and evicted on the way."""

    def __init__(self, view: View) -> None:
        self._view, self._accounts = view, view.accounts
        self._standings = self._accounts.standings.users
        self._held = dict(self._accounts.held)
        users = {*self._held, *view.waiting_users()}
        self._equal = 1 / (len(users) or 1)
        self._loads = {user: self._load(user) for user in users}
        self._claims: dict[tuple[str, str], _Claim] = {}
        self._notes = 0
        self._due = view.reserved_for(_RESERVATIONS * view.settings.reserve_after_seconds)
        for job in view.stopping():
            self._note(job, -1)
        by_load = sorted(zip(self._loads.values(), self._loads, strict=True))
        self._places = {user: place for place, (_, user) in enumerate(by_load)}

    @property
    def order(self) -> Order:
        if len(self._places) < 2 or not self._view.settings.half_life_seconds:
            return by_priority(self._view)
        return Order(self._waiting, self._weakest, self._rank, self._note, by_user=True)

    def _standing(self, user: str) -> Standing:
        return self._standings.get(user, _NEWCOMER)

    def _share(self, user: str) -> float:
        return self._accounts.share(self._held.get(user, _NOTHING))

    def _load(self, user: str, less: float = 0.0) -> float:
        standing, share = self._standings.get(user, _NEWCOMER), self._share(user) - less
        surplus = CATCH_UP_SECONDS * (share - self._equal) if share > self._equal else 0.0
        return standing.lead + LOOKAHEAD_SECONDS * (standing.use + share) + surplus

    def _note(self, job: Job, sign: int) -> None:
        self._held[job.user] = self._held.get(job.user, _NOTHING).plus(_amount(job), sign)
        self._loads[job.user] = self._load(job.user)
        self._claims.clear()
        self._notes += 1

    def _waiting(self, closed: set[str]) -> Iterator[tuple[str, Job]]:
        """A user's lanes are looked into only once their load has brought them to the front."""
        view = self._view
        seats = {user: seat for seat, user in enumerate(view.waiting_users())}
        queues: dict[str, Iterator[tuple[str, Job]]] = {}
        heads: dict[str, tuple[str, Job]] = {}

        def turn(user: str) -> tuple[bool, float, float, int, str]:
            if user not in heads:
                return user not in serving, self._loads[user], -math.inf, seats[user], user
            job = heads[user][1]
            return not job.spec.service, self._loads[user], -job.priority.value, seats[user], user

        if self._due:
            yield self._due.lane or "", self._due
        serving, turns, notes = view.users_with_waiting_services(), [], -1
        while seats:
            if notes != self._notes:  # loads have changed
                turns, notes = sorted(map(turn, seats)), self._notes
            if (user := turns.pop(0)[-1]) not in queues:
                queues[user] = view.queued_of(user, closed)
            elif heads[user][1] is not self._due:
                yield heads[user]
            if following := next(queues[user], None):
                heads[user] = following
                insort(turns, turn(user))
            else:
                del seats[user]

    def _weakest(self) -> Iterator[Job]:
        return (job for user in reversed(self._places) for job in self._view.weakest(user))

    def _rank(self, job: Job) -> float:
        if self._due and job.id == self._due.id:
            return _USER_RANKS
        return (
            job.priority.value - (0 if job.spec.service else self._places[job.user]) * _USER_RANKS
        )

    def gives_way(self, running: Job, waiting: Job, is_outranked: bool) -> bool:
        """Between two users."""
        if waiting.spec.service or (self._due and waiting.id == self._due.id):
            return True
        if (claim := self._claims.get(users := (running.user, waiting.user))) is None:
            claim = self._claims[users] = self._claim(*users)
        if not any(claim):
            return False
        theirs, ours = map(self._share, users)
        taken, wanted = (self._accounts.share(_amount(job)) for job in (running, waiting))
        moved = max(taken, wanted)
        if self._loads[waiting.user] >= self._load(running.user, less=moved):
            return False  # once it had stopped, its owner's turn would come first
        return claim.by_lead or is_outranked or theirs - moved + _SLACK >= ours + wanted

    def _claim(self, holder: str, waiter: str) -> _Claim:
        theirs, lead = (
            self._share(holder),
            self._standing(holder).lead - self._standing(waiter).lead,
        )
        return _Claim(
            by_lead=lead > self._view.settings.turn_seconds * theirs,
            by_share=theirs > _UNEVEN * self._share(waiter) + _SLACK,
        )


def fair_order(view: View) -> Order:
    return FairShare(view).order
