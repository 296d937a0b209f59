"""Choosing the running jobs that give way to a waiting one."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from mlsched.core.fit import barrier, fit
from mlsched.core.ledger import Ledger
from mlsched.core.view import View
from mlsched.model.job import Allocation, Job, State


class Clearing(NamedTuple):
    """Room that a job will have once others have stopped."""

    allocation: Allocation
    #: Running jobs that must be asked.
    victims: list[Job]
    #: Jobs that are stopping already.
    leaving: list[Job]


def gives_way(running: Job, waiting: Job, view: View, reclaim_backfill: bool) -> bool:
    if not view.may_preempt(running):
        return False
    if reclaim_backfill and running.attempts[-1].backfilled:
        return True
    # The margin keeps near equals from trading places. Higher urgency is a reason in itself.
    margin = 1.0 if waiting.spec.urgency > running.spec.urgency else view.settings.preempt_margin
    return waiting.priority.value > margin * running.priority.value


def find_clearing(
    job: Job, ledgers: Iterable[Ledger], view: View, asked: Collection[str], reclaim_backfill: bool
) -> Clearing | None:
    """The cheapest way to make room on one node. `asked` holds this round's victims so far."""
    options = (
        _clear(job, ledger, view, asked, reclaim_backfill)
        for ledger in ledgers
        if not barrier(job, ledger)
    )
    return min(
        filter(None, options),
        key=lambda clearing: (
            max((victim.priority.value for victim in clearing.victims), default=-1.0),
            len(clearing.victims),
        ),
        default=None,
    )


def _clear(
    job: Job, ledger: Ledger, view: View, asked: Collection[str], reclaim_backfill: bool
) -> Clearing | None:
    holders = view.holders(ledger)
    leaving = {
        k: j for k, j in holders.items() if not j or j.state is State.STOPPING or j.id in asked
    }
    victims = {
        key: holder
        for key, holder in holders.items()
        if holder and key not in leaving and gives_way(holder, job, view, reclaim_backfill)
    }
    if not leaving and not victims:
        return None
    trial = ledger.copy()
    for key in (*leaving, *victims):
        trial.release(key)
    if not isinstance(allocation := fit(job, trial), Allocation):
        return None
    # Spare whoever can stay, the highest priority first.
    for key in sorted(victims, key=lambda key: -victims[key].priority.value):
        trial.book(key, ledger.holdings[key])
        if isinstance(narrower := fit(job, trial), Allocation):
            allocation = narrower
            del victims[key]
        else:
            trial.release(key)
    return Clearing(allocation, list(victims.values()), list(filter(None, leaving.values())))
