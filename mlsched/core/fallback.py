"""The plain order that a round falls back to when its policy fails."""

from mlsched.core.placing import first_fit, obstacles, place, within_quota
from mlsched.core.view import View
from mlsched.model.plan import Plan, Start, Wait


def plain_plan(view: View) -> Plan:
    """Give each queued job in turn the first nodes that have room."""
    plan, room = Plan(), view.room()
    closed: set[str] = set()
    for lane, job in view.queued(closed):
        if allocations := place(job, room, first_fit):
            plan.starts.append(Start(job.id, allocations))
        else:
            plan.waits[lane] = Wait(
                job.id, obstacles(job, room), over_quota=not within_quota(job, room)
            )
            closed.add(lane)
    return plan
