"""Asking for one change to many jobs, as `scancel` and `scontrol` do."""

from collections import Counter
from collections.abc import Sequence

from mlsched.api.session import Session
from mlsched.errors import NotAllowed
from mlsched.model import ids
from mlsched.model.job import Job, State


def require_own(session: Session, jobs: Sequence[Job]) -> None:
    if foreign := next((job for job in jobs if not session.may_act_for(job.user)), None):
        raise NotAllowed(f"Access/permission denied for job {foreign.slurm_id}")


def targets(session: Session, jobs: Sequence[Job]) -> list[str]:
    """The ids of the unfinished jobs. An array stands for its jobs if they are all there."""
    require_own(session, jobs)
    counts = Counter(ids.array_of(job.id) for job in jobs)

    def name(job: Job) -> str:
        element, array = job.spec.element, ids.array_of(job.id)
        return array if element and counts[array] == element.extent[2] else job.id

    # Queued ones first, or they would start in the place of the running ones.
    in_order = sorted(jobs, key=lambda job: job.state is not State.QUEUED)
    return list(dict.fromkeys(name(job) for job in in_order if not job.state.finished))
