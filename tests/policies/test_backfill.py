import pytest

from mlsched.model.job import State
from mlsched.model.plan import Obstacle
from mlsched.scheduling.resources import placing
from tests.scenario import Scenario, is_preempted, node_spec


def blocked_big_job(**running):
    """One of two cores is taken, and a job that needs both is first in the queue."""
    story = Scenario(node_spec(cpus=2), reserve_after_seconds=3600)
    first, big = story.submit(**running), story.submit(cpus=2, urgency=7)
    return story, first, big


def test_the_first_blocked_job_is_told_its_start():
    story, _, big = blocked_big_job(time="10m")
    assert (story.wait_of(big).node, story.wait_of(big).expected_start) == ("n1", story.now + 600)


def test_only_what_ends_in_time_is_backfilled():
    story, first, big = blocked_big_job(time="10m")
    long, short = story.submit(time="11m"), story.submit(time="9m")
    assert (long.state, short.state) == (State.QUEUED, State.RUNNING)
    story.end(short)
    assert story.wait_of(long).obstacles == {Obstacle.RESERVED: 1}
    assert story.wait_of(long).reserved_for == big.id
    story.end(first)
    assert big.state is State.RUNNING


def test_jobs_of_unknown_length_backfill_until_the_big_job_is_overdue():
    story, first, big = blocked_big_job()
    early = story.submit()
    assert early.state is State.RUNNING
    story.after(3600)
    late = story.submit()
    story.end(early)
    assert late.state is State.QUEUED
    story.end(first)
    assert big.state is State.RUNNING


def test_after_that_only_preemptible_ones_do_and_they_give_the_place_back():
    story, first, big = blocked_big_job()
    story.after(3600)
    filler = story.submit(preemptible=True, urgency=7)
    story.after(60)
    assert filler.state is State.RUNNING
    story.end(first)
    assert is_preempted(filler)
    story.obey(filler)
    assert (big.state, filler.state) == (State.RUNNING, State.QUEUED)


def test_what_the_big_job_will_not_need_stays_open():
    story = Scenario(node_spec(cpus=4, gpus=2), reserve_after_seconds=3600)
    story.submit(gpus=1, cpus=1)
    story.submit(gpus=2, cpus=2)
    story.after(7200)
    states = [story.submit(**options).state for options in ({"gpus": 1, "cpus": 1}, {}, {}, {})]
    assert states == [State.QUEUED, State.RUNNING, State.RUNNING, State.QUEUED]


def test_other_nodes_stay_open():
    story = Scenario(node_spec("big", cpus=2), node_spec("small"))
    story.submit(require={"node": "big"})
    story.submit(cpus=2)
    story.after(7200)
    assert story.submit().attempt.tasks[0].allocation.node == "small"


def test_a_stream_of_small_jobs_cannot_starve_a_big_one():
    story = Scenario(node_spec(cpus=4), reserve_after_seconds=600)
    small = [story.submit("small.py") for _ in range(4)]
    big = story.submit(cpus=4)
    while big.state is State.QUEUED:
        small.append(story.submit("small.py"))
        story.after(30)
        story.end(next(job for job in small if job.state is State.RUNNING))
        assert big.waited_seconds(story.now) < 1200


def test_a_job_that_fits_nowhere_blocks_nobody():
    story = Scenario(node_spec(cpus=2))
    story.submit(cpus=64)
    story.after(7200)
    assert story.submit().state is State.RUNNING


def test_a_round_looks_at_one_job_of_a_long_queue_of_equals(monkeypatch):
    story = Scenario()
    for _ in range(300):
        story.submit()
    looked_at, fit = [], placing.fit
    monkeypatch.setattr(placing, "fit", lambda job, *rest: looked_at.append(job) or fit(job, *rest))
    story.cluster.schedule(story.now)
    assert {job.id for job in looked_at} == {"ann-2"}


@pytest.mark.parametrize(("reserve_after", "least", "most"), [(None, 24, 300), (3600, 1, 4)])
def test_a_long_one_waits_about_as_long_as_it_would_delay_the_stream(reserve_after, least, most):
    story = Scenario(node_spec(cpus=8, gpus=8), reserve_after_seconds=reserve_after)
    earlier = story.submit("big.py", gpus=8)
    story.after(86400)
    story.end(earlier)
    small = [story.submit("small.py", gpus=1, time="2h") for _ in range(8)]
    big = story.submit("big.py", gpus=8)
    while big.state is State.QUEUED:
        story.after(900)
        small.append(story.submit("small.py", gpus=1, time="2h"))
        story.end(next(job for job in small if job.state is State.RUNNING))
        assert big.waited_seconds(story.now) < most * 3600
    assert big.waited_seconds(story.now) > least * 3600


def test_another_users_flood_does_not_lengthen_the_wait():
    story = Scenario(node_spec(cpus=2))
    flood = [story.submit(user="bob") for _ in range(200)]
    big = story.submit(cpus=2)
    story.after(3601)
    story.end(flood[0])
    story.end(flood[1])
    assert big.state is State.RUNNING


def test_a_job_that_is_predicted_to_end_in_time_is_backfilled():
    story = Scenario(node_spec(cpus=2), reserve_after_seconds=0)
    for command, seconds in [("short.py", 30), ("long.py", 86400)] * 8:
        job = story.submit(command)
        story.after(seconds)
        story.end(job)
    story.submit("long.py")
    story.submit("long.py", cpus=2, urgency=10)
    long, short = story.submit("long.py", urgency=1), story.submit("short.py", urgency=2)
    assert (long.state, short.state) == (State.QUEUED, State.RUNNING)
