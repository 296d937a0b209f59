"""Give each task the emptiest node."""

from collections.abc import Iterator, Mapping

from mlsched.core.ledger import Ledger
from mlsched.core.placing import Placement, roomy_groups
from mlsched.core.room import Room
from mlsched.core.view import View
from mlsched.model.job import Job


def _nodes(job: Job, task: int, placed: Mapping[int, str], room: Room) -> Iterator[Ledger]:
    by_gpus = bool(job.spec.gpus_of(task))
    groups = roomy_groups(job.spec, task, room)
    return room.nodes(sorted(groups, key=lambda g: (g[0], -g[1] if by_gpus else 0, -g[2])))


def spread(view: View) -> Placement:
    return Placement(_nodes)
