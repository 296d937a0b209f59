"""The first step of `tune`: having a service load its model on the fastest backend."""

from msgspec.structs import replace

from mlsched.api.session import Session
from mlsched.cli.terminal import say
from mlsched.errors import BadInput
from mlsched.model.job import Job
from mlsched.serving.catalogue import EXACT_BACKENDS, INEXACT_BACKENDS
from mlsched.serving.cli.updates import Refused, in_force, update
from mlsched.serving.tuning.live import LiveService


def choose(
    session: Session, job: Job, service: LiveService, size: int, tolerance: float | None
) -> None:
    """`size` is that of a usual query."""
    release, backends = in_force(job), EXACT_BACKENDS + (INEXACT_BACKENDS if tolerance else ())
    if release.service.is_eager:
        if tolerance:
            raise BadInput(f"{job.id} was started with --eager, so it takes no --tolerance")
        return
    say(f"trying the backends {', '.join(backends)}")
    loading = replace(
        release.service, backends=backends, tolerance=tolerance or 0.0, usual_size=size
    )
    try:
        update(session, job, replace(release, service=loading, must_agree=True))
    except Refused as refusal:
        say(f"  it stays on {service.status.backend}: {refusal.cause}")
        if tolerance:
            choose(session, session.load(job.id), service, size, None)
        return
    service.status = service.read_status()
    for each in service.status.contenders:
        found = f"{1000 * each.seconds:.3g} ms for a query" if each.seconds else each.cause
        say(f"  {each.backend}: {found}")
