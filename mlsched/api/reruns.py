"""Submitting finished jobs again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from mlsched.api.edits import edited_since
from mlsched.api.request import Request, with_blobs, working_folder
from mlsched.api.session import Session
from mlsched.errors import BadInput, NotAllowed, UnknownJob
from mlsched.model import ids
from mlsched.model.arrays import Array
from mlsched.model.environment import Environment
from mlsched.model.job import Job, State
from mlsched.model.spec import JobSpec
from mlsched.spec.building import amend_spec
from mlsched.spec.options import OPTIONS, flag, parse_options
from mlsched.store import private, requests

#: These say what a job is, where the other options say how it is to run.
_FIXED = ("array", "sweep", "samples", "sweep_seed", "tasks", "launcher")
RERUN_OPTIONS = tuple(name for name in OPTIONS if name not in _FIXED)
_OF_THE_BLOBS = {"env", "node_env", "snapshot"}


def _original(job: Job) -> str:
    """Return the id of the first job in a chain of reruns."""
    return job.spec.repeats or ids.array_of(job.id)


class Rerun:
    """Reruns several jobs, keeping their dependencies. Nothing is queued if one is refused."""

    def __init__(
        self,
        session: Session,
        given: Mapping[str, object],
        *,
        everything: bool,
        resume: bool,
        tell: Callable[[str], None],
    ) -> None:
        if fixed := [name for name in _FIXED if given.get(name) is not None]:
            raise BadInput(f"a rerun cannot change {flag(fixed[0])}; submit a new job")
        self._session, self._options, self._tell = session, parse_options(given), tell
        self._everything, self._resume = everything, resume
        #: By the id of each original job, the rerun that has just been queued for it.
        self._queued: dict[str, Job | None] = {}

    def submit(self, earlier: Sequence[Job]) -> Iterator[tuple[Job, Job]]:
        """Yield each job with its rerun, in the order in which the originals were submitted."""
        self._session.await_scheduler(self._session.user)  # one may have been cancelled just now
        jobs = sorted({job.id: job for job in earlier}.values(), key=_first_number)
        if len(jobs) > 1 and "key" in self._options:
            raise BadInput("a --key is for one job, so rerun them one at a time")
        self._queued = dict.fromkeys(map(_original, jobs))
        prepared = [(job, *self._prepare(job)) for job in jobs]
        for job, spec, blobs in prepared:
            try:
                again = self._session.enqueue(self._in_order(job, spec), blobs)
            except requests.BlobsGone:
                raise _gone(job) from None
            self._queued[_original(job)] = again
            yield job, again

    def _chosen(self, job: Job) -> list[Job]:
        """The jobs that run again: of an array, by default, those that did not succeed."""
        if job.user != self._session.user:
            raise NotAllowed(f"{job.id} is {job.user}'s job; only its owner may run it again")
        if job.spec.driver or job.spec.pty:
            raise BadInput(f"{job.id} was a service or a terminal; start it as you did before")
        jobs = [each for each in self._session.expand(job) if each.state.finished]
        if job.spec.expands and not self._everything:
            jobs = [each for each in jobs if each.state is not State.SUCCEEDED]
        if not jobs and job.spec.expands:
            hint = "; --all reruns those that succeeded" * (job.state is State.SUCCEEDED)
            raise BadInput(f"no job of {job.id} has failed or been cancelled ({job.message}){hint}")
        if not jobs:
            raise BadInput(f"{job.id} is {job.state}; only a finished job can run again")
        return jobs

    def _prepare(self, job: Job) -> tuple[JobSpec, dict[str, bytes]]:
        jobs, options = self._chosen(job), self._options
        if (spec := private.whole_spec(self._session.connection, jobs[0])) is None:
            raise BadInput(
                f"{job.id} was rejected, or its end is not recorded yet; submit it again"
            )
        if spec.script and spec.is_attached:
            raise BadInput(f"{job.id} was started by {spec.script.origin}; run that again")
        if spec.takes_input:
            self._tell(f"the rerun does not get the standard input that {job.id} had")
        spec = replace(
            spec.shaped(spec.least), key=None, hold=False, element=None, resumes_from=None
        )
        spec = replace(spec, begin_at=None, takes_input=False, least_card_mib=0, worker_counts=())
        spec = replace(spec, repeats=_original(job), expands=_array(job, jobs))
        if spec.expands:
            spec = replace(spec, name=job.spec.name)
        if spec.deadline_at and spec.deadline_at <= self._session.now():
            spec = replace(spec, deadline_at=None)
        if "cwd" in options and spec.tree and "snapshot" not in options:
            raise BadInput(f"{job.id} has a snapshot, so --cwd needs --snapshot or --no-snapshot")
        cwd = working_folder(options) if "cwd" in options else spec.cwd
        spec = amend_spec(replace(spec, cwd=cwd), options, self._session.now())
        spec = self._resuming(spec, jobs) if self._resume else spec
        cluster = self._session.check_feasible(spec)
        self._in_order(job, spec)
        self._tell_of_other_code(job, spec)
        if not options.keys() & _OF_THE_BLOBS:
            return spec, dict.fromkeys(spec.blobs, b"")
        stored = requests.read_blob(self._session.connection, job.user, spec.environment_blob)
        if stored is None:
            raise _gone(job)
        secret = self._session.connection.url
        return with_blobs(Request(spec, options), cluster, secret, Environment.decode(stored))

    def _resuming(self, spec: JobSpec, jobs: list[Job]) -> JobSpec:
        first = jobs[0]
        folder = first.spec.resumes_from or ids.array_of(first.id)
        indices = {job.serial[2] for job in jobs}
        for other in self._own_jobs:
            is_in_folder = other.spec.resumes_from == folder and other.serial[2] in indices
            if is_in_folder and not other.state.finished:
                raise BadInput(f"{other.id} has resumed {first.id} already, and is {other.state}")
        storages = {
            f"{job.serial[2]}.{task}": storage
            for job in jobs
            for task, storage in {0: job.storage, **job.task_storage}.items()
            if storage
        }
        if not storages:
            self._tell(f"{first.id} left nothing in its checkpoint folder to resume from")
        return replace(spec, resumes_from=folder, storages=storages)

    def _tell_of_other_code(self, job: Job, spec: JobSpec) -> None:
        if spec.tree and "snapshot" not in self._options:
            return
        began = job.submitted_at if job.spec.tree else job.started_at
        if edited := began and edited_since(spec.cwd, spec.command, began):
            more = f" and {len(edited) - 3} more" * (len(edited) > 3)
            self._tell(
                f"the code has changed since {job.id} ran, and the rerun gets the new code: "
                f"{', '.join(edited[:3])}{more}"
            )

    @cached_property
    def _own_jobs(self) -> list[Job]:
        return [job for job in self._session.jobs(True) if job.user == self._session.user]

    def _in_order(self, job: Job, spec: JobSpec) -> JobSpec:
        """Point the spec's dependencies at the latest run of each job that `job` came after."""
        if "after" in self._options:
            return self._session.resolve_after(replace(spec, conditions={}))
        conditions: dict[str, Any] = {}
        for earlier in (old := job.spec).follows or old.after:
            condition = old.conditions.get(earlier)
            for latest in self._latest_runs(earlier, set()):
                conditions[latest] = condition
        named = {name: condition for name, condition in conditions.items() if condition}
        try:
            return self._session.resolve_after(
                replace(spec, after=tuple(conditions), conditions=named)
            )
        except BadInput as error:
            raise BadInput(f"{job.id}: {error}; rerun that too, or give another --after") from None

    def _latest_runs(self, job_id: str, seen: set[str]) -> list[str]:
        """Return the job's latest run, and any of its dependencies that were just rerun."""
        try:
            job = self._session.load(job_id)
        except UnknownJob:
            return []  # it has left the history
        if (original := _original(job)) in self._queued:
            return [again.id] if (again := self._queued[original]) else []
        repeats = [each for each in self._own_jobs if each.spec.repeats == original]
        latest = (
            ids.array_of(repeats[-1].id) if repeats and repeats[-1].number > job.number else job.id
        )
        seen.add(job_id)
        before = (each for each in job.spec.follows or job.spec.after if each not in seen)
        further = [run for each in before for run in self._latest_runs(each, seen)]
        new = {again.id for again in self._queued.values() if again}
        return [latest, *(run for run in further if run in new)]


def _first_number(job: Job) -> tuple[int, int]:
    return int(_original(job).rpartition("-")[2]), job.serial[2]


def _gone(job: Job) -> BadInput:
    return BadInput(f"the environment or snapshot of {job.id} is no longer stored; submit it again")


def _array(whole: Job, jobs: list[Job]) -> Array | None:
    if not (elements := [each.spec.element for each in jobs if each.spec.element]):
        return None
    names = tuple(elements[0].parameters)
    return Array(
        indices=tuple(element.index for element in elements),
        limit=elements[0].limit,
        names=names,
        points=tuple(tuple(e.parameters.values()) for e in elements if names),
        rerun_of=ids.array_of(whole.id),
        extent=elements[0].extent,
        step=elements[0].step,
    )
