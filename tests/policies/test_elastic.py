import pytest

from mlsched.model import events
from mlsched.model.family import Speed
from mlsched.model.job import Reason, State
from mlsched.model.plan import Plan
from mlsched.model.spec import Shape
from mlsched.scheduling.policies.auto import Auto
from mlsched.scheduling.predict.speed import SpeedModel
from tests.policies.test_baselines import under
from tests.scenario import Scenario, node_spec


def train(story, job, speedup=lambda workers: workers, **measured):
    """Half a minute at a second a step on one worker."""
    first, steps = (job.progress.step or 0) + 1, 30 * speedup(job.spec.workers)
    began = job.attempt.run_seconds(story.now)
    samples = [
        events.Sample(first, began + 0.1, **measured),
        events.Sample(first + steps, began + 30.1, **measured),
    ]
    story._from_node(job, lambda task: events.Reported(task.key, task.metrics_offset + 1, samples))


def settle(story, *jobs, rounds=8, **how):
    """Their workers, once they have trained and obeyed for a while."""
    for _ in range(rounds):
        for job in jobs:
            if job.state is State.RUNNING:
                train(story, job, **how)
        story.after(30)
        for job in jobs:
            if job.state is State.STOPPING:
                story.obey(job)
    return [job.spec.workers if job.attempt else 0 for job in jobs]


@pytest.mark.parametrize("policy", ["auto", "drf", "tetris", "optimus"])
def test_a_job_grows_into_free_room_and_shrinks_for_one_that_waits(policy):
    story = under(policy, node_spec("a", cpus=2), node_spec("b", cpus=2))
    blocker = story.submit(workers=3)
    job = story.submit(workers="1:4", steps=10**6)
    assert settle(story, job) == [1]
    story.end(blocker)
    assert settle(story, job) == [4]
    other = story.submit(cpus=2)
    assert job.attempt.stop is Reason.RESIZED
    assert settle(story, job) == [2]
    assert (other.state, job.retries_used) == (State.RUNNING, 0)


@pytest.mark.parametrize("policy", ["auto", "drf", "tetris", "optimus"])
def test_no_job_is_kept_past_its_peak_speed(policy):
    story = under(policy, *(node_spec(name) for name in "abcdefgh"))
    job = story.submit(workers="1:8", steps=10**6)
    assert settle(story, job, rounds=30, speedup=lambda n: n if n <= 2 else 4 / n) == [2]
    attempts = len(job.attempts)
    settle(story, job, speedup=lambda n: 2)
    assert len(job.attempts) == attempts


def test_a_job_that_stopped_to_be_resized_keeps_its_smallest_size_against_anyone():
    story = Scenario(node_spec(cpus=2))
    job = story.submit(workers="1:2", steps=10**6, urgency=1)
    settle(story, job)
    urgent = [story.submit(urgency=10) for _ in range(3)]
    story.obey(job)
    assert (job.state, [each.state for each in urgent].count(State.RUNNING)) == (State.RUNNING, 1)


def test_the_shorter_job_gets_more_unless_the_longer_needs_it_for_a_deadline():
    for deadline, expected in ((None, [5, 1]), (30_000, [2, 4])):
        story = Scenario(node_spec(cpus=6))
        short = story.submit(workers="1:5", steps=20_000)
        long = story.submit(workers="1:5", steps=100_000, deadline=deadline)
        assert settle(story, short, long) == expected


def test_a_job_about_to_end_is_not_restarted():
    story = Scenario(node_spec(cpus=2))
    blocker, job = story.submit(), story.submit(workers="1:2", steps=31.0)
    train(story, job)
    story.after(30)
    story.end(blocker)
    assert job.state is State.RUNNING


def test_the_batch_grows_with_the_noise_scale_and_takes_no_restart():
    for noise_scale, grows in ((1.0, False), (1e5, True)):
        story = Scenario()
        job = story.submit(batch="32:1024", steps=10**6)
        train(story, job, batch=32, iteration_seconds=1.0, noise_scale=noise_scale)
        assert (job.spec.batch > 32, len(job.attempts)) == (grows, 1)


def test_a_later_run_starts_at_the_size_that_its_family_has_shown_to_be_best():
    story = Scenario(*(node_spec(name) for name in "abcdefgh"))
    first = story.submit("train.py", workers="1:8", steps=10**6)
    assert first.spec.workers == 2
    assert settle(story, first) == [8]
    story.cancel(first)
    story.obey(first)
    assert story.submit("train.py", workers="1:8").spec.workers == 8


def test_the_model_finds_the_cost_of_crossing_nodes_between_its_observations():
    def truth(workers, nodes):
        return 8 / workers + 0.1 + (nodes > 1) * 0.5

    seen = tuple(
        Speed(w, 0, n, None, truth(w, n)) for w, n in ((1, 1), (2, 1), (4, 1), (8, 2), (16, 4))
    )
    for workers, nodes in ((3, 1), (6, 2), (12, 3)):
        found = SpeedModel(seen).iteration_seconds(Shape(workers), nodes)
        assert found == pytest.approx(truth(workers, nodes), rel=0.08)


def test_only_jobs_that_allow_it_leave_a_drained_node():
    story = Scenario(node_spec("a", cpus=2))
    plain, mover = story.submit(), story.submit(preemptible=True)
    story.after(10)
    story.send(events.NodeDrained("a", "repair"), "admin")
    assert mover.state is State.RUNNING  # it has nowhere to go
    story.join(node_spec("b", cpus=2))
    story.obey(mover)
    assert (plain.state, mover.attempt.tasks[0].allocation.node) == (State.RUNNING, "b")


@pytest.mark.parametrize("plan", [Plan(resizes=["ann-1"]), Plan(batches={"ann-1": 8})])
def test_the_core_refuses_to_resize_a_job_that_did_not_allow_it(plan):
    class Meddles(Auto):
        def plan(self, view):
            return plan

    story = Scenario(node_spec(cpus=2), policy=Meddles())
    job = story.submit(workers=2, preemptible=True)
    story.submit()
    story.after(60)
    assert job.state is State.RUNNING
    assert "not allow" in story.cluster.policy_error[1]


def test_the_ranks_of_a_job_that_is_stopping_to_shrink_are_kept_for_it():
    story = Scenario(node_spec(cpus=4))
    job = story.submit(workers="2:4", steps=10**6, urgency=1)
    assert settle(story, job) == [4]
    others = [story.submit(urgency=10) for _ in range(4)]
    story.obey(job)
    assert (job.state, job.spec.workers) == (State.RUNNING, 2)
    assert [each.state for each in others].count(State.RUNNING) == 2


def test_a_stream_of_elastic_jobs_does_not_keep_a_large_one_out():
    story = Scenario(node_spec(cpus=2), reserve_after_seconds=3600)
    first, second = story.submit(), story.submit()
    large = story.submit(cpus=2)
    story.after(3600)
    later = story.submit(workers="1:2")
    story.end(first)
    assert later.state is State.QUEUED
    story.end(second)
    assert large.state is State.RUNNING


@pytest.mark.parametrize("policy", ["auto", "drf", "tetris", "optimus"])
def test_the_job_that_shrinks_is_the_one_on_the_node_that_is_needed(policy):
    story = under(policy, node_spec("a", cpus=3), node_spec("b", cpus=3))
    jobs = [story.submit(workers="1:3", steps=10**6, require={"node": name}) for name in "ab"]
    assert settle(story, *jobs) == [3, 3]
    jobs.append(story.submit(workers="1:2", cpus=2, steps=10**6, require={"node": "b"}))
    assert settle(story, *jobs)[1:] == [1, 1]
    attempts = [len(job.attempts) for job in jobs]
    settle(story, *jobs)
    assert [len(job.attempts) for job in jobs] == attempts


def test_a_gang_stays_on_a_drained_node_that_alone_has_a_ranks_storage():
    story = Scenario(node_spec("a", storage="a"), node_spec("b", storage="b"))
    job = story.submit(workers=2, preemptible=True)
    story.join(node_spec("c", storage="b"))
    story.after(10)
    story.send(events.NodeDrained("a", "repair"), "admin")
    assert job.state is State.RUNNING


@pytest.mark.parametrize("policy", ["auto", "optimus"])
def test_a_long_job_finds_the_speed_beyond_a_dip_and_a_short_one_does_not_look(policy):
    def speedup(workers):
        return workers if workers <= 2 else workers / 5

    for steps, expected in ((10**6, 16), (1500, 2)):
        story = under(policy, *(node_spec(name, cpus=2) for name in "abcdefgh"))
        job = story.submit(workers="1:16", steps=steps)
        assert settle(story, job, rounds=20, speedup=speedup) == [expected]


@pytest.mark.parametrize("policy", ["auto", "dl2", "drf"])
def test_a_gpu_jobs_share_of_the_cores_neither_keeps_it_out_nor_keeps_it_restarting(policy):
    story = under(policy, node_spec(cpus=8, gpus=2))
    grown = story.submit(workers="2:8", steps=10**6)
    assert settle(story, grown) == [8]
    job = story.submit(workers="1:4", servers="0:4", gpus=1, steps=10**6)
    assert all(settle(story, grown, job))
    story.end(grown)
    settle(story, job, rounds=20)
    attempts = len(job.attempts)
    settle(story, job, rounds=40)
    assert len(job.attempts) == attempts
