from collections import Counter

import numpy as np
import pytest

from mlsched.model.node import Booked, GpuSlot, Node, NodeSpec, NodeState
from mlsched.serving.deployment import Deployment, PendingRollout, Rollout
from mlsched.serving.gateway.scaling import RateWatch
from mlsched.serving.packing import Demand, DeviceType, PackingPlan, Problem, ProfilePoint, Replica
from mlsched.serving.planning.planner import make_plan
from mlsched.serving.replicas import hardware, rollout
from mlsched.serving.service import PlanDetails, as_config, read_details
from tests.scenario import node_spec

PROBLEM = Problem((), tuple(Demand(n, 10, 100, (), n, kin="ab" * (n in "ab")) for n in "abcd"))


def replica(model, index=0, batch=1, memory=30, latency_ms=10, rate=10):
    return Replica(model, "t4", index, batch, 20, memory, 0, latency_ms, rate)


def pending(*replicas):
    return PendingRollout(Deployment(PROBLEM, 1), {}, PackingPlan(replicas=replicas))


def in_force(*replicas):
    rollout.begin(state := Rollout(), first := pending(*replicas), 0)
    rollout.finish(state, first, 0)
    return state


def names(engines):
    return ["".join(hosted.name for hosted in engine.models) for engine in engines]


def test_old_replicas_stay_until_the_new_plan_is_in_force():
    state = in_force(replica("c"), replica("d", 1))
    rollout.begin(state, new := pending(replica("d"), replica("c", batch=4)), 1)
    assert [(names(s.running), names(s.target)) for s in state.slots] == [
        (["c"], []), (["d"], ["d", "c"])
    ]  # fmt: skip
    rollout.finish(state, new, 2)
    assert [(slot.number, names(slot.running)) for slot in state.slots] == [(2, ["d", "c"])]


def test_a_gpu_without_memory_for_old_and_new_is_replaced_and_a_failure_restores_it():
    state = in_force(replica("c", memory=60))
    rollout.begin(state, pending(replica("c", batch=4, memory=70)), 1)
    assert [(bool(s.running), bool(s.target)) for s in state.slots] == [
        (True, False),
        (False, True),
    ]
    rollout.abandon(state, "no", 2)
    assert state.slots == in_force(replica("c", memory=60)).slots


def test_kin_share_an_engine_unless_one_would_hold_up_the_other():
    def engines(*replicas):
        return in_force(*replicas).slots[0].running

    assert names(engines(*map(replica, "acba"))) == ["ab", "c", "a"]
    assert names(engines(replica("a"), replica("b", latency_ms=95))) == ["a", "b"]
    assert len(set(engines(replica("c"), replica("c")))) == 2


@pytest.mark.parametrize("goal", ["cost", "goodput"])
def test_a_surge_gets_spare_devices_and_never_another_models(goal):
    def problem(count):
        points = {"a": ProfilePoint("t4", 8, 20, 100, 9), "b": ProfilePoint("t4", 1, 20, 100, 9)}
        models = tuple(Demand(name, 80, 1000, (point,)) for name, point in points.items())
        return Problem((DeviceType("t4", 1, count),), models, goal)

    def shares(plan):
        return plan and Counter(replica.model for replica in plan.replicas)

    old, usual, surge = make_plan(problem(9)), {"a": 80, "b": 80}, {"a": 1500, "b": 80}
    assert rollout.replan(problem(9), usual, old) == (None, False)
    same, is_short = rollout.replan(problem(3), surge, old)
    assert (shares(same or old), is_short) == (shares(old), True)
    some, is_short = rollout.replan(problem(4), surge, old)
    assert (shares(old), shares(some), is_short) == ({"a": 1, "b": 2}, {"a": 2, "b": 2}, True)
    assert shares(rollout.replan(problem(9), usual, some)[0]) == shares(old)


@pytest.mark.parametrize("rate", [0.2, 5, 400])
def test_random_arrivals_at_the_planned_rate_change_nothing(rate):
    watch = RateWatch(10)
    counts = np.random.default_rng(0).poisson(rate, 600)
    assert {watch.wanted(count, rate, rate) for count in counts} == {rate}


def test_a_rise_is_followed_at_once_and_a_fall_after_the_cool_down_to_the_floor():
    watch, planned, history = RateWatch(10), 100, []
    for rate in [100] * 5 + [300] * 10 + [0] * 40:
        history.append(planned := watch.wanted(rate, planned, 50))
    assert (history[4], history[7], history[24], history[-1]) == (100, 375, 375, 50)


def test_a_plan_is_held_to_the_devices_that_the_cluster_has():
    def node(*cards, booked=0):
        gpus = tuple(GpuSlot(n, str(n), name) for n, name in enumerate(cards))
        spec = NodeSpec("n", node_spec(cpus=4).cpus, 1, gpus)
        return Node(spec, NodeState.UP, 0, booked=Booked(booked, booked))

    nodes = [node("Tesla T4", "Tesla T4", booked=2), node("NVIDIA A100"), node("Tesla T4", "A100")]
    kinds = [DeviceType(name, 1) for name in ("t4", "a10", "gpu", "cpu")] + [
        DeviceType("a100", 1, 0)
    ]
    problem = Problem(tuple(kinds), ())
    assert [kind.count for kind in hardware.within(problem, nodes).devices] == [2, 0, 5, 11, 0]
    free = hardware.within(problem, nodes, Counter(t4=1))
    assert [kind.count for kind in free.devices] == [1, 0, 3, 10, 0]


def test_a_gateway_is_planned_for_the_rates_that_it_asks_until_a_file_asks_for_more():
    def deployment(revision, **rates):
        models = tuple(Demand(name, rate, 100, ()) for name, rate in rates.items())
        return Deployment(Problem((), models), revision)

    asked = read_details(as_config(revision=7, rates={"a": 50, "b": 2, "other": 1}), PlanDetails)
    assert asked.rates_for(deployment(7, a=5, b=5)) == {"a": 50, "b": 2}
    assert asked.rates_for(deployment(8, a=10, b=60)) == {"a": 50}
    assert read_details({"rates": '{"a": -1}', "revision": "["}, PlanDetails) == PlanDetails()


@pytest.mark.parametrize(("rate", "engines"), [(5, ["abc"]), (120, ["abc", "abc"])])
def test_a_plan_counts_common_weights_once_for_each_engine(rate, engines):
    def problem(saving):
        point = ProfilePoint("t4", 1, 10, 15, 40)
        models = (Demand(n, rate, 1000, (point,), n, kin="a", merged_saving=saving) for n in "abc")
        return Problem((DeviceType("t4", 1),), tuple(models))

    assert make_plan(problem({})).cost > 1
    plan = make_plan(merging := problem({"t4": 37}))
    assert (plan.cost, sum(each.memory for each in plan.replicas)) == (1, 46 * len(engines))
    rollout.begin(state := Rollout(), PendingRollout(Deployment(merging, 1), {}, plan), 0)
    assert names(state.slots[0].target) == engines
    assert {engine.memory for engine in state.slots[0].target} == {46}
