"""Large clusters, where each round looks at a part of the queue."""

import random

import pytest

from mlsched.model import events
from mlsched.model.job import State
from mlsched.model.node import Reading
from mlsched.model.plan import Obstacle
from mlsched.model.shares import Quota
from mlsched.model.stats import ReportIntervals, intervals_for
from mlsched.scheduling import cluster, state
from mlsched.scheduling.passes import victims
from mlsched.scheduling.resources.capacity import Capacity
from tests.scenario import Scenario, is_preempted, node_spec


@pytest.fixture(autouse=True)
def _every_queue_is_large(monkeypatch):
    monkeypatch.setattr(cluster, "LARGE", 0)


def nodes(count, **hardware):
    return [node_spec(f"n{number}", **hardware) for number in range(count)]


def test_events_alone_start_the_most_urgent_job_that_fits():
    story = Scenario(*nodes(2, cpus=2))
    first, _ = story.submit(cpus=2), story.submit(cpus=2)
    plain, urgent = story.submit(cpus=2), story.submit(cpus=2, urgency=9)
    story.surveys = False
    story.end(first)
    assert (plain.state, urgent.state) == (State.QUEUED, State.RUNNING)


def test_a_round_that_is_cut_short_is_carried_on_until_all_is_full():
    story = Scenario(node_spec())
    jobs = [story.submit() for _ in range(60)]
    story.surveys = False
    story.join(node_spec("big", cpus=50))
    assert [job.state for job in jobs] == [State.RUNNING] * 51 + [State.QUEUED] * 9


def test_every_lane_is_told_why_it_waits():
    story = Scenario(*nodes(3, cpus=2, gpus=1))
    story.send(events.QuotaChanged("bob", Quota(jobs=1)), "")
    story.submit(user="bob", gpus=1, cpus=1)
    over = story.submit(user="bob")
    for _ in range(2):
        story.submit(gpus=1, cpus=1)
    waiting = [story.submit(user=user, gpus=1, cpus=1) for user in ("cy", "di")]
    assert story.wait_of(over).over_quota
    assert [story.wait_of(job).obstacles for job in waiting] == [{Obstacle.GPUS: 3}] * 2
    story.cancel(over)
    assert set(story.state.waits) == {job.job_class for job in waiting}


def test_a_user_at_a_quota_or_without_a_node_does_not_hold_up_the_same_demand_of_another():
    story = Scenario(node_spec("n1", cpus=2))
    story.send(events.QuotaChanged("ann", Quota(jobs=1)), "")
    story.submit()
    blocker = story.submit(user="bob")
    capped, other = story.submit(urgency=10), story.submit(user="bob")
    story.surveys = False
    story.end(blocker)
    assert (capped.state, other.state) == (State.QUEUED, State.RUNNING)


def test_a_stream_of_small_jobs_does_not_keep_a_large_one_out():
    story = Scenario(*nodes(3, cpus=2))
    small = [story.submit() for _ in range(6)]
    large = story.submit(cpus=2)
    story.after(3600)
    for _ in range(6):
        small.append(story.submit())
        story.end(next(job for job in small if job.state is State.RUNNING))
    assert large.state is State.RUNNING


def test_only_a_preemptible_job_gives_way_and_its_place_is_kept_for_the_one_that_asked():
    story = Scenario(*nodes(3))
    firm = [story.submit(urgency=1) for _ in range(2)]
    soft = story.submit(urgency=1, preemptible=True)
    story.after(500)
    urgent = story.submit(urgency=9)
    assert [is_preempted(job) for job in (*firm, soft)] == [False, False, True]
    later = story.submit(urgency=10)
    story.obey(soft)
    assert (urgent.state, later.state) == (State.RUNNING, State.QUEUED)


def test_nobody_is_preempted_where_that_would_not_make_room():
    story = Scenario(*nodes(2, cpus=2))
    jobs = [story.submit(urgency=1, preemptible=bool(number % 2)) for number in range(4)]
    assert len({job.attempt.tasks[0].allocation.node for job in jobs[1::2]}) == 2
    story.after(600)
    story.submit(cpus=2, urgency=10)
    assert not any(map(is_preempted, jobs))


def test_a_reporting_job_is_ranked_in_turn_and_its_record_can_wait_for_another_commit():
    story = Scenario(node_spec())
    job, _ = story.submit(), story.submit()
    story.after(1)
    before = job.priority.value
    story.report(job, [1.0] * 40)
    assert story.cluster.rank_due(story.now) == 0
    story.cluster.refresh_running()
    story.cluster.rank_due(story.now)
    assert job.priority.value < before
    assert job.id not in story.state.take_changes().jobs
    story.state.touch_reranked(10)
    assert job.id in story.state.take_changes().jobs
    assert not story.state.reranked


def test_victims_from_a_long_search_are_sought_again_once_they_have_gone(monkeypatch):
    monkeypatch.setattr(victims, "_LONG_SEARCH", -1)
    monkeypatch.setattr(victims, "_SEEDS", 0)
    story = Scenario(*nodes(3))
    soft = [story.submit(user="bob", urgency=1, preemptible=True) for _ in range(3)]
    story.after(500)
    for count in (1, 2):
        urgent = story.submit(user=f"user{count}")
        (victim,) = filter(is_preempted, soft)
        story.obey(victim)
        assert urgent.state is State.RUNNING
        soft.remove(victim)


def test_a_search_that_found_no_victim_does_not_outlast_its_round(monkeypatch):
    monkeypatch.setattr(victims, "_LONG_SEARCH", -1)
    story = Scenario(node_spec(), min_run_seconds=3)
    soft, _ = story.submit(urgency=1, preemptible=True), story.submit(urgency=9)
    story.after(2)
    assert not is_preempted(soft)
    story.after(1)
    assert is_preempted(soft)


def test_a_new_policy_is_committed_with_all_its_priorities():
    story = Scenario(node_spec())
    jobs = [story.submit() for _ in range(3)]
    story.use("fifo")
    assert story.state.take_changes().jobs.keys() == {job.id for job in jobs}


@pytest.mark.parametrize("policy", ["auto", "mlf-h", "fifo", "tiresias", "drf", "dl2"])
def test_a_mixed_load_runs_to_its_end(policy):
    chance, story = random.Random(0), Scenario(*nodes(6, cpus=4, gpus=2), min_run_seconds=5)
    story.use(policy)
    for _ in range(80):
        story.submit(
            user=chance.choice(["ann", "bob", "cy"]),
            cpus=chance.randint(1, 2),
            gpus=chance.randint(0, 2),
            urgency=chance.randint(1, 10),
            preemptible=chance.random() < 0.5,
            **chance.choice([{}, {}, {"workers": 3}, {"workers": "1:3"}]),
        )
    while story.state.jobs:
        assert story.state.active
        for job in [job for job in story.state.active.values() if job.state is State.STOPPING]:
            assert job.spec.is_restartable
            story.obey(job, saved_state=True)
        if running := [job for job in story.state.active.values() if job.state is State.RUNNING]:
            story.end(chance.choice(running))
        story.after(30)
    assert {job.state for job in story.jobs.values()} == {State.SUCCEEDED}


def test_nodes_speak_less_in_a_crowd_but_thrice_within_their_timeout():
    assert intervals_for(100, 400, 30) == ReportIntervals()
    crowded = intervals_for(10_000, 100_000, 30)
    assert (crowded.shipping_seconds, crowded.tail_share) == (20, 0.01)
    assert ReportIntervals().reading_seconds < crowded.reading_seconds <= 10


def test_a_scheduler_that_is_behind_blames_no_node_for_it():
    story = Scenario(node_spec(cpus=2), node_timeout_seconds=30, requeue_after_seconds=60)
    running = story.submit(retries=1)
    story.state.lag_seconds = 90
    story.after(100)
    assert (running.state, story.submit().state) == (State.RUNNING, State.RUNNING)
    story.state.lag_seconds = 0
    story.after(0)
    assert running.state is State.QUEUED


def test_a_wave_of_nodes_that_come_and_go_costs_few_surveys_of_them_all(monkeypatch):
    story = Scenario(node_spec(), node_timeout_seconds=30)
    jobs = [story.submit() for _ in range(700)]
    built = []
    monkeypatch.setattr(state, "Capacity", lambda *a: built.append(1) or Capacity(*a))

    def wave(act):
        built.clear()
        for node in nodes(1000)[2:]:
            story.now += 0.002
            act(node)
            story.cluster.schedule(story.now, story.cluster.budget())
        assert story.cluster.policy_error is None
        return len(built)

    def join(node):
        story.cluster.handle(
            events.Envelope(events.NodeJoined(node, Reading()), node.name, story.now)
        )

    assert wave(join) < 510  # up to 500 nodes, each counts at once
    story.after(1)
    assert all(job.attempts for job in jobs)
    story.now += 27
    assert 0 < wave(lambda node: story.state.capacity(story.now)) < 5
    story.after(2)
    assert len(story.state.capacity(story.now)) == 0
    assert wave(lambda node: (join(node), story.state.capacity(story.now))) < 5
    story.after(1)
    assert len(story.state.capacity(story.now)) == 998
