"""Short stories about the node's state machine."""

from msgspec.structs import replace

from mlsched.model.assignment import Assignment
from mlsched.model.job import Reason
from mlsched_workers.reconciler import (
    Adopt,
    Answered,
    Assigned,
    CleanUp,
    Decline,
    DiskFailed,
    Forget,
    Kill,
    Launch,
    Leftovers,
    OnDisk,
    Prepare,
    Reconciler,
    Update,
    Watching,
)
from tests.scenario import job_spec


def task(number=1, **fields):
    return Assignment(f"ann-{number}.1.0", job_spec(), (0,), (), 30, 1, 0, **fields)


class Node:
    """It carries out every instruction, as the agent does."""

    def __init__(self):
        self.reconciler = Reconciler()

    def reads(self, *tasks, disk=OnDisk.NOTHING, **terms):
        wanted = {each.key: each for each in tasks}
        return self.hears(Assigned(wanted, dict.fromkeys(wanted, disk), **terms))

    def hears(self, event):
        instructions = self.reconciler.handle(event)
        for each in instructions:
            if isinstance(each, Launch | Adopt | Decline | Prepare):
                done = Answered if isinstance(each, Prepare) else Watching
                self.reconciler.handle(done(each.assignment.key))
        return instructions


def idle_node():
    (node := Node()).reads()
    return node


def test_a_task_is_launched_once_however_often_it_is_read():
    node, new = idle_node(), task()
    assert node.reads(new) == [Launch(new, is_fresh=True)]
    assert node.reads(new, up_to_date=False) == [Update(new, resend=False)]
    assert node.reads(new) == [Update(new, resend=True)]
    assert node.reads() == [Forget(new.key)]


def test_a_launch_that_did_not_get_through_is_tried_again():
    reconciler, new = idle_node().reconciler, task()
    event = Assigned({new.key: new}, {new.key: OnDisk.NOTHING})
    assert reconciler.handle(event) == reconciler.handle(event) == [Launch(new, True)]


def test_a_message_about_one_task_leaves_the_others_alone():
    node, first, second = idle_node(), task(1), task(2)
    node.reads(first)
    assert node.reads(second, asked=[second.key]) == [Launch(second, True)]
    assert node.reads(asked=[first.key]) == [Forget(first.key)]
    assert node.reconciler.watched == {second.key}


def test_after_a_restart_nothing_is_launched_until_the_scheduler_has_heard_everything():
    node, doubtful = Node(), task()
    assert node.reads(doubtful, up_to_date=False) == []
    assert node.reads(doubtful) == [Launch(doubtful, is_fresh=False)]


def test_what_may_have_run_is_adopted_and_never_launched():
    for disk, found in (
        (OnDisk.SUPERVISED, task()),
        (OnDisk.UNSUPERVISED, task()),
        (OnDisk.NOTHING, task(started=True)),
    ):
        assert Node().reads(found, disk=disk, up_to_date=False) == [Adopt(found)]


def test_an_assignment_that_a_failover_could_lose_waits():
    assert idle_node().reads(task(), is_replicated=False) == []


def test_a_gangs_task_answers_once_and_starts_when_the_barrier_opens():
    node, waiting = idle_node(), task(at_barrier=True)
    assert node.reads(waiting) == [Prepare(waiting)]
    assert node.reads(waiting, up_to_date=False) == []
    assert node.reads(waiting) == [Prepare(waiting)]  # the answer was lost
    assert node.reads(ready := replace(waiting, ready=True)) == []
    assert node.reads(released := replace(ready, at_barrier=False)) == [Launch(released, True)]


def test_a_task_that_is_stopped_at_the_barrier_is_handed_back():
    stopped = task(at_barrier=True, ready=True, stop=Reason.CANCELLED)
    assert idle_node().reads(stopped) == [Prepare(stopped)]


def test_with_a_broken_disk_only_a_task_that_cannot_have_run_is_declined():
    (node := Node()).hears(Assigned({(old := task(1)).key: old}, {}))
    assert node.hears(DiskFailed(old, "no space")) == []
    assert node.hears(DiskFailed(task(2, started=True), "no space")) == []
    assert node.hears(DiskFailed(task(3), "no space")) == [Decline(task(3), "no space")]


def test_tasks_that_the_scheduler_has_given_up_are_killed_and_then_cleaned_up():
    (node := idle_node()).reads(kept := task(1))
    running = dict.fromkeys((kept.key, "ann-2.1.0"), OnDisk.SUPERVISED)
    assert node.hears(Leftovers(running)) == [Kill("ann-2.1.0")]
    assert node.hears(Leftovers({"ann-2.1.0": OnDisk.UNSUPERVISED})) == [CleanUp("ann-2.1.0")]
