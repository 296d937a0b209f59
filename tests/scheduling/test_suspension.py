"""Suspension in place, as the scheduler sees it."""

import pytest
from msgspec.structs import replace

from mlsched.model import events
from mlsched.model.job import Reason, State, Usage
from mlsched.model.shares import Quota
from mlsched.registry import POLICIES
from mlsched.scheduling import cluster
from tests.scenario import SITE, Scenario, flattened, is_preempted, node_spec


@pytest.fixture(autouse=True, params=["small", "large"])
def _size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(cluster, "LARGE", 0)


def running(*nodes, seconds=3600, settings=(), **options):
    story = Scenario(*nodes, **dict(settings))
    story.site = replace(SITE, suspends=True)
    job = story.submit(**{"preemptible": True, "urgency": 3, **options})
    story.after(seconds)
    return story, job


def suspended_for(story, job, **options):
    urgent = story.submit(urgency=10, **options)
    story.answer(job)
    assert (job.state, urgent.state) == (State.SUSPENDED, State.RUNNING)
    return urgent


def gpus_of(job):
    return job.attempt.tasks[0].gpus


def uses(story, job, mem_mib, gpu_mib, node_mib=0):
    usage = Usage(mem_mib=mem_mib, gpu_mem_mib={"GPU-n1-0": gpu_mib})
    story.measure(tasks={job.attempt.tasks[0].key: usage}, mem_used_mib=node_mib)


def test_a_job_that_shows_no_sign_of_saving_goes_on_in_the_same_attempt():
    story, job = running(time="2h")
    urgent = story.submit(urgency=10)
    assert (job.state, urgent.state) == (State.STOPPING, State.QUEUED)
    story.answer(job)
    assert (job.state, urgent.state) == (State.SUSPENDED, State.RUNNING)
    assert story.state.accounts.held["ann"].cpus == 1
    story.after(5000)
    story.end(urgent)
    assert job.state is State.STARTING
    story.answer(job)
    assert (job.state, len(job.attempts)) == (State.RUNNING, 1)
    assert (job.run_seconds(story.now), job.waited_seconds(story.now)) == (3600, 5000)
    assert story.remaining(job) == 3600


def test_one_that_asks_is_told_to_save_instead():
    story, job = running()
    story.note(job, "asks")
    story.submit(urgency=10)
    assert is_preempted(job)


@pytest.mark.parametrize("policy", POLICIES)
def test_no_policy_suspends_a_job_that_did_not_allow_it_or_strands_a_paused_one(policy):
    story, job = running(node_spec(cpus=2, gpus=1), preemptible=False, gpus=1, cpus=1)
    story.use(policy)
    urgent = story.submit(urgency=10, gpus=1, cpus=1)
    story.after(7200)
    assert job.state is State.RUNNING
    story.pause(job)
    story.answer(job)
    story.release(job)
    story.submit(cpus=64)
    assert (job.state, urgent.state) == (State.SUSPENDED, State.RUNNING)
    story.end(urgent)
    story.after(1)
    assert job.state is State.STARTING


@pytest.mark.parametrize(("seconds", "restarts"), [(599, True), (601, False)])
def test_after_a_refusal_it_is_restarted_only_if_that_wastes_under_ten_minutes(seconds, restarts):
    story, job = running(seconds=seconds)
    story.submit(urgency=10)
    story.answer(job, "it uses NCCL")
    story.after(0)
    assert (is_preempted(job), job.state is State.RUNNING) == (restarts, not restarts)


def test_a_refusal_is_tried_again_later():
    story, job = running()
    story.submit(urgency=10)
    story.answer(job, "no room")
    story.after(599)
    assert job.state is State.RUNNING
    story.after(2)
    assert job.attempt.is_frozen


def test_its_memory_stays_booked_with_its_gpus_contents():
    story, job = running(node_spec(gpus=1), gpus=1, mem="8G")
    uses(story, job, 5000, 12_000)
    urgent = suspended_for(story, job, gpus=1)
    node_info = story.state.node_infos["n1"]
    assert node_info.totals().mem_mib == 8192 + 12_000
    story.end(urgent)
    assert node_info.totals().mem_mib == 8192


def test_it_runs_on_where_the_host_has_no_room():
    story, job = running(node_spec(gpus=1), gpus=1)
    uses(story, job, 5000, 12_000, node_mib=50_000)
    story.submit(urgency=10, gpus=1)
    assert (job.state, job.attempt.suspension) == (State.RUNNING, 0)
    assert "too little memory" in job.attempt.refusal[1]


@pytest.mark.parametrize(("seconds", "restarts"), [(60, True), (3600, False)])
def test_nobody_is_suspended_for_a_job_that_needs_their_memory(seconds, restarts):
    story, job = running(seconds=seconds, mem="40G")
    story.submit(urgency=10, mem="40G")
    assert (job.attempt.suspension, is_preempted(job)) == (0, restarts)


def test_each_turn_outlasts_the_copy_that_ends_it():
    story, job = running(node_spec(gpus=1), seconds=0, gpus=1)
    uses(story, job, 1000, 15_000)
    story.submit(urgency=10, gpus=1)
    story.after(29)
    assert job.state is State.RUNNING
    story.after(2)
    assert job.attempt.is_frozen


def test_it_waits_for_its_own_gpu_and_others_take_the_rest_first():
    story, job = running(node_spec(cpus=4, gpus=2), gpus=1, cpus=1)
    other = story.submit(gpus=1, cpus=1)
    before, urgent = gpus_of(job), suspended_for(story, job, gpus=1, cpus=1)
    story.end(other)
    assert job.state is State.SUSPENDED
    later = story.submit(gpus=1, cpus=1)
    story.end(urgent)
    assert (job.state, gpus_of(job)) == (State.STARTING, before)
    assert gpus_of(later) != before


def test_a_stream_of_ordinary_jobs_does_not_nibble_its_gpus_away():
    story, job = running(node_spec(cpus=4, gpus=4), gpus=4, urgency=5)
    urgent = suspended_for(story, job, gpus=1, time="1h")
    ordinary, brief = story.submit(gpus=1, time="20h"), story.submit(gpus=1, time="5s")
    assert (ordinary.state, brief.state) == (State.QUEUED, State.RUNNING)
    story.end(brief)
    story.end(urgent)
    assert (job.state, ordinary.state) == (State.STARTING, State.QUEUED)


def test_a_job_on_cores_goes_on_with_any_of_its_nodes():
    story, job = running(node_spec(cpus=2))
    other = story.submit()
    suspended_for(story, job)
    story.end(other)
    assert (job.state, job.attempt.tasks[0].cpus) == (State.STARTING, (1,))


def test_a_gang_is_suspended_whole_or_not_at_all():
    story, job = running(node_spec("a"), node_spec("b"), workers=2)
    urgent = story.submit(urgency=10)
    story.answer(job, rank=0)
    assert urgent.state is State.QUEUED
    story.answer(job, "it uses NCCL", rank=1)
    assert (job.state, job.attempt.suspension, urgent.state) == (State.RUNNING, 2, State.QUEUED)


def test_a_pause_lasts_through_a_restart_and_frees_its_owners_quota():
    story, job = running(node_spec(cpus=2), preemptible=False)
    story.send(events.QuotaChanged("ann", Quota(jobs=1)), "")
    other = story.submit()
    story.pause(job)
    story.restart()
    story.send(events.QuotaChanged("ann", Quota(jobs=1)), "")
    story.answer(story.jobs[job.id])
    story.restart()
    job, other = story.jobs[job.id], story.jobs[other.id]
    assert (job.state, other.state) == (State.SUSPENDED, State.RUNNING)
    story.end(other)
    assert job.state is State.SUSPENDED
    story.release(job)
    assert job.state is State.STARTING


def test_cancelling_it_frees_its_memory():
    story, job = running(mem="8G")
    suspended_for(story, job)
    story.cancel(job)
    story.obey(job)
    assert (job.state, story.state.node_infos["n1"].totals().mem_mib) == (State.CANCELLED, 0)


def test_it_may_finish_on_a_drained_node():
    story, job = running()
    urgent = suspended_for(story, job)
    story.send(events.NodeDrained("n1", "repair"), "")
    story.end(urgent)
    story.after(1)
    assert job.state is State.STARTING


def test_a_silent_node_is_awaited_for_as_long_as_the_job_has_run():
    story, job = running(seconds=0, settings={"node_timeout_seconds": 20})
    for _ in range(60):
        story.after(10)
        story.measure()
    suspended_for(story, job)
    story.after(590)
    assert job.state is State.SUSPENDED
    story.after(20)
    assert job.state is State.QUEUED


def test_a_stop_rule_waits_until_it_can_save():
    story, job = running(stop="converged", stop_unsaved=True)
    urgent = suspended_for(story, job)
    story.report(job, flattened(200), saves=False)
    assert job.state is State.SUSPENDED
    story.end(urgent)
    story.answer(job)
    assert job.attempt.stop is Reason.CONVERGED


def test_jobs_that_cannot_be_suspended_do_not_keep_a_large_one_out():
    story, first = running(node_spec(cpus=2), preemptible=False, seconds=0, urgency=5)
    filler, large = story.submit(preemptible=True), story.submit(cpus=2, urgency=10)
    story.after(86400)
    story.end(first)
    story.answer(filler, "it uses NCCL")
    assert story.submit(preemptible=True).state is State.QUEUED
    story.end(filler)
    assert large.state is State.RUNNING


def test_an_elastic_job_does_not_take_its_gpus_either():
    story, job = running(node_spec(cpus=8, gpus=4), gpus=4, urgency=5)
    urgent = suspended_for(story, job, gpus=1, time="10m")
    elastic = story.submit(workers="1:3", gpus=1, urgency=1, time="100h")
    story.after(1)
    assert (elastic.state, story.wait_of(elastic).reserved_for) == (State.QUEUED, job.id)
    story.end(urgent)
    assert job.state is State.STARTING


@pytest.mark.parametrize("seconds", [120, 3600])
def test_a_service_never_strands_it(seconds):
    story, job = running(node_spec("a", gpus=1), node_spec("b", gpus=1), seconds=0, gpus=1)
    other = story.submit(gpus=1)
    story.after(seconds)
    service = story.submit(gpus=1, cpus=1, shape={"persistent": True})
    if seconds < 600:
        story.answer(job)
    story.end(other)
    story.after(2)
    if seconds < 600:
        story.obey(job)
    assert (job.state, service.state) == (State.RUNNING, State.RUNNING)
    assert len(job.attempts) == (2 if seconds < 600 else 1)


def test_it_runs_again_if_its_gpu_disappears():
    story, job = running(node_spec(gpus=1), gpus=1)
    story.pause(job)
    story.answer(job)
    story.join(node_spec(gpus=0))
    story.after(2)
    story.obey(job)
    assert job.state is State.QUEUED


def test_others_avoid_a_paused_jobs_gpu_while_they_can():
    story, job = running(node_spec("a", gpus=1), node_spec("b", gpus=1), gpus=1)
    story.pause(job)
    story.answer(job)
    nodes = [story.submit(gpus=1).attempt.tasks[0].allocation.node for _ in range(2)]
    assert nodes == ["b", "a"]


def test_its_owners_quota_holds_on_a_drained_node():
    story, job = running(node_spec("a"), node_spec("b"))
    story.send(events.QuotaChanged("ann", Quota(jobs=1)), "")
    story.pause(job)
    story.answer(job)
    story.send(events.NodeDrained("a", "repair"), "")
    other = story.submit()
    story.release(job)
    story.after(1)
    assert (job.state, other.state) == (State.SUSPENDED, State.RUNNING)
