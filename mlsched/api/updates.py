"""Holding, releasing and changing jobs."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from mlsched.api.backoff import Backoff
from mlsched.api.session import Session
from mlsched.errors import BadInput
from mlsched.model import events
from mlsched.model.job import Job, State
from mlsched.spec.building import deadline_at
from mlsched.spec.options import parse_options
from mlsched.store import requests

_ANSWER_SECONDS = 10.0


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
        if fields.get("held") and all(e.state is not State.QUEUED for e in session.expand(job)):
            raise BadInput(f"{job.id} is {job.state}; only a queued job can be held")
    for job in jobs:
        requests.amend(session.connection, replace(events.Amended(job.id), **fields))
    for user in {job.user for job in jobs}:
        await_scheduler(session, user)
    return [session.load(job.id) for job in jobs]


def await_scheduler(session: Session, user: str) -> None:
    """Wait until the scheduler, if it is running, has read all that the user has sent."""
    give_up, backoff = time.monotonic() + _ANSWER_SECONDS, Backoff()
    sent = requests.last_unread(session.connection, user)
    while sent and time.monotonic() < give_up and session.overview(1.0).scheduler_running:
        backoff.pause()
        sent = sent if requests.is_unread(session.connection, user, sent) else None
