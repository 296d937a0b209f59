"""Where a family's runs leapt from a plateau, as stored in format 1, which has no traces."""

from mlsched.model.family import Family
from mlsched.model.job import Job

#: A job is left alone for this share of its steps after the jump, so that the rule sees it.
_MARGIN = 0.05


def earliest_stop_step(job: Job, family: Family) -> float:
    """The step before which no plateau counts as the end, since the family has jumped that late."""
    spec = job.spec
    steps = [
        jump.step * (spec.steps / jump.steps if spec.steps and jump.steps else 1)
        for jump in family.jumps
        if jump and jump.metric == spec.metric
    ]
    return max(steps, default=0.0) * (1 + _MARGIN)
