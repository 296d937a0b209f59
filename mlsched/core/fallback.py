"""The plain order that a round falls back to when its policy fails."""

from collections import Counter

from mlsched.core.fit import fit
from mlsched.core.view import View
from mlsched.model import ids
from mlsched.model.job import Allocation
from mlsched.model.plan import Obstacle, Plan, Start, Wait


def plain_plan(view: View) -> Plan:
    """Give each queued job in turn the first node that has room."""
    plan = Plan()
    drafts = [ledger.copy() for ledger in view.ledgers.values()]
    closed: set[str] = set()
    for lane, job in view.queued(closed):
        obstacles: Counter[Obstacle] = Counter()
        for draft in drafts:
            if isinstance(result := fit(job, draft), Allocation):
                draft.book(ids.task_key(job.id, 0, 0), result)
                plan.starts.append(Start(job.id, (result,)))
                break
            obstacles[result] += 1
        else:
            plan.waits[lane] = Wait(job.id, dict(obstacles))
            closed.add(lane)
    return plan
