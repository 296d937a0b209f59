from statistics import fmean

import pytest

from mlsched.model import events
from mlsched.model.cache import CacheDomain, CachePoint, CacheProfile
from mlsched.model.job import Reason, State
from mlsched.model.node import CpuSlot
from mlsched.model.plan import Obstacle
from mlsched.registry import POLICIES
from mlsched.sim.engine import simulate
from mlsched.sim.setup import prepare
from mlsched.sim.workloads import uberun
from tests.scenario import Scenario, node_spec

CACHE = CacheDomain(0, 10, 20.0, 1000)


def cluster(nodes=2, placement="sns", cpus=8, **fields):
    fields.setdefault("caches", (CACHE,))
    return Scenario(
        *(node_spec(f"n{i}", cpus, **fields) for i in range(nodes)), placement=placement
    )


def nodes_of(job):
    return [task.allocation.node for task in job.attempts[-1].tasks]


def booked(job):
    return [(s.ways, s.bandwidth) for t in job.attempts[-1].tasks for s in t.allocation.caches]


def profile(story, job, *points):
    task = job.attempt.tasks[0]
    assert task.allocation.trial
    profile = CacheProfile(tuple(CachePoint(*point) for point in points))
    story.send(events.Profiled(task.key, profile), task.allocation.node)


def test_ce_keeps_nodes_to_one_job_and_cs_shares_them():
    for placement, states in ("ce", ["running", "running", "queued"]), ("cs", ["running"] * 3):
        story = cluster(placement=placement)
        jobs = [story.submit(workers=5) for _ in range(3)]
        assert [job.state for job in jobs] == states
    assert sorted(map(nodes_of(jobs[2]).count, ("n0", "n1"))) == [2, 3]


@pytest.mark.parametrize("placement", ["ce", "cs", "sns"])
def test_a_job_fits_nodes_of_different_sizes(placement):
    story = Scenario(*(node_spec(f"n{n}", n, caches=(CACHE,)) for n in (8, 3)), placement=placement)
    assert sorted(nodes_of(story.submit(workers=11))) == ["n3"] * 3 + ["n8"] * 8


def test_a_new_program_is_alone_only_until_it_has_been_profiled():
    story = cluster(nodes=1)
    first, second = story.submit("a.py", cpus=2), story.submit("b.py", cpus=4)
    assert story.wait_of(second).obstacles == {Obstacle.CACHE: 1}
    profile(story, first, (1, 50, 200), (4, 97, 100), (10, 100, 50))
    assert booked(first) == [(4, 201)]
    assert booked(second) == [(5, 500)]  # unknown, so its cores' part
    third = story.submit("a.py", cpus=2)
    assert third.state is State.QUEUED
    story.end(second)
    assert booked(third) == [(4, 201)]


def test_a_lower_tolerance_books_less_and_a_tolerance_of_one_books_all():
    story = cluster(nodes=1)
    profile(story, job := story.submit("a.py", cpus=2), (1, 50, 0), (4, 97, 0), (10, 100, 0))
    for tolerance, ways in (0.3, 3), (0.9, 4), (1, 10):
        story.end(job)
        job = story.submit("a.py", cpus=2, tolerance=tolerance)
        assert booked(job)[0][0] == ways


def test_a_hungry_program_spreads_and_one_that_suffers_from_it_does_not():
    for speed, expected in (150, 2), (80, 1):
        story = cluster()
        for points in ([(1, 60, 100), (5, 100, 100)], [(1, 60, 100), (10, speed, 100)]):
            profile(story, job := story.submit("a.py", workers=4), *points)
            story.end(job)
        assert len(set(nodes_of(job))) == 2
        assert len(set(nodes_of(story.submit("a.py", workers=4)))) == expected


def test_a_stale_profile_is_taken_again_and_a_failed_run_teaches_nothing():
    story = cluster(nodes=1)
    story.end(story.submit("a.py"), Reason.EXIT_CODE, 1)
    profile(story, job := story.submit("a.py"), (2, 100, 10), (20, 100, 10))
    assert booked(job) == [(0, 10)]
    story.after(31 * 86400)
    second = story.submit("a.py")
    assert booked(second) == [(0, 10)]  # no domain is idle
    for each in (job, second):
        story.end(each)
    assert story.submit("a.py").attempt.tasks[0].allocation.trial == 1


def test_short_runs_and_nonsense_do_not_keep_a_program_alone():
    story = cluster(nodes=1)
    story.end(story.submit("short.py"))
    profile(story, job := story.submit("odd.py"), (5, 0, 0), (1, -1, 0))
    story.end(job)
    assert {story.submit(name).state for name in ("short.py", "odd.py") * 3} == {State.RUNNING}


def test_bookings_are_per_domain_and_within_the_classes_and_outlive_the_first_task():
    cpus = [CpuSlot(i, i, 0, i // 4) for i in range(8)]
    caches = (CACHE, CacheDomain(1, 10, 20.0, 1000))
    story = cluster(1, cpus=cpus, caches=caches, partitions=2)
    jobs = [story.submit(f"{name}.py", workers=2) for name in "abc"]
    assert [{t.cpus[0] // 4 for t in job.attempt.tasks} for job in jobs[:2]] == [{0}, {1}]
    for job in jobs[:2]:
        profile(story, job, (1, 1, 0), (2, 100, 0), (10, 100, 0))
    assert jobs[2].state is State.QUEUED
    story.end(jobs[0], rank=0)
    assert (booked(jobs[0]), jobs[2].state) == ([(2, 0)], State.QUEUED)


def run(seed, policy, placement):
    trace = uberun.generate(None, seed)
    return simulate(prepare(trace, trace.machines, policy, placement)).summary()


def test_sns_beats_both_baselines_and_keeps_its_promise():
    ce, cs, sns = ([run(s, "auto", p) for s in range(4)] for p in ("ce", "cs", "sns"))
    throughput = [fmean(r["throughput"] for r in runs) for runs in (ce, cs, sns)]
    too_slow = [fmean(r["below_tolerance"] for r in runs) for runs in (ce, cs, sns)]
    assert throughput[2] > max(throughput[:2])
    assert too_slow[0] == 0 <= too_slow[2] < 0.05 < too_slow[1]


@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_takes_sns(policy):
    trace = uberun.generate(14, 0)
    trace.earlier = []
    assert simulate(prepare(trace, trace.machines, policy, "sns")).summary()["jobs"] == 14
