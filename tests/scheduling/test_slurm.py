"""What Slurm's commands ask of the core: whole nodes, requeues, and further dependencies."""

import pytest

from mlsched.model import events
from mlsched.model.job import Reason, State
from mlsched.model.shares import Quota
from mlsched.model.spec import BatchScript
from tests.scenario import Scenario, node_spec
from tests.scheduling.test_arrays import states, submit_array

SCRIPT = {"script": BatchScript()}


def nodes_of(job):
    return [task.allocation.node for task in job.attempt.tasks]


def test_an_exclusive_job_waits_for_an_empty_node_and_takes_all_of_it():
    story = Scenario(node_spec(cpus=4, gpus=2), reserve_after_seconds=60)
    first, whole = story.submit(), story.submit(shape={"exclusive": True})
    story.after(100)
    later = story.submit()
    assert whole.state is later.state is State.QUEUED
    story.end(first)
    assert (len(whole.attempt.tasks[0].cpus), whole.attempt.tasks[0].gpus) == (4, (0, 1))
    assert later.state is State.QUEUED


def test_a_whole_node_must_be_within_the_quota():
    story = Scenario(node_spec("n1", cpus=8), node_spec("n2", cpus=2))
    story.send(events.QuotaChanged("ann", Quota(cpus=4)), "admin")
    first, second = (story.submit(shape={"exclusive": True}) for _ in range(2))
    assert (nodes_of(first), second.state) == (["n2"], State.QUEUED)


@pytest.mark.parametrize(
    "placement", ["pack", "spread", "ideal-point", "same-size", "ce", "cs", "sns"]
)
@pytest.mark.parametrize("exclusive", [False, True])
def test_workers_that_must_be_apart_are(placement, exclusive):
    story = Scenario(node_spec("n1", cpus=4), node_spec("n2", cpus=4), placement=placement)
    job = story.submit(workers=2, cpus=1, shape={"apart": True, "exclusive": exclusive})
    assert sorted(nodes_of(job)) == ["n1", "n2"]
    assert job.attempt.cores == (8 if exclusive else 2)


@pytest.mark.parametrize("outcome", [None, Reason.EXIT_CODE, Reason.TIME_LIMIT])
def test_a_requeued_job_runs_again_however_it_ended(outcome):
    story = Scenario()
    job = story.submit(shape=SCRIPT)
    after = story.submit(shape={"after": (job.id,)})
    story.send(events.RequeueRequested(job.id), "ann")
    story.end(job, outcome)
    story.after(2)
    assert (job.state, len(job.attempts), job.retries_used) == (State.RUNNING, 2, 0)
    assert after.awaits == [job.id]


@pytest.mark.parametrize(
    ("shape", "sender"),
    [({}, "ann"), ({"script": BatchScript(may_requeue=False)}, "ann"), (SCRIPT, "bob")],
)
def test_a_job_is_requeued_only_if_it_allows_that_and_by_its_owner(shape, sender):
    story = Scenario()
    job = story.submit(shape=shape)
    story.send(events.RequeueRequested(job.id, hold=True), sender)
    assert (job.state, job.held) == (State.RUNNING, False)


@pytest.mark.parametrize("order", [1, -1])
def test_a_cancel_wins_over_a_requeue(order):
    story = Scenario()
    job = story.submit(shape=SCRIPT)
    for event in [events.RequeueRequested(job.id), events.CancelRequested(job.id)][::order]:
        story.send(event, "ann")
    story.end(job, Reason.EXIT_CODE)
    assert job.state is State.CANCELLED


def test_each_job_of_an_array_waits_for_its_counterpart_or_else_for_all():
    story = Scenario(node_spec(cpus=8))
    parents = submit_array(story, ["a.py"], array="0-2")
    shape = {"after": ("ann-1",), "conditions": {"ann-1": "same_index"}}
    children = submit_array(story, ["b.py"], array="0-3", shape=shape)
    story.end(parents[0])
    assert states(children) == "rqqq"
    story.restart()
    story.end(story.jobs[parents[1].id], Reason.EXIT_CODE)
    story.end(story.jobs[parents[2].id])
    assert states(story.jobs[child.id] for child in children) == "rfrf"


def test_one_of_several_is_enough_until_all_have_failed():
    story = Scenario(node_spec(cpus=8))
    a, b, c = (story.submit() for _ in range(3))
    lucky, unlucky = (
        story.submit(shape={"after": (a.id, other.id), "after_any": True}) for other in (b, c)
    )
    story.end(a, Reason.EXIT_CODE)
    assert lucky.state is unlucky.state is State.QUEUED
    story.end(b)
    story.end(c, Reason.EXIT_CODE)
    assert (lucky.state, unlucky.reason) == (State.RUNNING, Reason.DEPENDENCY_FAILED)


def test_a_job_may_wait_for_a_start():
    story = Scenario(node_spec(cpus=8))
    first = story.submit(hold=True)
    shape = {"after": (first.id,), "conditions": {first.id: "start"}}
    assert (second := story.submit(shape=shape)).state is State.QUEUED
    story.send(events.Amended(first.id, held=False), "ann")
    assert second.state is story.submit(shape=shape).state is State.RUNNING


def test_a_job_begins_no_earlier_than_it_asked_also_after_a_hold():
    story = Scenario()
    job = story.submit(hold=True, shape={"begin_at": story.now + 100})
    story.send(events.Amended(job.id, held=False), "ann")
    story.after(99)
    assert job.state is State.QUEUED
    story.after(2)
    assert job.state is State.RUNNING
