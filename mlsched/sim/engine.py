"""The simulator's event loop. It plays the nodes, the jobs and the clock for the scheduler.

At one instant jobs end, then arrivals join in the trace's order, and then the policy decides.
"""

import gc
import heapq
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from statistics import median

from msgspec.structs import replace

from mlsched.errors import MlschedError
from mlsched.model import events, ids
from mlsched.model.cache import SAMPLED_SHARES
from mlsched.model.family import Family
from mlsched.model.job import Job, Outcome, Reason, Site, State
from mlsched.model.messages import Notes
from mlsched.model.node import Reading
from mlsched.model.spec import JobSpec
from mlsched.scheduling.cluster import Cluster
from mlsched.scheduling.policies.base import make_policy
from mlsched.scheduling.policies.srtf import Srtf
from mlsched.scheduling.state import Records
from mlsched.sim.execution import DIGITS, Execution
from mlsched.sim.gpu_types import step_time_on
from mlsched.sim.memory import Memory
from mlsched.sim.network import Network
from mlsched.sim.results import Result, ResultRecorder
from mlsched.sim.setup import Setup
from mlsched.sim.trace import StepTime, TraceJob, packed

_SITE = Site(0, "", "", suspends=True)
#: Bounds on the interval of passes that only time or reports cause. Live, it is one second.
_TICK_SECONDS = (1.0, 300.0)
_ELASTIC_SECONDS = 60.0
#: The most passes at one instant. Each follows up the preemptions of the one before.
_FOLLOW_UPS = 50
_COLLECT_EVERY = 50_000


def simulate(setup: Setup, progress: Callable[[int], None] = lambda finished: None) -> Result:
    # Passes make many short-lived objects and few cycles. Default collection takes 10% of a run.
    thresholds = gc.get_threshold()
    gc.set_threshold(_COLLECT_EVERY)
    try:
        return Simulation(setup, progress).run()
    finally:
        gc.set_threshold(*thresholds)


def _profiles(earlier: Setup, now: float) -> dict[str, Family]:
    """Simulate earlier runs and keep only their cache profiles, so no policy learns run times."""
    (simulation := Simulation(earlier)).run()
    return {
        name: Family(profiles=tuple(replace(profile, at=now) for profile in family.profiles))
        for name, family in simulation.families.items()
    }


class Simulation:
    def __init__(self, setup: Setup, progress: Callable[[int], None] = lambda n: None) -> None:
        self.setup, self._progress = setup, progress
        self._now = setup.jobs[0].submitted_at
        self._executions: dict[str, Execution] = {}
        self._policy = setup.instance or make_policy(setup.settings.policy)
        if isinstance(self._policy, Srtf):
            self._policy = Srtf(lambda job: self._executions[job.id].remaining_seconds(self._now))
        records = Records(families=_profiles(setup.earlier, self._now) if setup.earlier else {})
        self._cluster = Cluster(setup.settings, self._policy, records, self._now, explains=False)
        self._state = self._cluster.state
        self._state.lengths.is_pooled = not setup.is_cold
        #: Whether a job's speed depends on which of the cluster's GPUs it gets.
        self._types_matter = len(
            {name for node in setup.nodes for name in node.gpu_types}
        ) > 1 and any(job.work.by_gpu_type for job in setup.jobs)
        self._gpus_per_node = max(1, *(len(node.gpus) for node in setup.nodes))
        self.ideal_step_times = [self._ideal_step_time(job, job.spec) for job in setup.jobs]
        usual = median(sum(step_time.epoch_seconds) for step_time in self.ideal_step_times)
        self._tick = min(max(usual / 10, _TICK_SECONDS[0]), _TICK_SECONDS[1])
        self._network, self._memory = Network(), Memory(setup.nodes)
        #: When each job that is being profiled will have its profile.
        self._trials: dict[str, float] = {}
        self._recorder = ResultRecorder(setup)
        #: A heap of (time, order, job, version) for the ends of epochs.
        self._ends: list[tuple[float, int, str, int]] = []
        self._pushed = 0
        #: The jobs with reports that have not been delivered, because nothing needed them yet.
        self._unheard: dict[str, None] = {}
        self._pass_at = math.inf
        #: The batch size that each running job has been told, and when a job last changed.
        self._batches: dict[str, int | None] = {}
        self._changed_at = self._now
        self.finished_at: dict[str, float] = {}

    @property
    def result(self) -> Result:
        """The result so far."""
        return self._recorder.result()

    def underway(self) -> Iterable[Execution]:
        return self._executions.values()

    def share_left(self, job_id: str) -> float:
        return 1 - self._executions[job_id].share_done(self._now)

    @property
    def families(self) -> dict[str, Family]:
        return self._state.families

    @property
    def now(self) -> float:
        return self._now

    def _ideal_step_time(self, traced: TraceJob, spec: JobSpec) -> StepTime:
        return traced.work.step_time(spec.shape, packed(spec, self._gpus_per_node))

    def _step_time(self, job: Job) -> StepTime:
        """A job on several types of GPU goes at the pace of the slowest."""
        work, tasks = self._executions[job.id].traced.work, job.attempts[-1].tasks
        pooled, types = self.setup.pooled, {job.attempts[-1].gpu_type}
        nodes = (
            packed(job.spec, self._gpus_per_node) if pooled else [t.allocation.node for t in tasks]
        )
        for held in (task.allocation for task in tasks) if job.spec.mix_gpus else ():
            types.update(
                self._state.node_infos[held.node].node.spec.gpu_types[s] for s in held.gpu_slots
            )
        each = (step_time_on(work, name)(job.spec.shape, nodes) for name in sorted(types))
        found = max(each, key=lambda step_time: step_time.epoch_seconds[0])
        return found._replace(remote_mb=()) if pooled else found

    def run(self) -> Result:
        jobs, arrived = self.setup.jobs, 0
        for node in self.setup.nodes:
            self._send(events.NodeJoined(node, Reading()), node.name)
        while arrived < len(jobs) or self._state.jobs:
            arrival = jobs[arrived].submitted_at if arrived < len(jobs) else math.inf
            end = self._ends[0][0] if self._ends else math.inf
            self._now = min(arrival, end, self._pass_at, *self._trials.values())
            self._end_epochs()
            self._end_trials()
            while arrived < len(jobs) and jobs[arrived].submitted_at <= self._now:
                self._arrive(arrived)
                arrived += 1
            if self._now >= self._pass_at:
                self._decide()
                if self._state.queue and not self._state.active and arrived == len(jobs):
                    stuck = next(iter(self._executions.values())).traced.name
                    raise MlschedError(f"job {stuck} does not start on an empty cluster")
            self._share_network()
            for job_id, slowdown in self._memory.take_changes().items():
                self._slow(job_id, slowdown)
        return self._recorder.result()

    def _send(self, event: events.Event, sender: str) -> None:
        self._cluster.handle(events.Envelope(event, sender, self._now))

    def _want_pass(self, at: float) -> None:
        if (period := self.setup.round_seconds) and at < math.inf:
            at = period * math.ceil(round(at / period, 9))
        self._pass_at = min(self._pass_at, max(self._now, round(at, DIGITS)))

    def _arrive(self, index: int) -> None:
        traced = self.setup.jobs[index]
        # Numbered across all users, since among equals the lower number goes first.
        job_id = ids.job_id(traced.user, number := index + 1)
        self._executions[job_id] = Execution(
            traced, self.ideal_step_times[index], traced.spec.is_elastic or self._types_matter
        )
        self._send(events.Submitted(number, traced.spec), traced.user)
        if job_id not in self._state.jobs:
            raise MlschedError(f"job {traced.name}: {self._state.changes.jobs[job_id].message}")
        self._recorder.note_queue(self._now, len(self._state.queue))
        self._want_pass(self._now)

    def _await_epoch(self, job_id: str, execution: Execution) -> None:
        self._pushed += 1
        heapq.heappush(self._ends, (execution.epoch_end(), self._pushed, job_id, execution.version))

    def _end_epochs(self) -> None:
        while self._ends and self._ends[0][0] <= self._now:
            _, _, job_id, version = heapq.heappop(self._ends)
            execution = self._executions.get(job_id)
            if execution is None or execution.version != version:
                continue
            job = self._state.jobs[job_id]
            execution.end_epoch(self._now, self.setup.has_rules or self._policy.reads_reports)
            if execution.done:
                self._end(job, None)
                continue
            if job.spec.has_rule:
                self._deliver(job)
            elif execution.unsent:
                self._unheard[job_id] = None
            if job.state is State.STOPPING:
                self._end(job, job.attempts[-1].stop)
                continue
            self._await_epoch(job_id, execution)
            if self._state.queue and self._policy.reads_reports:
                self._want_pass(self._now + self._tick)

    def _end_trials(self) -> None:
        for job_id in [job_id for job_id, at in self._trials.items() if at <= self._now]:
            del self._trials[job_id]
            task = self._state.jobs[job_id].attempts[-1].tasks[0]
            self._send(
                events.Profiled(task.key, self._memory.profile(job_id)), task.allocation.node
            )
            self._memory.touch(job_id)
            self._want_pass(self._now)

    def _deliver(self, job: Job) -> None:
        execution, task = self._executions[job.id], job.attempts[-1].tasks[0]
        self._unheard.pop(job.id, None)
        if samples := execution.unsent:
            execution.unsent = []
            report = events.Reported(task.key, task.metrics_offset + 1, samples)
            self._send(report, task.allocation.node)

    def _decide(self) -> None:
        state, cluster = self._state, self._cluster
        for job in list((state.active if self._types_matter else state.elastic).values()):
            if job.attempt:
                self._executions[job.id].report_step(self._now)
                self._deliver(job)
        if state.queue and self._policy.reads_reports:
            for job_id in list(self._unheard):
                self._deliver(state.jobs[job_id])
        for _ in range(_FOLLOW_UPS):
            state.take_changes()
            busy, began = self._has_choices(), time.perf_counter()
            cluster.schedule(self._now)
            if busy:
                self._recorder.note_pass(time.perf_counter() - began)
            if cluster.policy_error:
                raise MlschedError(f"{state.settings.policy} failed: {cluster.policy_error[1]}")
            for job in state.take_changes().jobs.values():
                if job.state is State.STARTING:
                    self._start(job)
                elif job.state is State.RUNNING and job.spec.batch != self._batches[job.id]:
                    execution, self._batches[job.id] = self._executions[job.id], job.spec.batch
                    execution.change_step_time(self._step_time(job), self._now)
                    self._await_epoch(job.id, execution)
                    self._changed_at = self._now
            if not state.stopping:
                break
            for job in list(state.stopping.values()):
                if job.attempts[-1].stop:
                    self._end(job, job.attempts[-1].stop)
                else:
                    self._halt(job)
                    self._obey_suspension(job)
        self._recorder.note_queue(self._now, len(state.queue))
        self._pass_at = math.inf
        self._plan_next_pass()

    def _plan_next_pass(self) -> None:
        state, soon = self._state, self._now + self._tick
        if state.queue:
            self._cluster.rank_due(self._now)
            review = state.rankings.next_at()
            self._want_pass(
                max(review, self._now + 1e-3 if self._policy.needs_exact_timers else soon)
            )
            if (
                state.settings.min_run_seconds
                or state.settings.min_run_startups
                or not state.active
            ):
                self._want_pass(soon)
        if state.elastic or self._may_move():
            # Passes get rarer while nothing changes.
            self._want_pass(
                self._now + max(min(self._tick, _ELASTIC_SECONDS), self._now - self._changed_at)
            )
        if state.contended:
            self._want_pass(max(soon, self._now + state.settings.overload_after_seconds))

    def _start(self, job: Job) -> None:
        execution, tasks = self._executions[job.id], job.attempts[-1].tasks
        work, delay = execution.traced.work, self.setup.restart_seconds
        if job.attempts[-1].suspension:
            self._obey_suspension(job)
        else:
            delay += work.startup_seconds
            for task in tasks:
                self._send(events.TaskStarted(task.key, 0, _SITE), task.allocation.node)
        if self.setup.has_free_moves:
            layout = (
                job.attempts[-1].gpu_type,
                sorted(Counter(t.allocation.node for t in tasks).values()),
            )
            if (layout, self._now) == (execution.layout, execution.stopped_at):
                delay = max(0.0, execution.warm_at - self._now)
            execution.layout = layout
        step_time, self._batches[job.id] = self._step_time(job), job.spec.batch
        self._changed_at = self._now
        execution.start(step_time, self._now, delay, job.attempts[-1].started_at or self._now)
        if step_time.remote_mb:
            rates = [mb / step_time.epoch_seconds[0] for mb in step_time.remote_mb]
            self._network.join(job.id, tasks, rates)
        if work.appetite:
            self._memory.join(job, work.appetite)
        if tasks[0].allocation.trial:
            windows = len(SAMPLED_SHARES) * self.setup.settings.profile_window_seconds
            self._trials[job.id] = self._now + self.setup.restart_seconds + windows
        self._await_epoch(job.id, execution)
        self._recorder.note_use(self._now, job, 1)

    def _obey_suspension(self, job: Job) -> None:
        notes = Notes(suspension=job.attempts[-1].suspension)
        for task in job.attempts[-1].tasks:
            self._send(events.TaskNoted(task.key, notes), task.allocation.node)

    def _halt(self, job: Job) -> None:
        execution, tasks = self._executions[job.id], job.attempts[-1].tasks
        self._deliver(job)
        execution.stop(self._now)
        self._network.leave(tasks)
        self._memory.leave(job.id)
        self._trials.pop(job.id, None)
        self._recorder.note_use(self._now, job, -1)

    def _end(self, job: Job, reason: Reason | None) -> None:
        self._halt(job)
        outcome = Outcome(0, reason)
        for task in job.attempts[-1].tasks:
            self._send(events.TaskEnded(task.key, 0, outcome), task.allocation.node)
        if job.state.finished:
            self.finished_at[job.id] = self._now
            self._progress(self._recorder.note_finish(job, self._executions.pop(job.id)))
        elif not job.spec.resumes:
            self._executions[job.id].lose_work()
        del self._batches[job.id]
        if self._has_choices():
            self._want_pass(self._now)

    def _has_choices(self) -> bool:
        return (
            bool(self._state.queue or self._state.contended or self._state.elastic)
            or self._may_move()
        )

    def _may_move(self) -> bool:
        return self._types_matter and self._cluster.may_move

    def _share_network(self) -> None:
        """Send readings after the pass, as happens live, so a migration sees the load behind it."""
        for node, reading, job_ids in self._network.take_changes():
            self._send(events.NodeMeasured(reading), node)
            if reading.contended:
                self._want_pass(self._now + self._tick)
            for job_id in job_ids:
                tasks = self._state.jobs[job_id].attempts[-1].tasks
                self._slow(job_id, self._network.slowdown(tasks))

    def _slow(self, job_id: str, slowdown: float) -> None:
        if (execution := self._executions[job_id]).slow_to(slowdown, self._now):
            self._await_epoch(job_id, execution)
