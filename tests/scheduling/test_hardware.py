"""Hardware that is broken, divided or in use without a booking."""

from msgspec.structs import replace

from mlsched.model import events
from mlsched.model.job import Reason, State, Usage
from mlsched.model.members import Roster
from mlsched.model.node import GpuSlot
from mlsched.model.shares import Quota
from mlsched.scheduling.lifecycle.quarantine import REST_SECONDS
from mlsched.scheduling.reasons import impossible
from tests.scenario import Scenario, job_spec, node_spec


def fail_at_once(story, *commands):
    for command in commands:
        job = story.submit(command, gpus=1, cpus=1)
        story.end(job, Reason.EXIT_CODE, 1, run_seconds=1)


def test_one_persons_broken_scripts_close_no_gpu():
    story = Scenario(node_spec(cpus=4, gpus=2))
    fail_at_once(story, *"abcabc")
    assert story.submit(gpus=2).state is State.RUNNING


def test_mending_a_script_beside_a_good_run_of_it_closes_no_gpu():
    story = Scenario(node_spec(cpus=4, gpus=2))
    story.submit("a", gpus=1, cpus=1)
    for _ in range(5):
        story.after(20)
        fail_at_once(story, "a")
    assert story.submit("a", gpus=1, cpus=1).state is State.RUNNING


def test_a_gpu_that_fails_what_runs_elsewhere_rests_and_gets_one_more_try():
    story = Scenario(node_spec(cpus=4, gpus=2))
    story.submit("a", gpus=1, cpus=1)
    story.after(10)
    fail_at_once(story, *"aaa")
    job = story.submit("a", gpus=1, cpus=1)
    assert job.state is State.QUEUED
    story.after(REST_SECONDS + 1)
    story.measure()
    story.after(5)
    story.end(job, Reason.EXIT_CODE, 1, run_seconds=1)
    assert story.submit("a", gpus=1, cpus=1).state is State.QUEUED


def test_a_mig_slice_is_no_whole_gpu():
    slices = [GpuSlot(0, f"MIG-{n}", "A100", 10_000) for n in range(3)]
    gpus = (*slices, GpuSlot(1, "GPU-b", "A100", 80_000))
    story = Scenario(replace(node_spec(cpus=8), gpus=gpus))
    assert story.submit(gpus=2, cpus=1).attempts == []
    assert story.submit(gpu_mem="8G", cpus=1).attempt.tasks[0].gpu_uuids == ("MIG-0",)
    assert story.submit(gpus=1, cpus=1).attempt.tasks[0].gpu_uuids == ("GPU-b",)
    assert story.submit(gpus=1, cpus=1).state is State.QUEUED


def test_memory_that_is_used_without_a_booking_counts():
    story = Scenario(node_spec(cpus=2, mem_mib=24_000))
    small = story.submit()
    story.measure(tasks={small.attempt.tasks[0].key: Usage(mem_mib=1500)})
    large = story.submit(mem="23G")
    assert large.state is State.QUEUED
    story.end(small)
    assert large.state is State.RUNNING


def test_memory_counts_as_cores_in_shares_and_quotas():
    story = Scenario(node_spec(cpus=8, mem_mib=8192))
    story.send(events.QuotaChanged("ann", quota := Quota(cpus=4)), "admin")
    story.submit(mem="4G", cpus=1)
    assert story.state.accounts.share(story.state.accounts.held["ann"]) == 0.5
    assert story.submit().state is State.QUEUED
    roster = Roster(quotas={"ann": quota})
    refusal = impossible(job_spec(mem="7G"), "ann", [node_spec(cpus=8, mem_mib=8192)], roster)
    assert "counts as 7 cores" in refusal


def test_memory_cannot_take_a_user_past_their_quota():
    story = Scenario(node_spec("large", cpus=8, mem_mib=16384), node_spec(cpus=8, mem_mib=8192))
    story.send(events.QuotaChanged("ann", Quota(cpus=4)), "admin")
    jobs = [story.submit(mem="6G", cpus=1) for _ in range(2)]
    assert [job.state is State.QUEUED for job in jobs] == [False, True]
    assert story.state.accounts.held["ann"].cpus == 3
