"""Holding, releasing, changing and rerunning jobs."""

import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from mlsched.client.patience import Patience
from mlsched.client.session import Session
from mlsched.errors import BadInput, NotAllowed
from mlsched.model import events, ids
from mlsched.model.arrays import Array
from mlsched.model.building import deadline_at
from mlsched.model.job import Job, State
from mlsched.model.options import parse_options
from mlsched.store import private, requests

_ANSWER_SECONDS = 10.0


def changes(urgency: object, deadline: object) -> dict[str, float]:
    """The fields of `Amended`. The deadline `none` takes it away."""
    is_dropped = str(deadline).strip().lower() == "none" and deadline is not None
    options = parse_options({"urgency": urgency, "deadline": None if is_dropped else deadline})
    if "deadline" in options:
        options["deadline_at"] = deadline_at(options.pop("deadline"), time.time())
    if not (options or is_dropped):
        raise BadInput("nothing to change; give --urgency or --deadline")
    return options | ({"deadline_at": 0.0} if is_dropped else {})


def amend(session: Session, given_ids: Sequence[object], fields: Mapping[str, object]) -> list[Job]:
    """Nothing is changed if one id is wrong. Returns the jobs once the scheduler has heard."""
    jobs = [session.require_own(session.load(given), "change it") for given in given_ids]
    for job in jobs:
        if job.state.finished:
            raise BadInput(f"{job.id} has finished already: {job.state}")
        if fields.get("held") and all(e.state is not State.QUEUED for e in session.expand(job)):
            raise BadInput(f"{job.id} is {job.state}; only a queued job can be held")
    for job in jobs:
        requests.amend(session.connection, replace(events.Amended(job.id), **fields))
    for user in {job.user for job in jobs}:
        _await_scheduler(session, user)
    return [session.load(job.id) for job in jobs]


def _await_scheduler(session: Session, user: str) -> None:
    """Until it has read what the user has sent so far, if it is running."""
    give_up, patience = time.monotonic() + _ANSWER_SECONDS, Patience()
    sent = requests.last_unread(session.connection, user)
    while sent and time.monotonic() < give_up and session.overview(1.0).scheduler_running:
        patience.pause()
        sent = sent if requests.is_unread(session.connection, user, sent) else None


def check_rerun(session: Session, job: Job, everything: bool) -> list[Job]:
    """The jobs that would run again: of an array, by default, those that did not succeed."""
    if job.user != session.user:
        raise NotAllowed(f"{job.id} is {job.user}'s job; only its owner may run it again")
    if job.spec.service or job.spec.pty:
        raise BadInput(f"{job.id} was a service or a terminal; start it as you did before")
    jobs = [each for each in session.expand(job) if each.state.finished]
    if job.spec.expands and not everything:
        jobs = [each for each in jobs if each.state is not State.SUCCEEDED]
    if not jobs and job.spec.expands:
        hint = "; --all reruns those that succeeded" * (job.state is State.SUCCEEDED)
        raise BadInput(f"no job of {job.id} has failed or been cancelled ({job.message}){hint}")
    if not jobs:
        raise BadInput(f"{job.id} is {job.state}; only a finished job can run again")
    return jobs


def rerun(session: Session, job: Job, everything: bool = False) -> Job:
    """Submit it again, as a new job with the same environment and snapshot."""
    jobs = check_rerun(session, job, everything)
    _await_scheduler(session, job.user)  # it may have been cancelled only just now
    if (spec := private.whole_spec(session.connection, jobs[0])) is None:
        raise BadInput(f"{job.id} was rejected, or its end is not recorded yet; submit it again")
    spec = replace(
        spec.shaped(spec.least), key=None, after=(), conditions={}, hold=False, element=None
    )
    if spec.deadline_at and spec.deadline_at <= time.time():
        spec = replace(spec, deadline_at=None)
    if elements := [each.spec.element for each in jobs if each.spec.element]:
        names = tuple(elements[0].parameters)
        array = Array(
            indices=tuple(element.index for element in elements),
            limit=elements[0].limit,
            names=names,
            points=tuple(tuple(e.parameters.values()) for e in elements if names),
            rerun_of=ids.array_of(job.id),
            extent=elements[0].extent,
        )
        spec = replace(spec, name=job.spec.name, expands=array)
    session.check_feasible(spec)
    try:
        return session.enqueue(spec, dict.fromkeys(spec.blobs, b""))
    except requests.BlobsGone:
        raise BadInput(
            f"the environment or snapshot of {job.id} is no longer stored; submit it again"
        ) from None
