"""Task graphs, the ideal point, overload relief and load control."""

import pytest

from mlsched.model import events
from mlsched.model.job import Reason, State
from mlsched.model.spec import TaskSpec
from mlsched.scheduling.policies.terms import task_weights
from tests.policies.test_baselines import under
from tests.scenario import Scenario, falling, flattened, is_preempted, node_spec

CHAIN = (
    TaskSpec(0.5, (1,), {1: 50}),
    TaskSpec(0.3, (2,), {0: 50, 2: 9}),
    TaskSpec(0.2, (), {1: 9}),
)


def nodes_of(job):
    return [task.allocation.node for task in job.attempt.tasks]


def test_a_task_counts_for_its_children_and_so_lifts_its_job():
    story = under("mlf-h", node_spec(cpus=3))
    blocker = story.submit(cpus=3, time="1m")
    flat = story.submit(shape={"workers": 3, "graph": (TaskSpec(1 / 3),) * 3})
    chain = story.submit(shape={"workers": 3, "graph": CHAIN})
    expected = (0.5 + 0.8 * (0.3 + 0.8 * 0.2), 1 + 0.8 + 0.64)
    assert task_weights(chain.spec, 0.8)[0] == pytest.approx(expected)
    story.end(blocker)
    assert (chain.state, flat.state) == (State.RUNNING, State.QUEUED)


def test_the_ideal_point_is_the_idlest_node_unless_traffic_draws_a_task_to_its_peers():
    for weight, expected in ((1, "bbb"), (0, "bca")):
        story = under("mlf-h", *(node_spec(name, cpus=4) for name in "abc"), traffic_weight=weight)
        story.submit()
        assert nodes_of(story.submit(shape={"workers": 3, "graph": CHAIN})) == list(expected)


def test_tasks_start_together_or_not_at_all():
    story = Scenario(node_spec("a", cpus=2), node_spec("b", cpus=2))
    first, gang = story.submit(), story.submit(shape={"workers": 4})
    assert (gang.state, story.wait_of(gang).node) == (State.QUEUED, "a, b")
    story.end(first)
    assert nodes_of(gang) == list("aabb")


@pytest.mark.parametrize("policy", ["auto", "mlf-h", "gandiva"])
def test_the_job_that_uses_most_of_what_is_short_moves_off_an_overloaded_node(policy):
    story = under(policy, node_spec("a", cpus=3))
    jobs = [story.submit(preemptible=True) for _ in range(3)]
    story.join(node_spec("b", cpus=3))
    story.after(60)
    shares = {
        job.attempt.tasks[0].key: share for job, share in zip(jobs, (10, 70, 20), strict=True)
    }
    story.measure("a", contended=("network",), net_percent=100, task_net_percent=shares)
    assert [is_preempted(job) for job in jobs] == [False, True, False]
    story.measure("a", net_percent=30, contended=("network",))
    assert sum(map(is_preempted, jobs)) == 1


def test_with_nowhere_to_go_only_mlf_h_sends_a_job_back_to_the_queue():
    for policy, expected in (("auto", 0), ("mlf-h", 1)):
        story = under(policy, node_spec(cpus=2))
        jobs = [story.submit(preemptible=True) for _ in range(2)]
        story.after(60)
        story.measure(contended=("memory",))
        assert sum(map(is_preempted, jobs)) == expected


def test_a_fully_busy_node_triggers_nothing():
    story = under("mlf-h")
    job = story.submit(preemptible=True, under_load="converged")
    story.join(node_spec("idle"))
    story.after(3600)
    story.measure(cpu_percent=100, mem_used_mib=63_000)
    story.report(job, flattened(99))
    assert job.state is State.RUNNING


@pytest.mark.parametrize("rule", ["converged", "target"])
def test_a_rule_for_overload_applies_only_once_a_job_waits(rule):
    story = Scenario()
    job = story.submit(under_load=rule, target=1)
    story.report(job, flattened(60))
    assert job.state is State.RUNNING
    story.submit()
    story.report(job, [0.5], first_step=61)
    story.obey(job)
    assert (job.state, job.reason) == (State.SUCCEEDED, Reason(rule))
    assert "overloaded" in job.message


def test_a_job_that_could_not_use_its_place_is_no_reason_to_stop_one():
    story = Scenario(node_spec(cpus=8, gpus=1))
    job = story.submit(under_load="converged")
    story.submit(gpus=1, cpus=1)
    story.submit(gpus=1, cpus=1)
    story.submit(require={"disk": "fast"})
    story.report(job, flattened(60))
    assert job.state is State.RUNNING


def test_under_overload_a_job_that_still_learns_carries_on():
    story = Scenario()
    job = story.submit(under_load="converged")
    story.submit()
    story.report(job, falling(60))
    assert job.state is State.RUNNING


def test_a_job_on_a_drained_node_is_not_stopped_for_those_who_wait():
    story = Scenario()
    job = story.submit(under_load="converged")
    story.send(events.NodeDrained("n1", "repair"), "admin")
    story.submit()
    story.report(job, flattened(60))
    assert job.state is State.RUNNING


def test_a_job_is_not_moved_out_of_reach_of_its_checkpoint():
    story = Scenario(node_spec("a", storage="a"), node_spec("b", storage="b"))
    job = story.submit(preemptible=True)
    story.after(60)
    story.measure("a", contended=("cpu",))
    assert job.state is State.RUNNING


def test_mlf_h_moves_one_task_and_leaves_the_rest_where_they_were():
    story = under("mlf-h", *(node_spec(name, cpus=3) for name in "abc"))
    job = story.submit(shape={"workers": 3, "graph": CHAIN, "resumes": True}, preemptible=True)
    assert nodes_of(job) == ["a"] * 3
    story.after(120)
    story.measure("a", contended=("cpu",))
    story.obey(job)
    assert sorted(nodes_of(job)) == ["a", "a", "b"]


def test_no_wait_outweighs_all_else_under_mlf_h():
    story = under("mlf-h")
    blocker, old = story.submit(), story.submit(urgency=1)
    story.after(20 * 86400)
    urgent = story.submit(urgency=10)
    story.end(blocker)
    assert (old.state, urgent.state) == (State.QUEUED, State.RUNNING)
