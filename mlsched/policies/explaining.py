"""Why a job that a round could not place waits."""

from mlsched.core import placing
from mlsched.core.queue import split_lane
from mlsched.core.room import Room
from mlsched.core.view import View
from mlsched.model.job import Allocation, Job
from mlsched.model.plan import Obstacle, Wait
from mlsched.policies.reservation import Reservation


def explain(job: Job, lane: str, view: View, room: Room, kept: Reservation | None) -> Wait:
    """Rounds with a focus answer for all the lanes of one demand at once."""
    if not view.explains:
        return Wait(job.id)
    is_its_own = kept is not None and kept.job.id == job.id

    def refusal(allocation: Allocation) -> Obstacle | None:
        is_refused = kept and not is_its_own and not kept.admits(job, allocation)
        return Obstacle.RESERVED if is_refused else None

    found = {} if view.focus is None or is_its_own else view.findings
    case = ("obstacles", split_lane(lane)[1], room.access(job.user))
    if case not in found:
        counts = placing.obstacles(job, room, refusal)
        absent = {Obstacle.NODE_DOWN: view.absent_nodes} if view.absent_nodes else {}
        holder = kept.job.id if kept and Obstacle.RESERVED in counts else None
        found[case] = counts | absent, holder
    obstacles, holder = found[case]
    return Wait(job.id, obstacles, reserved_for=holder)
