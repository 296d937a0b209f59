"""A session inside a job. It holds no credential, and acts through its node as the job's owner."""

import os
import time
from collections.abc import Mapping, Sequence

from mlsched.api.backoff import Backoff
from mlsched.api.session import Session
from mlsched.errors import UnknownJob
from mlsched.model import events, ids
from mlsched.model.job import Job
from mlsched.model.spec import JobSpec
from mlsched.model.submission import as_job
from mlsched.store.relay import NodeConnection

_LISTED_WITHIN_SECONDS = 10.0


class JobSession(Session):
    def __init__(self, control: str, job_id: str) -> None:
        self.connection = self._node = NodeConnection(control, job_id)
        # What the names of blobs are keyed with, since there is no password.
        self.connection.url = os.urandom(16).hex()
        self.user, self._overviews = ids.owner(job_id), {}

    def may_act_for(self, user: str) -> bool:
        return user == self.user

    def change(self, changes: Sequence[events.JobChange]) -> None:
        self._node.ask(changes=tuple(changes))

    def enqueue(self, spec: JobSpec, blobs: Mapping[str, bytes], owner: str = "") -> Job:
        """Returns once the job is listed, as a job cannot see what the scheduler has not read."""
        answer = self._node.ask(spec=spec, blobs=dict(blobs))
        job = as_job(events.Submitted(answer.number, spec, answer.slurm_id), self.user, time.time())
        give_up, backoff = time.monotonic() + _LISTED_WITHIN_SECONDS, Backoff()
        while time.monotonic() < give_up:
            try:
                return self.load(job.id)
            except UnknownJob:
                backoff.pause()
        return job
