"""`mlsched.Job`: following and changing one job from Python."""

import warnings
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any, Self, Unpack

from mlsched.api import arrays, output, updates, views
from mlsched.api.display import Display
from mlsched.api.reruns import Rerun
from mlsched.api.session import Session
from mlsched.api.why import why_view
from mlsched.errors import BadInput, MlschedError
from mlsched.model import job as model
from mlsched.model import values
from mlsched.spec.options import JobOptions


class Job:
    """A job as it was when last read. `refresh`, `wait` and `cancel` read it again.

    Only a `Client` makes one. With the id of an array it stands for all its jobs, and has
    succeeded only if they all have.
    """

    id: str
    name: str
    user: str
    state: str
    reason: str | None
    message: str | None
    exit_code: int | None
    priority: float
    attempts: int
    suspensions: int
    submitted_at: float
    started_at: float | None
    finished_at: float | None

    def __init__(self, session: Session, record: model.Job) -> None:
        self._session = session
        self._take(record)

    def _take(self, record: model.Job) -> Self:
        self._record = record
        self.id, self.name, self.user = record.id, record.spec.name, record.user
        self.state, self.reason = record.state.value, record.reason and record.reason.value
        self.message, self.exit_code = record.message, record.exit_code
        self.priority, self.attempts = record.priority.value, len(record.attempts)
        self.submitted_at, self.started_at = record.submitted_at, record.started_at
        self.finished_at, self.suspensions = record.finished_at, record.suspensions
        return self

    def __repr__(self) -> str:
        return f"<Job {self.id} {self.name!r} {self.state}>"

    @property
    def tasks(self) -> list[dict[str, Any]]:
        """The tasks of the latest attempt, each with its `node`, `cpus`, `gpus` and `usage`."""
        return list(views.job_view(self._record, self._session.overview())["tasks"])

    @property
    def value(self) -> float | None:
        """The latest value of the job's metric; None if it has none, or that is not finite."""
        return views.latest_value(self._record)

    @property
    def best(self) -> float | None:
        """The best value of its metric so far. For an array, the best of its jobs."""
        record = self._record
        found = (each.progress.best for each in self._session.expand(record))
        choose = max if record.spec.mode == "max" else min
        return choose((best for best in found if best is not None), default=None)

    @property
    def progress(self) -> float | None:
        """The share of its steps that it has done, from 0 to 1; None if the total is unknown."""
        return views.share_done(self._record)

    @property
    def parameters(self) -> dict[str, str]:
        """The parameter values of this job, if it is part of a sweep."""
        return dict(element.parameters) if (element := self._record.spec.element) else {}

    def jobs(self) -> list["Job"]:
        """The jobs of an array, by index. For any other job, a list of just that job."""
        return [Job(self._session, job) for job in self._session.expand(self.refresh()._record)]

    def leaderboard(self) -> list[dict[str, Any]]:
        """What `mlsched leaderboard --json` gives: an array's jobs, the best first."""
        session = self._session
        return arrays.leaderboard(session.trials(self.refresh()._record), session.overview().now)

    def hold(self) -> Self:
        """Keep a queued job from starting."""
        return self._amend({"held": True})

    def pause(self) -> Self:
        """Suspend a running job in place until `release`, and free its cores and GPUs."""
        (job,) = updates.pause(self._session, [self.id])
        self._take(job)
        for each in self._session.expand(job):
            if not each.held and (problem := updates.why_not_paused(each)):
                raise MlschedError(problem)
        return self

    def release(self) -> Self:
        return self._amend({"held": False})

    def update(
        self,
        *,
        urgency: int | None = None,
        deadline: str | float | timedelta | datetime | None = None,
        time: str | float | timedelta | None = None,
    ) -> Self:
        """Change an unfinished job. `"none"` removes its deadline or its time limit."""
        return self._amend(updates.changes(urgency, deadline, time))

    def _amend(self, fields: Mapping[str, object]) -> Self:
        return self._take(updates.amend(self._session, [self.id], fields)[0])

    def rerun(
        self, *, all: bool = False, resume: bool = False, **options: Unpack[JobOptions]
    ) -> "Job":
        """Run this finished job again. For an array, only its unsuccessful jobs unless `all`.

        The options override the job's own. With `resume` it keeps its checkpoint folder.
        """
        rerun = Rerun(self._session, options, everything=all, resume=resume, tell=warnings.warn)
        ((_, again),) = rerun.submit([self.refresh()._record])
        return Job(self._session, again)

    def refresh(self) -> Self:
        return self._take(self._session.load(self.id))

    def wait(self, timeout: float | str | timedelta | None = None) -> Self:
        """Wait for the job to finish, in whatever state. TimeoutError after `timeout` seconds."""
        try:
            seconds = (
                timeout
                if timeout is None or isinstance(timeout, float | int)
                else values.seconds(timeout)
            )
        except ValueError as error:
            raise BadInput(f"timeout {timeout!r}: {error}") from None
        first, *_ = self._session.wait([self.id], seconds)
        self._take(first if first.id == self.id else self._session.load(self.id))
        if not self._record.state.finished:
            raise TimeoutError(f"{self.id} is still {self.state} after {seconds}s")
        return self

    def cancel(self) -> Self:
        """Ask for the job to be ended, without waiting for it. A finished job stays as it is."""
        return self._take(self._session.cancel(self._session.load(self.id)))

    def logs(self, *, task: int = 0) -> str:
        """The output so far, with progress bars collapsed and escape codes removed."""
        return "".join(self._text(task, follow=False))

    def follow(self, *, task: int = 0) -> Iterator[str]:
        """Yield the text of `logs` in pieces as it comes, until the job has finished."""
        return self._text(task, follow=True)

    def _text(self, task: int, follow: bool) -> Iterator[str]:
        session, display = self._session, Display()
        for item in output.stream_logs(session, self.id, task, follow):
            if isinstance(item, output.Note):
                yield f"{display.finish()}[mlsched: {item.text}]\n"
            elif text := display.feed(item):
                yield text
        if text := display.finish():
            yield text

    def metrics(self) -> list[dict[str, Any]]:
        """Each report as `{"step": ..., "time": ..., "loss": ...}`; None for a non-finite value."""
        return output.read_metrics(
            self._session, self._session.load_for_output(self.id), warnings.warn
        )

    def why(self) -> dict[str, Any]:
        """What `mlsched why --json` gives: why it waits, and each term of its priority."""
        session = self._session
        record = session.next_in_line(self.id)
        return why_view(record, session.overview(), session.family(record))
