"""Arrays, holds and changes, in the pure core."""

import pytest
from msgspec.structs import replace

from mlsched.api.request import prepare
from mlsched.model import arrays, events
from mlsched.model.job import Reason, State
from tests.scenario import Scenario, node_spec


def submit_array(story, command=("train.py", "{x}"), user="ann", shape=(), **options):
    number = story.state.counter(user).highest + 1
    spec = replace(prepare(list(command), options).spec, **dict(shape))
    story.send(events.Submitted(number, spec), user)
    return [job for job in story.jobs.values() if (job.user, job.number) == (user, number)]


def states(jobs):
    return "".join(job.state[0] for job in sorted(jobs, key=lambda job: job.serial))


def test_jobs_start_by_index_and_within_the_cap_also_after_a_restart():
    story = Scenario(node_spec(cpus=8))
    jobs = submit_array(story, array="0-11%2")
    assert states(jobs) == "rr" + "q" * 10
    story.end(jobs[1])
    assert states(jobs) == "rsr" + "q" * 9
    story.restart()
    story.after(1)
    jobs = sorted(story.jobs.values(), key=lambda job: job.serial)
    assert states(jobs) == "rsr" + "q" * 9
    for index in range(2, 10):
        story.end(jobs[index])
    assert states(jobs) == "r" + "s" * 9 + "rq"
    assert story.submit().state is State.RUNNING


def test_a_held_job_gives_its_place_under_the_cap_to_the_next():
    story = Scenario()
    blocker, jobs = story.submit(), submit_array(story, array="0-2%1")
    story.send(events.Amended(jobs[0].id, held=True), "ann")
    story.end(blocker)
    assert states(jobs) == "qrq"
    story.send(events.Amended("ann-2", held=False), "ann")
    story.end(jobs[1])
    story.end(jobs[2])
    assert states(jobs) == "rss"


def test_cancelling_an_array_starts_none_of_its_jobs_and_is_for_its_owner():
    story = Scenario(node_spec(cpus=2))
    jobs = submit_array(story, array="0-4%3")
    story.send(events.CancelRequested("ann-1"), "bob")
    story.send(events.Amended("ann-1", held=True), "bob")
    assert states(jobs) == "rrqqq"
    assert not any(job.held for job in jobs)
    story.send(events.CancelRequested("ann-1"), "ann")
    story.obey(jobs[0])
    story.obey(jobs[1])
    assert states(jobs) == "ccccc"
    assert [len(job.attempts) for job in jobs] == [1, 1, 0, 0, 0]
    assert story.state.arrays == {}


@pytest.mark.parametrize(
    ("condition", "reason", "runs"),
    [
        (None, None, True),
        (None, Reason.EXIT_CODE, False),
        ("any", Reason.EXIT_CODE, True),
        ("failure", Reason.EXIT_CODE, True),
        ("failure", None, False),
    ],
)
def test_a_job_may_come_after_a_whole_array(condition, reason, runs):
    story = Scenario(node_spec(cpus=3))
    jobs = submit_array(story, array="0-1")
    later = story.submit(
        after="ann-1", shape={"conditions": {"ann-1": condition} if condition else {}}
    )
    story.end(jobs[0], reason)
    assert later.state is State.QUEUED
    story.end(jobs[1])
    assert (later.state, later.reason) == (
        (State.RUNNING, None) if runs else (State.FAILED, Reason.DEPENDENCY_FAILED)
    )


def test_an_array_that_fails_its_dependency_fails_those_after_it():
    story = Scenario()
    first, jobs = story.submit(), submit_array(story, array="0-2%1", after="ann-1")
    last = story.submit(after="ann-2")
    story.end(first, Reason.EXIT_CODE)
    assert states([*jobs, last]) == "ffff"


@pytest.mark.parametrize(
    "shape",
    [
        {"expands": arrays.Array(())},
        {"expands": arrays.Array((1, 1))},
        {"expands": arrays.Array((-1,))},
        {"expands": arrays.Array(tuple(range(20_000)))},
        {"expands": arrays.Array((0,), limit=0)},
        {"expands": arrays.Array((0, 1), names=("x",), points=(("a",),))},
        {"expands": None, "element": arrays.Element(3)},
        {"after": ("ann-1.0",)},
    ],
)
def test_a_forged_array_is_rejected(shape):
    (job,) = submit_array(Scenario(), array="0-1", shape=shape)
    assert (job.id, job.reason) == ("ann-1", Reason.REJECTED)


def test_an_array_counts_whole_against_the_queue_limit():
    (job,) = submit_array(Scenario(queue_limit=5), array="0-5")
    assert "queue_limit" in job.message


def test_no_job_of_an_array_is_stopped_unless_it_asked():
    story = Scenario(node_spec(cpus=2))
    good, bad = submit_array(story, array="0-1", steps=27)
    story.report(good, [1.0] * 20)
    story.report(bad, [9.0] * 20)
    assert states([good, bad]) == "rr"


def test_a_change_of_urgency_or_deadline_reorders_the_queue():
    story = Scenario()
    running, first, second, third = (story.submit() for _ in range(4))
    story.send(events.Amended(third.id, urgency=10), "ann")
    story.send(events.Amended(second.id, deadline_at=story.now + 700), "ann")
    story.send(events.Amended(third.id, deadline_at=story.now + 700), "ann")
    story.send(events.Amended(third.id, deadline_at=0), "ann")
    assert third.spec.deadline_at is None
    assert min(second.priority.value, third.priority.value) > first.priority.value
    story.end(running)
    assert first.state is State.QUEUED


def test_a_hold_outlasts_a_dependency_and_a_retrys_delay():
    story = Scenario(node_spec(cpus=2))
    flaky, later = story.submit(retries=1), story.submit(after="ann-1", hold=True)
    story.end(flaky, Reason.EXIT_CODE)
    story.send(events.Amended(flaky.id, held=True), "ann")
    story.after(60)
    assert flaky.state is State.QUEUED
    story.send(events.Amended(flaky.id, held=False), "ann")
    story.end(flaky)
    assert later.state is State.QUEUED
    story.send(events.Amended(later.id, held=False), "ann")
    assert later.state is State.RUNNING
