"""`mlsched.Client`: submitting and finding jobs from Python."""

import os
from collections.abc import Sequence
from typing import Any, Self, Unpack

from mlsched.api.job import Job
from mlsched.api.nodes import node_views
from mlsched.api.request import prepare
from mlsched.api.session import Session
from mlsched.spec.options import JobOptions


class Client:
    """A connection to the cluster at `url`, or at MLSCHED_URL, or else to the local one."""

    def __init__(self, url: str | None = None) -> None:
        self._session = Session(url)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._session.close()

    def submit(
        self, command: str | Sequence[str | os.PathLike[str]], **options: Unpack[JobOptions]
    ) -> Job:
        """Queue a command. The keywords are the options of `mlsched submit`.

        When this returns the job is on disk. On `BadInput`, nothing was queued.
        """
        record, _ = self._session.submit(prepare(command, options))
        return Job(self._session, record)

    def job(self, id: str | int) -> Job:
        """The job `USER-N`, or one's own job N."""
        return Job(self._session, self._session.load(id))

    def jobs(self, *, all: bool = False) -> list[Job]:
        """Unfinished and recently finished jobs, oldest first; with `all`, the whole history."""
        return [Job(self._session, record) for record in self._session.jobs(all)]

    def nodes(self) -> list[dict[str, Any]]:
        """What `mlsched nodes --json` gives."""
        return node_views(self._session.overview())
