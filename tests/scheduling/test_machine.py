"""The core under lost, repeated and reordered events, crashes of the scheduler, and silent nodes.

The nodes here are models that do what real ones do: compare their tasks with the store, and repeat
what the store does not reflect. The checks are made on what they really run.
"""

from collections import Counter

import msgspec
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from msgspec.structs import replace

from mlsched.model import events, ids
from mlsched.model.arrays import Array, ArrayRecord
from mlsched.model.job import Job, Outcome, Reason
from mlsched.model.messages import Notes
from mlsched.model.node import Node, Reading
from mlsched.model.settings import Settings
from mlsched.model.shares import Quota
from mlsched.model.submission import JobCounter, as_job, expand
from mlsched.scheduling import cluster
from mlsched.scheduling.cluster import Cluster
from mlsched.scheduling.invariants import violations
from mlsched.scheduling.policies.auto import Auto
from mlsched.scheduling.state import Records
from tests.scenario import SITE, decide, flattened, job_spec, node_spec

NODES = {
    "n1": node_spec("n1", cpus=2, gpus=1, storage="a"),
    "n2": node_spec("n2", cpus=3, gpus=1, storage="b"),
}
SETTINGS = Settings(min_run_seconds=5, reserve_after_seconds=60)
OPTIONS = st.fixed_dictionaries(
    {"cpus": st.integers(1, 2), "urgency": st.sampled_from([1, 5, 10])},
    optional={
        "gpus": st.just(1),
        "gpu_mem": st.just("7G"),
        "preemptible": st.just(True),
        "retries": st.integers(1, 2),
        "mem": st.just("30G"),
        "time": st.just("1m"),
        "stop": st.just("converged"),
        "workers": st.sampled_from([2, "1:3"]),
    },
).filter(lambda options: options.get("workers") != "1:3" or "gpu_mem" not in options)
ARRAYS = st.sampled_from([None, None, None, Array((0, 1)), Array((0, 1, 2), limit=1)])
ANY, NODE = st.integers(0, 1000), st.sampled_from(sorted(NODES))


def copy(value, kind):
    return msgspec.json.decode(msgspec.json.encode(value), type=kind)


class FaultyCluster(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now = 0.0
        self.store = {"jobs": {}, "nodes": {}, "counters": {}, "assignments": {}, "arrays": {}}
        self.cluster = Cluster(SETTINGS, Auto(), Records(), self.now)
        self.in_flight = []
        self.specs = {}
        self.running = {name: {} for name in NODES}
        self.results = {}
        self.notes = {}
        self.starts = Counter()
        for name in NODES:
            self.heartbeat(name)
        self.deliver_all()

    def send(self, event, sender):
        self.in_flight.append(events.Envelope(event, sender, self.now))

    def commit(self):
        decide(self.cluster, self.now)
        changes = self.cluster.state.take_changes()
        for job in changes.jobs.values():
            earlier = self.store["jobs"].get(job.id)
            assert not (earlier and earlier.state.finished), "a finished job was changed"
        for table, stored in self.store.items():
            for name, record in getattr(changes, table).items():
                stored.pop(name, None)
                if record is not None:
                    stored[name] = copy(record, type(record))

    @rule(
        user=st.sampled_from(["ann", "bob"]), options=OPTIONS, array=ARRAYS, promptly=st.booleans()
    )
    def submit(self, user, options, array, promptly):
        number = 1 + len({ids.array_of(job) for job in self.specs if ids.owner(job) == user})
        spec = replace(job_spec(**options), expands=array)
        for job in expand(as_job(events.Submitted(number, spec), user, self.now)):
            self.specs[job.id] = spec
        self.send(events.Submitted(number, spec), user)
        if promptly:
            self.deliver(-1, again=False)
            self.all_nodes_act()

    @precondition(lambda self: self.specs)
    @rule(which=ANY, whole=st.booleans(), held=st.sampled_from([None, True, False]))
    def cancel_pause_or_release(self, which, whole, held):
        job = sorted(self.specs)[which % len(self.specs)]
        job = ids.array_of(job) if whole else job
        event = (
            events.CancelRequested(job) if held is None else events.Amended(job, held, pauses=True)
        )
        self.send(event, ids.owner(job))

    @rule(quota=st.sampled_from([None, Quota(cpus=2), Quota(jobs=1)]))
    def set_quota(self, quota):
        self.send(events.QuotaChanged("ann", quota), "")

    @precondition(lambda self: self.in_flight)
    @rule(which=ANY, again=st.booleans())
    def deliver(self, which, again):
        envelope = self.in_flight.pop(which % len(self.in_flight))
        self.cluster.handle(envelope)
        self.commit()
        if again:
            self.in_flight.append(envelope)

    @rule()
    def deliver_all(self):
        while self.in_flight:
            self.deliver(0, again=False)

    @precondition(lambda self: self.in_flight)
    @rule(which=ANY)
    def lose(self, which):
        """An acknowledged submission is on disk. Anything else may vanish."""
        if not isinstance(self.in_flight[which % len(self.in_flight)].event, events.Submitted):
            del self.in_flight[which % len(self.in_flight)]

    @rule(seconds=st.sampled_from([1, 10, 50]), heard=st.sets(NODE))
    def time_passes(self, seconds, heard):
        self.now += seconds
        for name in sorted(heard):
            self.heartbeat(name)
            self.deliver(-1, again=False)
        self.cluster.refresh_running()
        self.cluster.rank_due(self.now)
        self.cluster.check_nodes(self.now)
        self.commit()

    @rule()
    def scheduler_restarts(self):
        jobs = [job for job in self.store["jobs"].values() if not job.state.finished]
        records = Records(
            copy(jobs, list[Job]),
            copy(list(self.store["nodes"].values()), list[Node]),
            counters=copy(self.store["counters"], dict[str, JobCounter]),
            arrays={
                name: copy(record, ArrayRecord)
                for name, record in self.store["arrays"].items()
                if record.finished_at is None
            },
        )
        self.cluster = Cluster(SETTINGS, Auto(), records, self.now)

    @rule(name=NODE, drained=st.booleans())
    def drain_or_resume(self, name, drained):
        self.send(events.NodeDrained(name, "repair" if drained else None), "")

    def heartbeat(self, name):
        self.send(events.NodeJoined(NODES[name], Reading()), name)

    def end(self, name, key, outcome):
        self.running[name].pop(key, None)
        self.results[key] = outcome
        self.send(events.TaskEnded(key, 0, outcome), name)

    @rule(name=NODE, broken=st.booleans(), obeys=st.booleans())
    def node_acts(self, name, broken, obeys):
        for (node, key), order in list(self.store["assignments"].items()):
            if node != name:
                continue
            if key in self.results:
                self.end(name, key, self.results[key])
            elif key not in self.running[name] and (broken or order.stop):
                self.end(name, key, Outcome(None, Reason.DECLINED, "full" if broken else None))
            elif order.stop and obeys:
                self.end(name, key, Outcome(143, order.stop, saved_state=True))
            elif order.at_barrier:
                self.send(events.TaskReady(key), name)
            elif not order.started:
                self.starts[ids.split_task_key(key)[::2]] += key not in self.running[name]
                self.running[name][key] = order
                self.send(events.TaskStarted(key, 0, replace(SITE, suspends=True)), name)
            elif order.suspension != order.notes.suspension and obeys:
                self.follow_suspension(name, order, refuses=broken)

    def follow_suspension(self, name, order, refuses):
        if self.notes.get(order.key, Notes()).suspension < order.suspension:
            problem = "no" * (refuses and order.suspension % 2 and not self.is_frozen(order.key))
            self.notes[order.key] = Notes(suspension=order.suspension, suspension_problem=problem)
            self.running[name][order.key] = order
        self.send(events.TaskNoted(order.key, self.notes[order.key]), name)

    def is_frozen(self, key):
        return self.notes.get(key, Notes()).is_suspended

    @rule()
    def all_nodes_act(self):
        for name in NODES:
            self.node_acts(name, broken=False, obeys=True)

    def pick_task(self, which):
        tasks = sorted((name, key) for name in NODES for key in self.running[name])
        return tasks[which % len(tasks)]

    @precondition(lambda self: any(self.running.values()))
    @rule(which=ANY, reason=st.sampled_from([None, Reason.EXIT_CODE, Reason.SUPERVISOR_LOST]))
    def task_ends(self, which, reason):
        self.end(*self.pick_task(which), Outcome(int(bool(reason)), reason))

    @precondition(lambda self: any(self.running.values()))
    @rule(which=ANY, offset=st.integers(1, 3))
    def task_reports(self, which, offset):
        name, key = self.pick_task(which)
        samples = [events.Sample(step, step, loss) for step, loss in enumerate(flattened(30))]
        self.send(events.Reported(key, offset, samples), name)

    @invariant()
    def the_core_is_consistent(self):
        assert list(violations(self.cluster.state)) == []
        assert self.cluster.policy_error is None

    @invariant()
    def nothing_really_shares_a_core_or_overfills_a_gpu(self):
        for running in self.running.values():
            tasks = {key: order for key, order in running.items() if not self.is_frozen(key)}
            cores = [cpu for order in tasks.values() for cpu in order.cpus]
            assert len(cores) == len(set(cores))
            assert (
                sum(o.spec.gpu_mem_mib or 16_384 for o in tasks.values() if o.gpu_uuids) <= 16_384
            )

    @invariant()
    def no_job_starts_more_often_than_it_allows(self):
        for (job, _), count in self.starts.items():
            assert self.specs[job].is_restartable or count <= 1 + self.specs[job].retries

    def teardown(self):
        """Once the faults end, every job that was acknowledged finishes."""
        self.deliver_all()
        self.set_quota(None)
        for job in self.specs:
            self.send(events.Amended(job, held=False), ids.owner(job))
        for name in NODES:
            self.drain_or_resume(name, drained=False)
        for _ in range(3 * len(self.specs) + 3):
            self.time_passes(10, heard=NODES)
            self.all_nodes_act()
            self.deliver_all()
            self.all_nodes_act()
            for name, tasks in self.running.items():
                for key in [key for key in tasks if not self.is_frozen(key)]:
                    self.end(name, key, Outcome(0))
            self.deliver_all()
        assert {
            job: record.state.finished for job, record in self.store["jobs"].items()
        } == dict.fromkeys(self.specs, True)
        assert self.store["assignments"] == {}
        assert not any(
            node_info.allocations for node_info in self.cluster.state.node_infos.values()
        )


@pytest.mark.parametrize(("large", "examples"), [(cluster.LARGE, 120), (0, 60)])
def test_no_order_of_faults_breaks_a_guarantee(monkeypatch, large, examples):
    monkeypatch.setattr(cluster, "LARGE", large)
    stats = settings(
        max_examples=examples,
        stateful_step_count=80,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(FaultyCluster, settings=stats)
