"""Holding, releasing and changing jobs."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from mlsched.api.backoff import Backoff
from mlsched.api.session import Session
from mlsched.errors import BadInput
from mlsched.model import events, values, wording
from mlsched.model.job import Job
from mlsched.scheduling.resources.fit import booking_in_the_way
from mlsched.spec.building import deadline_at
from mlsched.spec.options import parse_options

#: Copying out the memory of large GPUs takes a while.
_SUSPENSION_SECONDS = 180.0


def changes(urgency: object, deadline: object, time: object = None) -> dict[str, Any]:
    """Return the fields for `amend`. `none` removes a deadline or a limit; `+1h` extends one."""
    given = {"urgency": urgency, "deadline": deadline, "time": time}
    if not (given := {name: value for name, value in given.items() if value is not None}):
        raise BadInput("nothing to change; give --urgency, --deadline or --time")
    fields: dict[str, Any] = {}
    for name, field in ("deadline", "deadline_at"), ("time", "time_seconds"):
        if name in given and str(given[name]).strip().lower() == "none":
            del given[name]
            fields[field] = 0.0
    if str(given.get("time")).startswith("+"):
        fields["more_seconds"] = parse_options({"time": str(given.pop("time"))[1:]})["time"]
    fields |= parse_options(given)
    if "time" in fields:
        fields["time_seconds"] = fields.pop("time")
    return fields


def _new_limit(session: Session, job: Job, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields with `more_seconds` resolved, once it is sure that they can be applied."""
    fields, jobs = dict(fields), [j for j in session.expand(job) if not j.state.finished]
    if more := fields.pop("more_seconds", None):
        if not (limits := [each.spec.time_seconds for each in jobs if each.spec.time_seconds]):
            raise BadInput(f"{job.id} has no time limit to extend")
        fields["time_seconds"] = min(max(limits) + more, values.MAX_SECONDS)
    cluster = session.overview(max_age_seconds=1)
    require_current(jobs)
    for each in jobs:
        if booking := booking_in_the_way(each, fields["time_seconds"], cluster.nodes, cluster.now):
            soon = wording.duration(booking.start_at - cluster.now)
            raise BadInput(f"{each.id} cannot run that long, as its node is booked in {soon}")
    return fields


def require_current(jobs: Sequence[Job]) -> None:
    """A task that an earlier release started would pass over a signal or a new time limit."""
    for job in (job for job in jobs if job.attempt):
        if not all(task.site.takes_requests for task in job.attempts[-1].tasks if task.site):
            raise BadInput(f"{job.id} began under an earlier mlsched, which cannot do this")


def amend(
    session: Session, given_ids: Sequence[object], given_fields: Mapping[str, Any]
) -> list[Job]:
    """Change jobs, and return them once the scheduler has read it. One wrong id changes none."""
    if "deadline" in (fields := dict(given_fields)):
        fields["deadline_at"] = deadline_at(fields.pop("deadline"), session.now())
    jobs = [session.require_own(session.load(given), "change it") for given in given_ids]
    for job in jobs:
        if job.state.finished:
            raise BadInput(f"{job.id} has finished already: {job.state}")
        is_hold = fields.get("held") and not fields.get("pauses")
        if is_hold and not any(each.state.is_waiting for each in session.expand(job)):
            raise BadInput(
                f"{job.id} is {job.state}; only a queued job can be held, but `pause` suspends one"
            )
    has_limit = fields.keys() & {"time_seconds", "more_seconds"}
    own = [_new_limit(session, job, fields) if has_limit else fields for job in jobs]
    session.change([events.Amended(job.id, **each) for job, each in zip(jobs, own, strict=True)])
    return [session.load(job.id) for job in jobs]


def pause(session: Session, given_ids: Sequence[object]) -> list[Job]:
    """Suspend running jobs and hold queued ones. Return them once their nodes have answered."""
    jobs = amend(session, given_ids, {"held": True, "pauses": True})
    give_up, backoff = time.monotonic() + _SUSPENSION_SECONDS, Backoff()
    while time.monotonic() < give_up and session.overview(1.0).scheduler_running:
        if not any(each.held and each.holds_devices for j in jobs for each in session.expand(j)):
            break
        backoff.pause()
        jobs = [session.load(job.id) for job in jobs]
    return jobs


def why_not_paused(job: Job) -> str | None:
    """Why a job that `pause` has returned still holds its devices."""
    if not (job.attempt and job.holds_devices):
        return None
    if job.held:
        return f"{job.id} is not suspended yet; it will be when its node answers"
    cause = job.attempt.refusal[1] if job.attempt.refusal else "the scheduler has not answered"
    return f"{job.id} cannot be suspended, and runs on: {cause}"
