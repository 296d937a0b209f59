"""Retries, and nodes that fail, vanish or are taken away."""

import pytest

from mlsched.model import events
from mlsched.model.job import Outcome, Reason, State
from mlsched.model.members import Member, Role, Roster
from mlsched.model.node import CpuSlot, Reading
from mlsched.model.plan import Obstacle
from mlsched.model.submission import JobCounter
from mlsched.scheduling.resources.fit import accepts
from tests.scenario import Scenario, node_spec


def node_of(job):
    return job.attempt.tasks[0].allocation.node


def two_nodes():
    return Scenario(
        node_spec("n1", storage="a"), node_spec("n2", storage="b"), node_timeout_seconds=20
    )


def silence_n1(story, seconds=46):
    story.now += seconds
    story.measure("n2")
    story.after(0)


def test_retries_back_off_and_run_out():
    story = Scenario()
    job, waits = story.submit(retries=3), []
    for _ in range(3):
        story.end(job, Reason.EXIT_CODE, exit_code=1)
        failed_at = story.now
        while job.state is State.QUEUED:
            story.after(1)
        waits.append(story.now - failed_at)
    story.end(job, Reason.EXIT_CODE, exit_code=9)
    assert waits == [2, 4, 8]
    assert (job.state, job.exit_code, len(job.attempts)) == (State.FAILED, 9, 4)


def test_others_run_during_a_backoff_and_a_cancel_ends_it():
    story = Scenario()
    job, other = story.submit(retries=1), story.submit()
    story.end(job, Reason.OUT_OF_MEMORY)
    assert other.state is State.RUNNING
    story.cancel(job)
    story.end(other)
    story.after(10)
    assert (job.state, len(job.attempts)) == (State.CANCELLED, 1)


def test_a_diverged_job_is_not_retried():
    story = Scenario()
    job = story.submit(retries=3, stop="converged")
    story.report(job, [float("nan")] * 5)
    story.obey(job)
    assert job.reason is Reason.DIVERGED


def test_a_job_that_did_not_allow_it_waits_for_its_silent_node():
    story = two_nodes()
    job = story.submit()
    silence_n1(story, 86400)
    assert (job.state, node_of(job)) == (State.RUNNING, "n1")


@pytest.mark.parametrize("permission", [{"retries": 1}, {"preemptible": True}])
def test_a_restartable_job_moves_and_its_stale_attempt_stays_booked_until_it_is_gone(permission):
    story = two_nodes()
    job = story.submit(**permission)
    stale = job.attempt.tasks[0].key
    silence_n1(story)
    story.after(2)
    assert node_of(job) == "n2"
    story.measure("n1")
    other = story.submit()
    assert other.state is State.QUEUED
    story.send(events.TaskEnded(stale, 0, Outcome(137, Reason.NODE_LOST)), "n1")
    assert (job.state, other.state) == (State.RUNNING, State.RUNNING)


def test_work_that_a_lost_node_finished_is_not_done_again():
    story = two_nodes()
    job, _ = story.submit(retries=1), story.submit()
    stale = job.attempt.tasks[0].key
    silence_n1(story)
    story.send(events.TaskEnded(stale, 38, Outcome(0, run_seconds=8)), "n1")
    assert (job.state, job.finished_at - job.started_at) == (State.SUCCEEDED, 8)


def test_time_without_a_scheduler_is_not_held_against_a_node():
    story = two_nodes()
    job = story.submit(retries=1)
    story.cluster.watching_since = story.now + 3600
    story.after(3610)
    assert (job.state, len(job.attempts)) == (State.RUNNING, 1)


def test_forgetting_a_node_fails_its_jobs_and_frees_those_tied_to_its_disk():
    story = two_nodes()
    tied = story.submit(retries=1)
    story.end(tied, Reason.EXIT_CODE, saved_state=True)
    doomed = story.submit()
    story.after(2)
    assert Obstacle.CHECKPOINT_ELSEWHERE in story.wait_of(tied).obstacles
    story.send(events.NodeForgotten("n1"), "")
    assert (doomed.state, doomed.reason, node_of(tied)) == (State.FAILED, Reason.NODE_LOST, "n2")


def test_a_drained_node_finishes_its_job_and_takes_no_more():
    story = Scenario(node_spec(cpus=2))
    running = story.submit()
    story.send(events.NodeDrained("n1", "new fan"), "")
    waiting = story.submit()
    assert (running.state, waiting.state) == (State.RUNNING, State.QUEUED)
    story.send(events.NodeDrained("n1", None), "")
    assert waiting.state is State.RUNNING


def test_a_node_that_fails_every_launch_is_rested_and_costs_no_job_an_attempt():
    story = Scenario(node_spec("n1"), node_spec("n2"))
    story.broken = {"n1"}
    first, second = story.submit(), story.submit()
    assert (node_of(first), len(first.attempts), second.state) == ("n2", 1, State.QUEUED)
    assert "3 launches in a row failed: no space" in story.state.node_infos["n1"].node.trouble(
        story.now
    )
    story.broken = set()
    story.after(301)
    assert (node_of(second), story.state.node_infos["n1"].node.faults) == ("n1", 0)


def test_bookings_follow_their_devices_when_a_node_returns_with_others():
    story = Scenario(node_spec(cpus=[CpuSlot(1, 1)]))
    first = story.submit()
    story.send(events.NodeJoined(node_spec(cpus=2), Reading()), "n1")
    assert [job.attempt.tasks[0].cpus for job in (first, story.submit())] == [(1,), (0,)]


def test_a_users_typos_rest_no_node():
    story = Scenario()
    for _ in range(10):
        story.end(story.submit(), Reason.LAUNCH_FAILED, message="command not found")
    assert story.submit().state is State.RUNNING


def test_the_queue_limit_is_per_user():
    story = Scenario(queue_limit=2)
    states = [story.submit(user=user).reason for user in ("ann", "ann", "ann", "bob")]
    assert states == [None, None, Reason.REJECTED, None]


def test_each_number_is_taken_once_in_any_order():
    counter = JobCounter()
    assert [counter.take(n) for n in (5, 2, 5, 1, 2, 4, 3, 3, 6)] == [1, 1, 0, 1, 0, 1, 1, 0, 1]
    assert counter.gaps == []


ALONE = Roster(machine="here")
SHARED = Roster(
    {"ann": Member(Role.USER, "a.smith"), "bob": Member(Role.USER, "bob")}, True, "here"
)


@pytest.mark.parametrize(
    ("node", "roster", "accepted"),
    [
        ({"is_root": True, "machine": "here"}, ALONE, {"ann", "bob", "root"}),
        ({"is_root": True, "machine": "far"}, ALONE, set()),
        ({"is_root": True, "machine": "here", "trust_all": True}, SHARED, {"ann", "bob"}),
        ({"is_root": True, "owner": "ann"}, SHARED, {"ann"}),
        ({"account": "a.smith"}, ALONE, {"ann", "bob", "root"}),
        ({"account": "a.smith"}, SHARED, {"ann"}),
        ({"account": "a.smith", "owner": "bob"}, SHARED, {"bob"}),
        ({"account": "svc", "trust_all": True}, SHARED, {"ann", "bob", "root"}),
    ],
)
def test_whose_jobs_a_node_takes(node, roster, accepted):
    assert {u for u in ("ann", "bob", "root") if accepts(node_spec(**node), u, roster)} == accepted
