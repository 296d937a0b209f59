from mlsched.model.job import Reason, State
from mlsched.model.plan import Obstacle
from mlsched.scheduling.lifecycle.eviction import loses_work
from tests.scenario import Scenario, falling, flattened, is_preempted, node_spec


def running_with(losses, story=None, **options):
    story = story or Scenario()
    job = story.submit(**{"preemptible": True, **options})
    story.report(job, losses)
    return story, job


def preempt(story, job, **outcome):
    """An urgent job takes its place when it may, and ends at once. Returns how long that took."""
    began, urgent = story.now, story.submit(urgency=10, deadline="1d")
    while not is_preempted(job):
        story.after(1)
    story.obey(job, **outcome)
    story.end(urgent)
    return story.now - began


def test_a_flattened_loss_gives_way_after_its_minimum_run():
    story, flat = running_with(flattened(60))
    fresh = story.submit()
    story.after(9)
    assert flat.state is State.RUNNING
    story.after(1)
    assert story.wait_of(fresh).replaces == (flat.id,)
    story.obey(flat)
    assert (flat.state, flat.reason, fresh.state) == (State.QUEUED, None, State.RUNNING)
    story.end(fresh)
    assert (flat.state, len(flat.attempts)) == (State.RUNNING, 2)


def test_a_falling_loss_keeps_its_place():
    story, learner = running_with(falling(60))
    story.submit()
    story.after(600)
    assert learner.state is State.RUNNING


def test_a_job_that_did_not_allow_it_is_never_preempted():
    story, flat = running_with(flattened(60), preemptible=False, urgency=1)
    story.submit(urgency=10)
    story.after(86400)
    assert flat.state is State.RUNNING


def test_a_slow_start_lengthens_the_minimum_run():
    story = Scenario()
    job = story.submit(preemptible=True)
    story.report(job, [1.0], seconds=60)
    assert preempt(story, job) == 300


def test_only_the_flattest_and_only_as_many_as_needed_give_way():
    story = Scenario(node_spec(cpus=3))
    jobs = [running_with(losses, story)[1] for losses in (falling(60), flattened(60), [])]
    story.submit(urgency=10)
    story.after(60)
    story.after(1)
    assert [is_preempted(job) for job in jobs] == [False, True, False]


def test_nobody_is_preempted_in_vain():
    story, flat = running_with(flattened(60), Scenario(node_spec(cpus=2)))
    story.submit()
    story.submit(cpus=2, urgency=10)
    story.after(60)
    assert flat.state is State.RUNNING


def test_the_cleared_place_is_kept_for_the_job_that_cleared_it():
    story, flat = running_with(flattened(60), Scenario(node_spec(cpus=2)))
    story.after(60)
    big, small = story.submit(cpus=2, urgency=10), story.submit()
    assert small.state is State.QUEUED
    story.obey(flat)
    assert big.state is State.RUNNING


def test_two_flat_jobs_do_not_trade_places():
    story, first = running_with(flattened(60))
    second = story.submit(preemptible=True)
    story.after(10)
    story.obey(first)
    story.report(second, flattened(60))
    for _ in range(300):
        story.after(1)
        assert second.state is State.RUNNING


def test_a_job_that_finishes_while_being_preempted_is_not_run_again():
    story, flat = running_with(flattened(60))
    story.submit()
    story.after(10)
    story.end(flat)
    assert flat.state is State.SUCCEEDED


def test_a_cancel_during_a_preemption_is_final():
    story, flat = running_with(flattened(60))
    story.submit()
    story.after(10)
    story.cancel(flat)
    story.end(flat, Reason.PREEMPTED)
    assert flat.state is State.CANCELLED


def test_a_job_that_resumes_may_be_preempted_again():
    story, job = running_with(flattened(60))
    preempt(story, job)
    story.report(job, [0.5] * 10, first_step=61)
    assert preempt(story, job) == 10


def test_a_job_that_restarts_from_zero_is_then_left_to_finish():
    for counted, first_step in ((False, 1), (True, 61)):
        story = Scenario()
        job = story.submit(preemptible=True)
        story.report(job, flattened(60), counted=counted)
        preempt(story, job)
        story.report(job, flattened(60), first_step=first_step, counted=counted)
        story.submit(urgency=10)
        story.after(86400)
        assert loses_work(job)
        assert job.state is State.RUNNING


def test_the_turns_of_a_silent_job_grow_until_any_length_fits():
    story = Scenario()
    job = story.submit(preemptible=True)
    assert [preempt(story, job) for _ in range(4)] == [10, 20, 60, 180]


def test_a_job_resumes_only_where_its_checkpoint_is():
    story = Scenario(node_spec("n1", storage="a"), node_spec("n2", storage="b"))
    _, flat = running_with(flattened(60), story)
    other = story.submit()
    story.submit()
    story.after(10)
    story.obey(flat, saved_state=True)
    story.end(other)
    assert story.wait_of(flat).obstacles == {Obstacle.CPUS: 1, Obstacle.CHECKPOINT_ELSEWHERE: 1}
