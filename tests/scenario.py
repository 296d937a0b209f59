"""A builder for short, synchronous stories about the pure core."""

import msgspec
from msgspec.structs import replace

from mlsched.model import events
from mlsched.model.job import Outcome, Reason, Site, State
from mlsched.model.messages import Evidence, Notes
from mlsched.model.node import NODE_REVISION, CpuSlot, GpuSlot, NodeSpec, Reading
from mlsched.model.settings import Settings
from mlsched.scheduling.cluster import Cluster
from mlsched.scheduling.invariants import violations
from mlsched.scheduling.policies.base import make_policy
from mlsched.scheduling.state import Records
from mlsched.scheduling.view import View
from mlsched.spec.building import build_spec
from mlsched.spec.options import parse_options

SITE = Site(1, "/work", "/checkpoints")


def node_spec(name="n1", cpus=1, gpus=0, mem_mib=64_000, gpu_mem_mib=16_384, **fields):
    return NodeSpec(
        name,
        tuple(CpuSlot(i, i) for i in range(cpus)) if isinstance(cpus, int) else tuple(cpus),
        mem_mib,
        tuple(GpuSlot(i, f"GPU-{name}-{i}", "card", gpu_mem_mib) for i in range(gpus)),
        **{"revision": NODE_REVISION, **fields},
    )


def job_spec(command="train.py", now=0.0, **options):
    return build_spec([command], parse_options(options), "/work", now)


def falling(count, start=0):
    return [10 - 0.05 * step for step in range(start, start + count)]


def flattened(count):
    return [max(0.5, 3 - 0.5 * step) for step in range(count)]


def decide(cluster, now, surveys=True):
    """As the live scheduler does after events, and then at its tick."""
    cluster.react(now)
    while cluster.is_cut_short:
        cluster.react(now)
    if surveys and cluster.is_large:
        cluster.schedule(now, cluster.budget(cluster.begin_round(now)))


class Scenario:
    """Nodes here start their tasks at once, and end them when the story says so."""

    def __init__(self, *nodes, policy=None, **settings):
        self.now = 1000.0
        settings = Settings(**{"node_timeout_seconds": 1e9, **settings})
        self.cluster = Cluster(settings, policy or make_policy("auto"), Records(), self.now)
        self.state = self.cluster.state
        self.jobs = {}
        #: Nodes that fail every launch.
        self.broken = set()
        #: Nodes that answer nothing.
        self.silent = set()
        #: What the supervisors say of tasks that start from now on.
        self.site = SITE
        #: Whether a large cluster has a periodic round after each event.
        self.surveys = True
        self.expects_policy_error = policy is not None
        for node in nodes or [node_spec()]:
            self.join(node)

    def join(self, node):
        self.send(events.NodeJoined(node, Reading()), node.name)

    def restart(self):
        """Keep only what a scheduler stores. Jobs are new objects after this."""
        state = self.state
        kept = Records(
            list(state.jobs.values()),
            [node_info.node for node_info in state.node_infos.values()],
            counters=state.counters,
            arrays={name: array.record for name, array in state.arrays.items()},
            families=state.families,
            fair_shares=state.accounts.fair_shares,
        )
        records = msgspec.json.decode(msgspec.json.encode(kept), type=Records)
        self.cluster = Cluster(state.settings, self.cluster.policy, records, self.now)
        self.state = self.cluster.state
        self.jobs.update(self.state.jobs)

    def use(self, policy):
        self.cluster.use(policy, make_policy(policy), self.now)

    def send(self, event, sender):
        self.cluster.handle(events.Envelope(event, sender, self.now))
        self._settle()

    def _settle(self):
        while True:
            decide(self.cluster, self.now, self.surveys)
            tasks = [
                task
                for job in self.state.active.values()
                for task in job.attempt.tasks
                if not (task.site or task.outcome or task.allocation.node in self.silent)
                and not (job.attempt.at_barrier and task.ready and not job.attempt.stop)
            ]
            for task in tasks:
                node, refusal = task.allocation.node, Outcome(None, Reason.DECLINED, "no space")
                broken = node in self.broken
                attempt = self.state.jobs[task.key.rsplit(".", 2)[0]].attempt
                if attempt.at_barrier and attempt.stop and not broken:
                    broken, refusal = True, Outcome(None, Reason.DECLINED)
                if attempt.at_barrier and not broken:
                    ready = events.Envelope(events.TaskReady(task.key), node, self.now)
                    self.cluster.handle(ready)
                    continue
                news = (
                    events.TaskEnded(task.key, 0, refusal)
                    if broken
                    else events.TaskStarted(task.key, 0, self.site)
                )
                self.cluster.handle(events.Envelope(news, node, self.now))
            if not tasks:
                break
        self.jobs.update(self.state.take_changes().jobs)
        assert list(violations(self.state)) == []
        assert self.expects_policy_error or self.cluster.policy_error is None

    def submit(self, command=None, user="ann", shape=(), **options):
        """`shape` has fields of the spec that are set directly."""
        number = self.state.counter(user).highest + 1
        spec = replace(job_spec(command or f"job{number}.py", self.now, **options), **dict(shape))
        self.send(events.Submitted(number, spec), user)
        return self.jobs[f"{user}-{number}"]

    def after(self, seconds):
        self.now += seconds
        self.cluster.refresh_running()
        self.cluster.rank_due(self.now)
        self.cluster.check_nodes(self.now)
        self._settle()

    def _from_node(self, job, make_event, rank=0):
        task = job.attempt.tasks[rank]
        self.send(make_event(task), task.allocation.node)

    def note(self, job, *evidence, passed=0, rank=0):
        notes = Notes(tuple(map(Evidence, evidence)), passed)
        self._from_node(job, lambda task: events.TaskNoted(task.key, notes), rank)

    def report(
        self,
        job,
        losses=(),
        *,
        first_step=1,
        validation=(),
        counted=False,
        seconds=0.01,
        rank=0,
        saves=True,
        rate=None,
        **context,
    ):
        """Unless told otherwise, a job with a stop rule has shown that it saves."""
        if saves and job.spec.has_rule and not job.attempt.tasks[rank].notes.evidence:
            self.note(job, "asks", rank=rank)

        def value(series, index):
            return (
                None if not series else series[index] if series[index] == series[index] else "nan"
            )

        samples = [
            events.Sample(
                first_step + i,
                seconds * (i + 1),
                value(losses, i),
                value(validation, i),
                None,
                counted,
                context=events.Context(**context),
                rate=rate,
            )
            for i in range(len(losses or validation))
        ]
        self._from_node(
            job, lambda task: events.Reported(task.key, task.metrics_offset + 1, samples), rank
        )

    def end(self, job, reason=None, exit_code=0, rank=None, **fields):
        """One of its tasks, or all that still run."""
        outcome = Outcome(exit_code, reason, **fields)
        running = [index for index, task in enumerate(job.attempt.tasks) if not task.outcome]
        for index in running if rank is None else [rank]:
            self._from_node(job, lambda task: events.TaskEnded(task.key, 0, outcome), index)

    def obey(self, job, **fields):
        """The job stops as it was asked to."""
        assert job.state is State.STOPPING
        self.end(job, job.attempt.stop, **fields)

    def answer(self, job, problem="", rank=None):
        """Its supervisors carry out their order to suspend or resume it, or refuse."""
        notes = Notes(suspension=job.attempt.suspension, suspension_problem=problem)
        for index in range(len(job.attempt.tasks)) if rank is None else [rank]:
            self._from_node(job, lambda task: events.TaskNoted(task.key, notes), index)

    def pause(self, job):
        self.send(events.Amended(job.id, held=True, pauses=True), job.user)

    def release(self, job):
        self.send(events.Amended(job.id, held=False), job.user)

    def cancel(self, job):
        self.send(events.CancelRequested(job.id), job.user)

    def measure(self, node="n1", **reading):
        self.send(events.NodeMeasured(Reading(**reading)), node)

    def wait_of(self, job):
        return self.state.waits[job.job_class]

    def remaining(self, job):
        return View(self.state, self.now).remaining_seconds(job)


def is_preempted(job):
    return job.attempt is not None and job.attempt.stop is Reason.PREEMPTED
