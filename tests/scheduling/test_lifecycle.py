import msgspec
import pytest

from mlsched.model import events
from mlsched.model.job import Allocation, Job, Outcome, Priority, Reason, State
from mlsched.model.node import NodeState
from mlsched.model.plan import Plan, Start
from mlsched.scheduling.cluster import Cluster
from mlsched.scheduling.invariants import violations
from mlsched.scheduling.policies.auto import Auto
from mlsched.scheduling.state import Records
from tests.scenario import Scenario, job_spec, node_spec


def test_a_job_runs_and_frees_its_core_for_the_next():
    story = Scenario()
    first, second = story.submit(), story.submit()
    assert (first.state, second.state) == (State.RUNNING, State.QUEUED)
    story.end(first)
    assert (first.state, first.exit_code, second.state) == (State.SUCCEEDED, 0, State.RUNNING)


def test_resources_stay_booked_until_a_cancelled_job_is_gone():
    story = Scenario()
    first, second = story.submit(), story.submit()
    story.cancel(first)
    assert (first.state, second.state) == (State.STOPPING, State.QUEUED)
    story.obey(first)
    assert (first.state, second.state) == (State.CANCELLED, State.RUNNING)


def test_a_job_that_finished_before_the_cancel_arrived_has_succeeded():
    story = Scenario()
    job = story.submit()
    story.cancel(job)
    story.end(job)
    assert job.state is State.SUCCEEDED


def test_nobody_cancels_anothers_job():
    story = Scenario()
    job = story.submit(user="ann")
    story.send(events.CancelRequested(job.id), "bob")
    assert job.state is State.RUNNING


def test_a_node_speaks_only_for_its_own_tasks():
    story = Scenario(node_spec("n1"), node_spec("n2"))
    job = story.submit()
    story.send(events.TaskEnded(job.attempt.tasks[0].key, 0, Outcome(0)), "n2")
    assert job.state is State.RUNNING


def test_the_true_end_time_is_kept_when_the_news_is_late():
    story = Scenario()
    job = story.submit()
    story.after(32)
    story.send(events.TaskEnded(job.attempt.tasks[0].key, 24, Outcome(0)), "n1")
    assert job.finished_at - job.started_at == 8


def test_a_repeated_submission_makes_no_second_job():
    story = Scenario()
    story.end(story.submit())
    story.send(events.Submitted(1, job_spec()), "ann")
    assert story.state.jobs == {}


def test_the_scheduler_validates_again():
    story = Scenario()
    story.send(events.Submitted(1, msgspec.structs.replace(job_spec(), urgency=99)), "ann")
    job = story.jobs["ann-1"]
    assert (job.state, job.reason) == (State.FAILED, Reason.REJECTED)
    assert "urgency" in job.message


def test_a_node_cannot_make_a_job_run_again_by_claiming_a_preemption():
    story = Scenario()
    job = story.submit()
    story.end(job, Reason.PREEMPTED)
    assert job.state is State.FAILED


def test_a_silent_node_keeps_its_jobs_and_gets_no_more():
    story = Scenario(node_spec(cpus=2), node_timeout_seconds=20)
    running = story.submit()
    story.after(21)
    waiting = story.submit()
    assert story.state.node_infos["n1"].node.state is NodeState.UNREACHABLE
    assert (running.state, waiting.state) == (State.RUNNING, State.QUEUED)
    story.measure()
    assert waiting.state is State.RUNNING


def test_a_node_that_dies_as_the_clock_is_set_back_is_still_missed():
    story = Scenario(node_spec(), node_timeout_seconds=20)
    (node := story.state.node_infos["n1"].node).seen_at += 86400
    story.after(1)
    story.after(21)
    assert node.state is NodeState.UNREACHABLE


def test_a_job_keeps_its_length_when_the_clock_is_set_back():
    story = Scenario()
    (job := story.submit()).attempt.started_at += 86400
    story.end(job, run_seconds=300)
    assert job.run_seconds(0) == 300


def test_a_pause_ends_by_itself():
    story = Scenario()
    story.send(events.Paused(30), "")
    job = story.submit()
    assert job.state is State.QUEUED
    story.after(31)
    assert job.state is State.RUNNING


def test_a_new_scheduler_carries_on_from_the_records():
    story = Scenario()
    running, queued = story.submit(), story.submit()
    jobs = msgspec.json.decode(msgspec.json.encode([running, queued]), type=list[Job])
    records = Records(jobs, [story.state.node_infos["n1"].node], counters=story.state.counters)
    again = Cluster(story.state.settings, Auto(), records, story.now)
    again.schedule(story.now)
    assert list(violations(again.state)) == []
    assert [job.state for job in jobs] == [State.RUNNING, State.QUEUED]


class Raises(Auto):
    def plan(self, view):
        raise ZeroDivisionError("oops")


class Overbooks(Auto):
    def plan(self, view):
        return Plan([Start(job.id, (Allocation("n1", (0,)),)) for _, job in view.queued(set())])


class PreemptsAnyone(Auto):
    def plan(self, view):
        return Plan(
            preemptions=[job.id for job in view.holders(view.capacity()["n1"]).values()] or ["x"]
        )


class RanksBadly(Auto):
    def priority(self, job, view):
        return Priority(float("nan"))


@pytest.mark.parametrize(
    ("policy", "error"),
    [
        (Raises, "oops"),
        (Overbooks, "not free"),
        (PreemptsAnyone, "does not allow"),
        (RanksBadly, "nan"),
    ],
)
def test_a_faulty_policy_is_replaced_by_a_plain_order_and_shown(policy, error):
    story = Scenario(policy=policy())
    first, second = story.submit(), story.submit()
    assert (first.state, second.state) == (State.RUNNING, State.QUEUED)
    assert error in story.cluster.policy_error[1]
