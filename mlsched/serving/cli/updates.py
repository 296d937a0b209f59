"""Giving a running service a new version, and waiting for its verdict."""

import time

from msgspec.structs import replace

from mlsched.api.backoff import Backoff
from mlsched.api.session import Session
from mlsched.errors import MlschedError
from mlsched.model.job import Job
from mlsched.serving.service import Release, ReleaseDetails, as_config, read_details, service_of


class Refused(MlschedError):
    def __init__(self, job: Job, cause: str) -> None:
        super().__init__(f"{job.id} keeps its old version: {cause}")
        self.cause = cause


def in_force(job: Job) -> Release:
    service = service_of(job.spec)
    assert service
    first = Release(0, job.spec.command[-1], replace(service, update=None))
    return read_details(job.details, ReleaseDetails).in_force or first


def update(
    session: Session, job: Job, release: Release, timeout: float | None = None, **also: object
) -> Job:
    """The release gets the next number. `also` are other fields of the service to change."""
    service, before = service_of(job.spec), read_details(job.details, ReleaseDetails)
    number = 1 + max(before.last_tried, service.update.number if service and service.update else 0)
    session.configure(job.id, as_config(update=replace(release, number=number), **also))
    backoff, began = Backoff(), time.monotonic()
    while (details := read_details(job.details, ReleaseDetails)).last_tried < number:
        if job.state.finished:
            raise MlschedError(f"{job.id} {job.state} before it had loaded the new version")
        if timeout and time.monotonic() - began > timeout:
            raise MlschedError(f"{job.id} has not loaded it in time, and goes on trying")
        backoff.pause()
        with backoff:
            job = session.load(job.id)
    if details.refused == number:
        raise Refused(job, details.refusal)
    if details.last_tried > number:
        raise MlschedError(f"{job.id} has been given a later version meanwhile")
    return job
