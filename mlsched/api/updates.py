"""Holding, releasing and changing jobs."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from mlsched.api.backoff import Backoff
from mlsched.api.session import Session
from mlsched.errors import BadInput
from mlsched.model import events
from mlsched.model.job import Job
from mlsched.spec.building import deadline_at
from mlsched.spec.options import parse_options

#: Copying out the memory of large GPUs takes a while.
_SUSPENSION_SECONDS = 180.0


def changes(urgency: object, deadline: object) -> dict[str, Any]:
    """Return the fields for `amend`. The deadline `none` removes a job's deadline."""
    is_dropped = str(deadline).strip().lower() == "none" and deadline is not None
    options = parse_options({"urgency": urgency, "deadline": None if is_dropped else deadline})
    if not (options or is_dropped):
        raise BadInput("nothing to change; give --urgency or --deadline")
    return options | ({"deadline_at": 0.0} if is_dropped else {})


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
    session.change([replace(events.Amended(job.id), **fields) for job in jobs])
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
