import pytest

from mlsched.model import events
from mlsched.model.job import Reason, State
from mlsched.model.messages import Announcement, Notes
from tests.policies.test_baselines import under
from tests.scenario import Scenario, is_preempted, node_spec

RESTARTS = 100


def serve(story, most=1):
    shape = {"persistent": True, "max_cpus": most, "driver": "plain"}
    return story.submit(cpus=1, urgency=10, retries=RESTARTS, shape=shape)


def ask(story, job, cores, **details):
    task, notes = job.attempt.tasks[0], Notes(announcement=Announcement(20001, cores, details))
    story.send(events.TaskNoted(task.key, notes), task.allocation.node)


def cores(job):
    return job.attempt.tasks[0].allocation.cpu_slots


def test_a_service_preempts_only_training_that_allows_it():
    story = Scenario(node_spec(cpus=2))
    firm, soft = story.submit(), story.submit(preemptible=True)
    story.note(soft, "asks")
    story.after(3600)
    first, second = serve(story), serve(story)
    assert (is_preempted(firm), is_preempted(soft)) == (False, True)
    story.obey(soft)
    assert (first.state, second.state, firm.state) == (State.RUNNING, State.QUEUED, State.RUNNING)


def test_it_grows_and_shrinks_within_its_bounds_without_a_restart():
    story = Scenario(node_spec(cpus=4))
    service = serve(story, most=3)
    first = cores(service)
    ask(story, service, 9)
    waiting = story.submit(cpus=3)
    assert (len(cores(service)), waiting.state) == (3, State.QUEUED)
    ask(story, service, 1)
    assert (cores(service), waiting.state, len(service.attempts)) == (first, State.RUNNING, 1)


def test_to_grow_it_takes_the_core_of_preemptible_training():
    story = Scenario(node_spec(cpus=3))
    service, firm, soft = serve(story, most=3), story.submit(), story.submit(preemptible=True)
    story.note(soft, "asks")
    story.after(3600)
    ask(story, service, 3)
    story.obey(soft)
    assert (len(cores(service)), soft.state, firm.state) == (2, State.QUEUED, State.RUNNING)


def test_it_is_restarted_for_ever_once_it_has_answered_and_keeps_its_port_and_tuning():
    story = Scenario()
    service = serve(story)
    story.send(events.Configured(service.id, {"batch": "64"}), "ann")
    story.send(events.Configured(service.id, {"batch": "1"}), "bob")
    for _ in range(RESTARTS + 2):
        ask(story, service, 1)
        story.after(61)
        story.end(service, Reason.EXIT_CODE, 137)
        story.after(10)
    assert (service.state, service.port) == (State.RUNNING, 20001)
    assert service.spec.config == {"batch": "64"}


def test_one_that_never_answered_fails_at_once():
    story = Scenario()
    story.end(service := serve(story), Reason.EXIT_CODE, 2)
    assert service.state is State.FAILED


def test_an_ordinary_job_cannot_grow_by_announcing():
    story = Scenario(node_spec(cpus=2))
    ask(story, job := story.submit(), 2)
    assert len(cores(job)) == 1


def test_a_job_that_needs_a_services_cores_holds_nobody_up():
    story = Scenario(node_spec(cpus=2))
    serve(story)
    large = story.submit(cpus=2)
    story.after(2 * 3600)
    assert (story.submit().state, large.state) == (State.RUNNING, State.QUEUED)


def test_a_change_that_expects_other_settings_is_dropped():
    job = serve(story := Scenario())
    story.send(events.Configured(job.id, {"plan": "2"}), "ann")
    story.send(events.Configured(job.id, {"plan": "0"}, expected={"plan": "1"}), "ann")
    assert job.spec.config == {"plan": "2"}
    story.send(events.Configured(job.id, {"plan": "0"}, expected={"plan": "2"}), "ann")
    assert job.spec.config == {"plan": "0"}


@pytest.mark.parametrize("policy", ["auto", "fifo", "mlf-h", "tetris", "gandiva"])
def test_a_job_that_books_nothing_starts_on_a_full_node_and_leaves_its_cores_free(policy):
    story = under(policy, node_spec(cpus=2))
    first = story.submit(cpus=2)
    proxy = story.submit(retries=RESTARTS, shape={"persistent": True, "books_nothing": True})
    ask(story, proxy, 1)
    story.end(first)
    story.after(60)
    second = story.submit(cpus=2)
    assert (proxy.state, second.state) == (State.RUNNING, State.RUNNING)
    assert (cores(proxy), proxy.attempt.tasks[0].cpus) == ((), (1,))
