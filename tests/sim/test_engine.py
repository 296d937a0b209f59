import random

import pytest

from mlsched.errors import MlschedError
from mlsched.registry import PLACEMENTS, POLICIES
from mlsched.scheduling.cluster import Cluster
from mlsched.scheduling.invariants import violations
from mlsched.scheduling.policies.fifo import Fifo
from mlsched.sim.trace import StepTime, Work
from mlsched.sim.workloads import dl2, mlfs
from tests.sim.runs import jcts, run, trace_of


def plain_reference(jobs, gpus, shortest):
    """Hand out a pool afresh at each event, without any of the scheduling code."""
    left, ends, line, running, now = [job[2] for job in jobs], {}, [], [], 0
    while len(ends) < len(jobs):
        arrivals = [at for n, (at, *_) in enumerate(jobs) if n not in line and n not in ends]
        step = min([left[n] for n in running] + [at - now for at in arrivals])
        now += step
        for n in running:
            left[n] -= step
        ends |= {n: now for n in running if not left[n]}
        line = [n for n in line if n not in ends]
        line += [n for n, job in enumerate(jobs) if job[0] == now and n not in (*line, *ends)]
        if shortest:
            line.sort(key=left.__getitem__)
        running, free = [], gpus
        for n in line:
            if jobs[n][1] <= free:
                running, free = [*running, n], free - jobs[n][1]
            elif not shortest:
                break
    return [ends[n] - job[0] for n, job in enumerate(jobs)]


@pytest.mark.parametrize("policy", ["fifo", "srtf"])
def test_a_pool_gives_each_job_the_time_of_a_plain_reference(policy):
    for seed in range(60):
        draws = random.Random(seed)
        arrivals = sorted(draws.randrange(40) for _ in range(25))
        jobs = [(at, draws.choice((1, 1, 2, 3, 4, 8)), draws.randint(1, 12)) for at in arrivals]
        expected = plain_reference(jobs, 8, policy == "srtf")
        assert jcts(trace_of(*jobs), "2x4", policy, "pool") == expected, seed


def test_with_rounds_a_freed_gpu_waits_for_the_next():
    trace = trace_of((10, 1, 100), (10, 1, 5))
    assert jcts(trace, "1x1", "fifo", round_seconds=60) == [150, 175]


def test_each_start_costs_and_a_preemption_loses_no_work():
    trace = trace_of((0, 1, 1000), (100, 1, 10))
    assert jcts(trace, "1x1", "srtf", restart_seconds=30) == [30 + 1000 + 40 + 30, 40]


def test_a_job_that_is_not_preemptible_keeps_its_place():
    trace = trace_of((0, 1, 1000, {"preemptible": False}), (100, 1, 10))
    assert jcts(trace, "1x1", "srtf") == [1000, 910]


def test_tiresias_demotes_at_the_very_threshold():
    trace = trace_of((0, 2, 1000), (10, 2, 20))
    assert jcts(trace, "1x2", "tiresias", settings={"thresholds": (101,)}) == [1020, 60.5]


def talkative(*arrivals):
    """Jobs of two tasks that, if apart, each want three quarters of their links."""
    trace = trace_of(*((at, 2, 0) for at in arrivals))

    def step_time(shape, nodes):
        return StepTime((1000,), (937_500, 937_500) if len(set(nodes)) > 1 else ())

    trace.jobs = [job._replace(work=Work(step_time)) for job in trace.jobs]
    return trace


def test_jobs_that_share_a_link_slow_each_other_and_only_remote_traffic_counts():
    apart, together = (run(talkative(0, 0), "2x2", "fifo", way) for way in ("spread", "pack"))
    assert (apart.summary()["avg_jct"], apart.summary()["bandwidth_gb"]) == (1500, 1875)
    assert (together.summary()["avg_jct"], together.summary()["bandwidth_gb"]) == (1000, 0)


def test_the_summary_of_a_small_case():
    trace = trace_of((100, 2, 100, {"deadline_at": 200}), (100, 1, 50, {"deadline_at": 200}))
    summary = run(trace, "1x2", "fifo").summary()
    expected = {"jobs": 2, "avg_jct": 125, "p99_jct": 149.5, "makespan": 150, "avg_wait": 50}
    expected |= {"utilization": 250 / 300, "deadline_ratio": 0.5, "avg_accuracy": None}
    assert {key: summary[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_finishes_every_job_and_keeps_the_invariants(policy, monkeypatch):
    schedule = Cluster.schedule

    def checked(cluster, now):
        schedule(cluster, now)
        assert list(violations(cluster.state)) == []

    monkeypatch.setattr(Cluster, "schedule", checked)
    trace = mlfs.generate(30, 1, None)
    trace.jobs = [job._replace(submitted_at=job.submitted_at / 100) for job in trace.jobs]
    result = run(trace, "8x4", policy, round_seconds=300, restart_seconds=30, load_control=True)
    assert len(result.jobs) == 30
    assert result.summary()["avg_wait"] > 150


@pytest.mark.parametrize("placement", [*PLACEMENTS, "pool"])
def test_every_placement_places_workers_and_servers(placement):
    assert len(run(dl2.generate(20, 0, None), "4x2", "auto", placement).jobs) == 20


def test_auto_beats_the_baselines_on_the_same_work_and_load_control_costs_little_accuracy():
    trace = mlfs.generate(150, 7, None)
    auto, *others = (
        run(trace, "10x4", policy, round_seconds=60).summary()
        for policy in ("auto", "fair", "tiresias", "slaq", "gandiva")
    )
    assert auto["avg_jct"] < min(other["avg_jct"] for other in others)
    assert auto["deadline_ratio"] >= max(other["deadline_ratio"] for other in others)
    assert {(s["stopped_early"], round(s["avg_accuracy"], 9)) for s in (auto, *others)} == {
        (0, round(auto["avg_accuracy"], 9))
    }
    controlled = run(trace, "10x4", "auto", round_seconds=60, load_control=True).summary()
    assert controlled["avg_jct"] < 0.7 * auto["avg_jct"]
    assert controlled["avg_accuracy"] > 0.99 * auto["avg_accuracy"]


@pytest.mark.parametrize("policy", sorted(POLICIES.keys() - {"srtf"}))
def test_only_the_oracle_can_tell_two_futures_apart(policy):
    """Until the first of them ends, two jobs that declare the same must be treated the same."""
    firsts = set()
    for lengths in ((5000, 50), (50, 5000)):
        trace = trace_of((0, 1, 10), (1, 1, lengths[0]), (1, 1, lengths[1]))
        started = sorted(run(trace, "1x1", policy).jobs, key=lambda job: job.started_at)
        firsts.add((started[1].name, started[1].started_at))
    assert len(firsts) == 1


def test_a_policy_that_fails_ends_the_simulation(monkeypatch):
    monkeypatch.setattr(Fifo, "plan", lambda policy, view: 1 / 0)
    with pytest.raises(
        MlschedError, match="fifo failed: a plain order was used after ZeroDivisionError"
    ):
        run(trace_of((0, 1, 1)), "1x1", "fifo")


def test_a_victim_stays_if_there_is_room_for_it_after_all():
    result = run(trace_of((4, 1, 3), (3, 2, 7), (3, 4, 5), (4, 4, 1)), "1x8", "srtf", "pool")
    assert {job.name: job.preemptions for job in result.jobs} == {"0": 0, "1": 0, "2": 1, "3": 0}


def test_arrivals_at_one_instant_keep_the_traces_order_across_users():
    trace = trace_of(*[(0, 1, 1)] * 4)
    trace.jobs[3] = trace.jobs[3]._replace(user="bob")
    assert jcts(trace, "1x1", "fifo") == [1, 2, 3, 4]


@pytest.mark.parametrize("policy", ["auto", "tiresias", "srtf"])
def test_a_job_that_does_not_save_is_suspended_and_loses_nothing(policy):
    trace = trace_of((0, 1, 20_000, {"resumes": False}), (10_000, 1, 100, {"urgency": 10}))
    assert jcts(trace, "1x1", policy) == [20_100, 100]
