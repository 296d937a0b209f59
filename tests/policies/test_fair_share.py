"""Fair share and quotas."""

import random
from collections import Counter

import fair_share
import pytest

from mlsched.model import events
from mlsched.model.job import State
from mlsched.model.shares import Quota, by_day
from mlsched.registry import POLICIES
from mlsched.scheduling.reasons import describe_wait
from mlsched.sim.trace import TraceJob, Work, gang, lasting
from tests.scenario import Scenario, is_preempted, node_spec


def running(story):
    return Counter(job.user for job in story.state.active.values())


def test_users_alternate_whatever_their_urgency():
    story = Scenario(node_spec(cpus=4))
    blocker = story.submit(user="cat", cpus=4)
    for _ in range(8):
        story.submit(user="flo", urgency=10, deadline="20m")
    for _ in range(8):
        story.submit(user="ann", urgency=1)
    story.end(blocker)
    assert running(story) == {"flo": 2, "ann": 2}


def test_without_a_half_life_priority_alone_decides():
    story = Scenario(node_spec(cpus=2), half_life_seconds=0)
    blocker = story.submit(user="cat", cpus=2)
    for user, urgency in [("flo", 10), ("ann", 1)] * 2:
        story.submit(user=user, urgency=urgency)
    story.end(blocker)
    assert running(story) == {"flo": 2}


def test_use_while_others_waited_is_paid_back_also_after_a_restart():
    story = Scenario()
    long = story.submit(user="ann")
    for user in ["ann", "bob"] * 5:
        story.submit(user=user)
    story.after(3.5 * 3600)
    story.restart()
    story.end(story.jobs[long.id])
    order = []
    for _ in range(6):
        (job,) = story.state.active.values()
        order.append(job.user)
        story.after(3600)
        story.end(job)
    assert order == ["bob"] * 4 + ["ann", "bob"]


def test_a_user_who_is_a_little_behind_does_not_get_the_whole_cluster():
    story = Scenario(node_spec(cpus=8))
    whole = story.submit(user="ann", cpus=8)
    for user in ["ann", "flo"] * 8:
        story.submit(user=user)
    story.after(3600)
    story.end(whole)
    assert running(story) == {"flo": 5, "ann": 3}


def test_idle_hardware_is_free_and_only_breaks_ties():
    story = Scenario()
    alone = story.submit(user="ann")
    story.after(7 * 86400)
    for user in ["ann", "bob"] * 2:
        story.submit(user=user)
    story.end(alone)
    assert running(story) == {"bob": 1}
    story.after(3600)
    story.end(*story.state.active.values())
    assert running(story) == {"ann": 1}


def test_a_lead_fades():
    story = Scenario(half_life_seconds=3600)
    first, second = story.submit(user="ann"), story.submit(user="bob")
    story.after(600)
    story.end(first)
    story.end(second)
    excess = story.state.accounts.fair_shares.users["ann"].excess
    story.after(3600)
    assert story.state.accounts.fair_shares.users["ann"].excess == pytest.approx(excess / 2)
    assert 500 < excess < 600


def test_a_job_that_no_node_can_take_earns_its_owner_no_credit():
    story = Scenario()
    story.submit(user="ann")
    story.submit(user="bob", require="site=moon")
    story.after(86400)
    assert story.state.accounts.fair_shares.users["ann"].excess == 0


def test_shares_that_no_job_fits_leave_nothing_idle():
    story = Scenario(node_spec(cpus=8, gpus=3))
    for user in ("ann", "bob"):
        story.submit(user=user, gpus=2)
    assert running(story) == {"ann": 1}


def test_a_newcomer_takes_half_of_what_is_preemptible_and_keeps_it():
    story = Scenario(node_spec(cpus=4))
    flood = [story.submit(user="flo", urgency=10, preemptible=True) for _ in range(8)]
    story.after(60)
    for _ in range(4):
        story.submit(user="ann", urgency=1, preemptible=True)
    for job in [job for job in flood if is_preempted(job)]:
        story.obey(job)
    for _ in range(30):
        story.after(60)
        for job in list(story.state.stopping.values()):
            story.obey(job)  # for another of its owner's
        assert running(story) == {"flo": 2, "ann": 2}


def test_elastic_jobs_take_turns_too():
    story = Scenario(node_spec(cpus=2))
    blocker = story.submit(user="cat", cpus=2)
    for user, urgency in [("flo", 10)] * 3 + [("ann", 1)]:
        story.submit(user=user, urgency=urgency, workers="1:2")
    story.end(blocker)
    assert running(story) == {"flo": 1, "ann": 1}


@pytest.mark.parametrize("tactic", ["large jobs", "deadlines, and a faked loss"])
def test_a_flooder_gets_no_more_than_a_tenth_over_an_equal_share(tactic):
    done = fair_share.flood(fair_share.TACTICS[tactic], 8, days=4, seed=0)
    assert -0.1 < fair_share.excess(done, 8, 4 * fair_share.DAY) < 0.1
    assert max(len(job.attempts) for job in done) < 60


def test_busy_users_with_jobs_of_mixed_sizes_seldom_displace_each_other():
    chance, jobs = random.Random(0), []
    for number in range(300):
        user, gpus = f"u{number % 3}", chance.choice((1, 1, 4, 8))
        work = Work(lasting(600 * 200 ** chance.random()))
        jobs.append(TraceJob(user, user, 60 * number, gang(user, user, gpus), work))
    done = fair_share.simulate(jobs, 128, lambda now, _: now > 6 * fair_share.HOUR)
    assert sum(len(job.attempts[1:]) for job in done) < len(jobs)


def test_a_preemption_for_a_job_that_cannot_give_way_is_not_in_vain():
    done = fair_share.flood(fair_share.TACTICS["large jobs"], 8, 1, seed=0, half_life_seconds=0)
    assert max(len(job.attempts) for job in done) < 40


def test_the_least_favoured_jobs_start_while_a_flood_goes_on():
    tactic = fair_share.TACTICS["long jobs"]
    waits, in_a_longer_flood = (fair_share.probe_waits(tactic, 8, days, 0) for days in (20, 30))
    assert len(waits) == 3
    assert waits == in_a_longer_flood


@pytest.mark.parametrize("policy", POLICIES)
def test_a_quota_holds_under_every_policy_and_blocks_nobody_else(policy):
    story = Scenario(node_spec(cpus=8, gpus=4))
    story.use(policy)
    story.send(events.QuotaChanged("ann", Quota(gpus=1)), "")
    first, second = (story.submit(user="ann", gpus=1, cpus=1) for _ in range(2))
    others = [story.submit(user="bob", gpus=1, cpus=1), story.submit(user="ann")]
    assert [job.state for job in (first, *others)] == [State.RUNNING] * 3
    assert describe_wait(second.id, story.wait_of(second)) == "its owner's quota is used up"
    story.end(first)
    assert second.state is State.RUNNING


def test_a_lowered_quota_stops_nothing_and_a_lifted_one_frees_the_queue():
    story = Scenario(node_spec(cpus=4))
    jobs = [story.submit(preemptible=True) for _ in range(2)]
    story.send(events.QuotaChanged("ann", Quota(jobs=1)), "")
    jobs.append(story.submit(urgency=10))
    story.after(3600)
    assert [job.state for job in jobs] == ["running", "running", "queued"]
    story.send(events.QuotaChanged("ann", None), "")
    assert jobs[2].state is State.RUNNING


def test_an_elastic_job_grows_only_up_to_the_quota():
    story = Scenario(node_spec(cpus=8))
    story.send(events.QuotaChanged("ann", Quota(cpus=3)), "")
    job = story.submit(workers="1:8")
    for _ in range(10):
        story.after(120)
        if job.state is State.STOPPING:
            story.obey(job)
        assert 1 <= job.spec.workers <= 3
    assert job.state is State.RUNNING


def test_a_shared_gpu_is_charged_by_its_memory_and_use_is_split_by_day():
    story = Scenario(node_spec(cpus=4, gpus=1))
    job = story.submit(gpu_mem="4G", cpus=2)
    assert (job.attempt.gpus, job.attempt.cores) == (0.25, 2)
    assert by_day(86000, 2 * 86400 + 5) == {0: 400, 1: 86400, 2: 5}


def test_ones_own_backfill_cannot_keep_a_reserved_job_out_for_ever():
    story = Scenario(node_spec(cpus=4))
    hog, light = story.submit(user="ann", cpus=4), story.submit(user="bob", preemptible=True)
    story.after(7200)
    story.end(hog)
    large, _ = story.submit(user="ann", cpus=4), story.submit(user="ann", cpus=3, preemptible=True)
    for job in list(story.state.active.values()):
        story.note(job, "asks")
    story.after(23 * 3600)
    assert not is_preempted(light)
    story.after(2 * 3600)
    for job in list(story.state.stopping.values()):
        story.obey(job)
    assert large.state is State.RUNNING
