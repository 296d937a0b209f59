"""How fast a job runs on each type of GPU: by its own reports, its family's, or the cards."""

from typing import NamedTuple

from mlsched.model.family import Family
from mlsched.model.job import Job
from mlsched.scheduling.predict import speed
from mlsched.scheduling.resources.gpu_types import GpuTypes, allowed


class Estimate(NamedTuple):
    #: Only its ratio to the job's speed on another type has a meaning.
    speed: float
    is_measured: bool


def estimates(job: Job, family: Family, gpu_types: GpuTypes) -> dict[str, Estimate]:
    """For each type that the job may use, at its present size."""
    spec = job.spec
    models = speed.models(family.speeds, spec, gpu_types)
    seconds = {name: model.iteration_seconds(spec.shape, 1) for name, model in models.items()}
    # Jobs of one family may train different models, so its own ratios come first.
    own = {
        attempt.gpu_type: attempt.iteration_seconds
        for attempt in ([] if spec.is_elastic else job.attempts)
        if attempt.iteration_seconds and attempt.gpu_type in seconds
    }
    scale = next((own[name] / seconds[name] for name in reversed(own)), 1.0)
    return {
        name: Estimate(
            1 / own.get(name, scale * seconds[name]), name in own or models[name].is_seen
        )
        for name in (kind.name for kind in allowed(spec, gpu_types))
    }
