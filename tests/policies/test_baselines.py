import pytest

from mlsched.model.job import State
from mlsched.registry import POLICIES
from mlsched.scheduling.policies.base import make_policy
from tests.scenario import Scenario, falling, flattened, is_preempted, node_spec


def under(policy, *nodes, **settings):
    story = Scenario(*nodes, **settings)
    story.use(policy)
    return story


@pytest.mark.parametrize("policy", POLICIES)
def test_no_policy_preempts_or_stops_a_job_that_did_not_allow_it(policy):
    story = under(policy)
    job = story.submit(urgency=1)
    story.report(job, flattened(99))
    story.measure(contended=("memory",))
    story.submit(urgency=10, time="1s")
    story.after(30 * 86400)
    assert job.state is State.RUNNING


def test_fifo_lets_nobody_pass_and_says_who_is_in_the_way():
    story = under("fifo", node_spec(cpus=2))
    story.submit(cpus=9)  # fits nowhere, so it holds up nobody
    first, big, small = story.submit(), story.submit(cpus=2), story.submit(urgency=10)
    assert (first.state, story.wait_of(small).job) == (State.RUNNING, big.id)


@pytest.mark.parametrize("policy", ["fair", "gandiva"])
def test_jobs_take_turns(policy):
    story = under(policy, turn_seconds=100)
    first, second = story.submit(preemptible=True), story.submit(preemptible=True)
    for running, rest in ((first, 1), (second, 2)):
        story.after(99)
        assert running.state is State.RUNNING
        story.after(rest)
        story.obey(running)
    assert first.state is State.RUNNING


def test_gandiva_keeps_jobs_of_one_size_together():
    story = under("gandiva", *(node_spec(name, cpus=4, gpus=4) for name in "abc"))
    jobs = [story.submit(gpus=gpus) for gpus in (1, 2, 1, 2)]
    assert [job.attempt.tasks[0].allocation.node for job in jobs] == list("abab")


@pytest.mark.parametrize("policy", ["slaq", "hypersched"])
def test_the_job_with_the_least_to_gain_gives_way(policy):
    story = under(policy, node_spec(cpus=2), turn_seconds=100)
    flat, learner = (story.submit(preemptible=True, deadline="1d") for _ in range(2))
    story.report(flat, flattened(40))
    story.report(learner, falling(40))
    story.submit()
    story.after(100)
    assert (is_preempted(flat), is_preempted(learner)) == (True, False)


def test_graphene_takes_the_larger_job_first_unless_it_is_much_more_work():
    for time, expected in (("1m", 2), ("9h", 1)):
        story = under("graphene", node_spec(cpus=2))
        blocker = story.submit(cpus=2)
        jobs = {1: story.submit(time="2m"), 2: story.submit(cpus=2, time=time)}
        story.end(blocker)
        assert [size for size, job in jobs.items() if job.state is State.RUNNING] == [expected]


def test_live_srtf_goes_by_estimates():
    story = under("srtf")
    long = story.submit(preemptible=True, time="2h")
    story.after(60)
    story.submit()
    assert long.state is State.RUNNING
    story.submit(time="5m")
    assert is_preempted(long)


def test_a_new_policy_orders_the_queue_afresh():
    story = Scenario()
    blocker, older, urgent = story.submit(), story.submit(), story.submit(urgency=10)
    story.cluster.use("fifo", make_policy("fifo"), story.now)
    story.end(blocker)
    assert (older.state, urgent.state) == (State.RUNNING, State.QUEUED)
