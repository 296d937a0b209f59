"""One user's connection to a cluster. The Python client and the command line both stand on it."""

import getpass
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from mlsched.api import arrays
from mlsched.api.backoff import Backoff
from mlsched.errors import BadInput, NotAllowed, UnknownJob
from mlsched.local.finding import find_url
from mlsched.model import events, ids, wording
from mlsched.model.family import Family
from mlsched.model.job import Job, State
from mlsched.model.members import Role
from mlsched.model.overview import Overview
from mlsched.model.spec import JobSpec
from mlsched.model.submission import as_job, outputs_of
from mlsched.scheduling.reasons import impossible
from mlsched.spec.notifications import address_in
from mlsched.store import listing, records, requests, tables
from mlsched.store.connection import connect, server_seconds
from mlsched.store.summaries import Listing

if TYPE_CHECKING:
    from mlsched.api.request import Request

T = TypeVar("T")
_ANSWER_SECONDS = 10.0
_SAMPLED_NODES = 32


def _login_name() -> str:
    try:
        return ids.tidy_name(getpass.getuser())
    except (KeyError, OSError):
        return f"uid{os.getuid()}"


class Session:
    def __init__(self, url: str | None) -> None:
        self.connection = connect(find_url(url))
        # Redis's `default` user is the admin, who goes by their login name.
        self.user = ids.check_name(self.connection.username or _login_name(), "user")
        self._overviews: dict[int, tuple[float, Overview]] = {}

    def close(self) -> None:
        self.connection.close()

    @property
    def url(self) -> str:
        """The cluster's URL, including the credential."""
        return self.connection.url

    def now(self) -> float:
        return server_seconds(self.connection.call("TIME"))

    def overview(self, max_age_seconds: float = 0.0, sample: int = 0) -> Overview:
        read_at, cluster = self._overviews.get(sample, (0.0, None))
        if cluster is None or time.monotonic() - read_at >= max_age_seconds:
            read_at, cluster = time.monotonic(), records.overview(self.connection, sample)
            self._overviews[sample] = (read_at, cluster)
        return cluster

    def sample(self, max_age_seconds: float = 0.0) -> Overview:
        """An overview with only some nodes, so that it costs the same in a cluster of any size."""
        return self.overview(max_age_seconds, _SAMPLED_NODES)

    def submit(self, request: "Request") -> tuple[Job, bool]:
        """Return the job, and whether it is new. A key used before returns the earlier job."""
        from mlsched.api.request import with_blobs  # `status` need not load these
        from mlsched.spec.building import times_of

        key = request.spec.key
        if key and (number := requests.number_for_key(self.connection, self.user, key)):
            return self.load(number), False
        if request.options.keys() & {"begin", "deadline"}:
            spec = replace(request.spec, **times_of(request.options, self.now()))
            request = request._replace(spec=spec)
        cluster = self.check_feasible(request.spec, may_sample=True)
        if request.spec.after:
            request = request._replace(spec=self.resolve_after(request.spec))
        return self.enqueue(*with_blobs(request, cluster, self.connection.url)), True

    def enqueue(self, spec: JobSpec, blobs: Mapping[str, bytes], owner: str = "") -> Job:
        """Store a job without the checks of `submit`. An admin may name another `owner`."""
        limits = self.sample(max_age_seconds=60).settings
        user = owner or self.user
        number, slurm_id = requests.submit(self.connection, user, spec, blobs, limits)
        return as_job(events.Submitted(number, spec, slurm_id), user, time.time())

    def change(self, changes: Sequence[events.JobChange]) -> None:
        """Store the requests, and wait until the scheduler, if it is running, has read them."""
        requests.change(self.connection, changes)
        for user in {ids.owner(each.job) for each in changes}:
            self.await_scheduler(user)

    def await_scheduler(self, user: str) -> None:
        """Wait until the scheduler, if it is running, has read all that the user has sent."""
        give_up, backoff = time.monotonic() + _ANSWER_SECONDS, Backoff()
        sent = requests.last_unread(self.connection, user)
        while sent and time.monotonic() < give_up and self.overview(1.0).scheduler_running:
            backoff.pause()
            sent = sent if requests.is_unread(self.connection, user, sent) else None

    def resolve_after(self, spec: JobSpec) -> JobSpec:
        """Expand the ids in `after`, and drop ended jobs. BadInput if one can never be met."""
        jobs = {given: self._load_earlier(given) for given in spec.after}
        conditions = {jobs[given].id: condition for given, condition in spec.conditions.items()}
        spec = replace(spec, conditions=conditions, earlier=outputs_of(jobs.values(), self.user))
        follows = tuple(dict.fromkeys(job.id for job in jobs.values()))
        # Pipelines for Slurm count on `sbatch` succeeding, however quickly an earlier job failed.
        if spec.after_any or (spec.script and spec.script.origin != "submit"):
            return replace(spec, after=follows, follows=follows)
        for job in jobs.values():
            if job.spec.expands and conditions.get(job.id) == "same_index":
                continue
            if job.state.finished and (why := spec.unmet(job.id, job.state is State.SUCCEEDED)):
                raise BadInput(f"{why}, so a job that waits for that would never run")
        pending = dict.fromkeys(
            job.id
            for job in jobs.values()
            if not job.state.finished or conditions.get(job.id) == "same_index"
        )
        return replace(spec, after=tuple(pending), follows=follows)

    def _load_earlier(self, given: str) -> Job:
        if not given.startswith(ids.SLURM_MARK):
            return self.load(given)
        text, dot, index = given.removeprefix(ids.SLURM_MARK).partition(".")
        if not (text.isdecimal() and (jobs := self.numbered([int(text)]).get(int(text)))):
            raise UnknownJob(
                f"no job has the slurm_id {wording.excerpt(text)}; `show` gives a job's"
            )
        is_whole = jobs[0].slurm_numbers[0] == int(text)
        return self.load((ids.array_of(jobs[0].id) if is_whole else jobs[0].id) + dot + index)

    def numbered(self, slurm_ids: Collection[int]) -> dict[int, list[Job]]:
        """For each `slurm_id` that is known: its job, or all the jobs of its array."""
        return listing.find(self.connection, self.user, slurm_ids)

    def select(
        self, ended_since: float | None, is_wanted: Callable[[str], bool] | None = None
    ) -> list[Job]:
        """The unfinished jobs, and those that have ended since then, of the wanted owners."""
        return listing.select(self.connection, self.user, ended_since, is_wanted)

    def check_feasible(self, spec: JobSpec, may_sample: bool = False) -> Overview:
        """Raise BadInput if no node could run the job. Only a fresh overview can refuse it."""
        self.check_webhook(spec)
        # What a GPU counts as in a quota depends on all nodes.
        may_sample = may_sample and self.user not in (cluster := self.sample(2.0)).roster.quotas
        if may_sample and cluster.any_node_up and not self._impossible(spec, cluster):
            return cluster
        for max_age_seconds in (2.0, 0.0):
            cluster = self.overview(max_age_seconds)
            if not (cluster.any_node_up and (problem := self._impossible(spec, cluster))):
                return cluster
        raise BadInput(problem)

    def _impossible(self, spec: JobSpec, cluster: Overview) -> str | None:
        specs = [node.spec for node in cluster.nodes.values()]
        return impossible(spec, self.user, specs, cluster.roster, cluster.settings.gpu_weights)

    def check_webhook(self, spec: JobSpec) -> None:
        if spec.webhook and address_in(spec.webhook) and not self.sample(2.0).settings.mail_url:
            raise BadInput("the cluster sends no e-mail until an admin sets `mail.url`")

    def load(self, given_id: object) -> Job:
        """Read a job. For an array, return one record that stands for all its jobs."""
        job_id = ids.parse_job_id(given_id, self.user)
        if job := records.read_job(self.connection, job_id):
            return job
        if array := records.read_array(self.connection, job_id):
            return arrays.as_one_job(*array)
        # The scheduler may have refused an array just now, which leaves a job in its place.
        if job := records.read_job(self.connection, job_id):
            return job
        raise UnknownJob(f"no job {job_id}; `mlsched status --all` lists those that exist")

    def expand(self, job: Job) -> list[Job]:
        """The jobs of an array; any other job stands for itself."""
        if not job.spec.expands:
            return [job]
        array = records.read_array(self.connection, job.id)
        return array[1] if array else [self.load(job.id)]

    def next_in_line(self, given_id: object) -> Job:
        """Return the job itself, or for an array its first queued job."""
        jobs = self.expand(self.load(given_id))
        return min(jobs, key=lambda job: (job.state is not State.QUEUED, job.state.finished))

    def trials(self, job: Job) -> list[Job]:
        """Like `expand`, plus the jobs of earlier arrays that a rerun did not replace."""
        jobs, earlier = self.expand(job), job.spec.expands.rerun_of if job.spec.expands else None
        seen = {job.id}
        while earlier and earlier not in seen:
            seen.add(earlier)
            record, others = records.read_array(self.connection, earlier) or (None, [])
            replaced = {each.serial[2] for each in jobs}
            jobs += (each for each in others if each.serial[2] not in replaced)
            earlier = record.rerun_of if record else None
        return jobs

    def jobs(
        self, everything: bool, latest: int | None = None, known: Mapping[str, Job] | None = None
    ) -> list[Job]:
        """List jobs, oldest first. Finished jobs that are `known` are not read again."""
        connection, known = self.connection, known or {}
        return records.read_jobs(connection, self.user, everything, latest=latest, known=known)

    def summaries(self, everything: bool) -> Listing:
        """Like `jobs`, but quicker for a long queue, as unfinished jobs are read only in part."""
        return records.list_jobs(self.connection, self.user, everything)

    def matching(self, everything: bool, is_wanted: Callable[[Job], bool]) -> list[Job]:
        """Like `jobs`, but the limit on finished jobs counts only those that are wanted."""
        since = 0.0 if everything else self.now() - records.RECENT_SECONDS
        found = list(filter(is_wanted, self.select(since)))
        ended = sorted((j for j in found if j.finished_at), key=lambda job: job.finished_at or 0)
        old = {job.id for job in ([] if everything else ended[: -records.RECENT_JOBS])}
        jobs = {job.id: job for job in found if job.id not in old}
        for whole in records.load_jobs(self.connection, list(jobs)):  # `select` leaves these out
            jobs[whole.id].progress, jobs[whole.id].priority = whole.progress, whole.priority
        return sorted(jobs.values(), key=lambda job: job.serial)

    def cancels(self, users: Collection[str]) -> set[str]:
        """The ids of these users' jobs and arrays that are being cancelled."""
        return records.cancels(self.connection, users)

    def array_names(self, array_ids: Collection[str]) -> dict[str, str]:
        return {
            i: each.name for i, each in records.array_records(self.connection, array_ids).items()
        }

    def unfinished_jobs(self) -> list[Job]:
        return records.unfinished_jobs(self.connection)

    def read_record(self, table: str, name: str, kind: type[T]) -> T:
        """Read a record that a controller has written."""
        return tables.read(self.connection, table, name, kind)

    def configure(self, job_id: str, changes: dict[str, str], **expected: str) -> None:
        """Change the settings of a job's driver, if those that are `expected` still hold."""
        requests.configure(self.connection, events.Configured(job_id, changes, expected))

    def families(self) -> dict[str, Family]:
        return records.families(self.connection)

    def family(self, job: Job) -> Family:
        return records.family(self.connection, job.family)

    def may_act_for(self, user: str) -> bool:
        """Whether the credential may act for `user`. Redis enforces it; this gives clear errors."""
        if user == self.user or self.connection.username is None:
            return True
        member = self.overview(max_age_seconds=10).roster.members.get(self.user)
        return member is None or member.role is Role.ADMIN

    def require_admin(self, command: str) -> None:
        if not self.may_act_for(""):
            raise NotAllowed(f"`{command}` is for admins, and {self.user} is not one")

    def require_own(self, job: Job, action: str) -> Job:
        if not self.may_act_for(job.user):
            raise NotAllowed(
                f"{job.id} is {job.user}'s job; only its owner or an admin may {action}"
            )
        return job

    def load_for_output(self, given_id: object) -> Job:
        return self.require_own(self.load(given_id), "read its output")

    def cancel(self, job: Job) -> Job:
        if job.state.finished:
            return job
        self.require_own(job, "cancel it")
        requests.change(self.connection, [events.CancelRequested(job.id)])
        return self.load(job.id)

    def cancel_all(self, given_ids: Sequence[object]) -> list[tuple[Job, Job]]:
        """Return each job before and after cancelling. If one id is wrong, none is cancelled."""
        before = [self.require_own(self.load(given), "cancel it") for given in given_ids]
        # Queued ones first, or they would start in the place of the running ones.
        in_order = sorted(before, key=lambda job: job.state is not State.QUEUED)
        after = {job.id: self.cancel(job) for job in in_order}
        return [(job, after[job.id]) for job in before]

    def wait(self, given_ids: Sequence[object], timeout_seconds: float | None) -> list[Job]:
        """The jobs once all have finished, or as they are when the time is up."""
        jobs = [job for given in given_ids for job in self.expand(self.load(given))]
        give_up = None if timeout_seconds is None else time.monotonic() + timeout_seconds
        backoff = Backoff()
        for position, job in enumerate(jobs):
            while not job.state.finished:
                late = give_up is not None and time.monotonic() >= give_up
                with backoff:
                    jobs[position] = job = self.load(job.id)
                if late:
                    break
                if not job.state.finished:
                    backoff.pause()
        return jobs
