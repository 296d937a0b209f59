import math

import pytest

from mlsched.serving.batcher import NEVER, Batcher, Query
from mlsched.serving.gateway.scaling import Scaler, Second
from mlsched.serving.latency import Profile
from mlsched.serving.service import Tuning

#: A millisecond for each call, and one for every ten items.
CORE = Profile((1, 10, 100, 1000), (0.0011, 0.002, 0.011, 0.101))


def batcher(splits=True):
    made = Batcher(CORE, 0.1, splits)
    made.cores.engines = 1
    return made


def batches(work_queue):
    return [
        [(p.query.content, p.start, p.size) for p in batch] for batch in iter(work_queue.take, [])
    ]


def choose(made, size, threshold=NEVER, at=0):
    return made.choose(Query(size, 100, None, at), threshold)


def fill(made, is_trial=False, in_trials=False):
    """How many queries of 11 ms are let in."""
    count = 0
    while work_queue := made.choose(query := Query(100, 100, None, 0, is_trial), NEVER, in_trials):
        work_queue.add(query)
        count += 1
    return count


def test_a_profile_is_linear_between_its_sizes_and_beyond():
    assert [CORE.at(size) for size in (55, 2000)] == pytest.approx([0.0065, 0.202])


def test_large_queries_are_cut_evenly_and_small_ones_of_a_kind_are_joined():
    work_queue = batcher().cores
    for name, size, kind in [("a", 25, 0), ("b", 4, 0), ("c", 6, 0), ("d", 1, 0), ("e", 1, 1)]:
        work_queue.add(Query(size, 10, name, kind=kind))
    cut = [[("a", 0, 8)], [("a", 8, 8)], [("a", 16, 9)]]
    assert batches(work_queue) == [*cut, [("b", 0, 4), ("c", 0, 6)], [("d", 0, 1)], [("e", 0, 1)]]


@pytest.mark.parametrize(
    ("splits", "size", "batch"), [(False, 2, 10), (False, 20, 10), (True, 300, 999)]
)
def test_queries_stay_apart_if_items_interact_or_the_target_is_near(splits, size, batch):
    work_queue = batcher(splits).cores
    for name in "ab":
        work_queue.add(Query(size, batch, name))
    assert batches(work_queue) == [[("a", 0, size)], [("b", 0, size)]]


def test_a_batch_that_is_put_back_runs_first_and_one_by_one():
    work_queue = batcher().cores
    for name in "abc":
        work_queue.add(Query(1, 2, name))
    work_queue.put_back(work_queue.take())
    assert batches(work_queue) == [[(name, 0, 1)] for name in "abc"]


def test_the_queue_is_bounded_by_the_target_and_tighter_under_overload():
    made = batcher()
    assert fill(made) == 13
    for _ in range(50):
        assert choose(made, 100) is None
    while batch := made.cores.take():
        made.cores.abandon(batch)
    assert fill(made) == 6


def test_a_queue_that_stands_still_takes_no_more():
    made = batcher()
    made.cores.add(Query(1, 1, None))
    assert (choose(made, 1, at=0.1), choose(made, 1, at=0.2)) == (made.cores, None)


def test_only_under_overload_are_stale_queries_given_up_and_none_that_has_started():
    made = batcher()
    for name in "abc":
        made.cores.add(Query(20, 10, name))
    assert made.cores.expire(now=1) == []
    made.cores.take()
    assert [choose(made, 1, at=1) for _ in range(3)] == [None] * 3
    assert made.cores.expire(now=1) == []
    made.cores.take()
    assert [query.content for query in made.cores.expire(now=1)] == ["b", "c"]


def test_an_idle_service_takes_a_query_that_cannot_meet_the_target():
    assert choose(batcher(), 100_000)


def test_real_queries_pass_the_tuners_and_are_not_refused_for_them():
    made = batcher()
    fill(made, is_trial=True)
    assert fill(made, in_trials=True) > 100
    assert not made.cores.take()[0].query.is_trial


def test_large_queries_go_to_an_accelerator_while_it_runs_and_has_capacity():
    made = batcher()
    device = made.open_accelerators(Profile((1, 100, 1000), (0.005, 0.006, 0.015)))
    setting = made.setting(Tuning())
    assert (setting, choose(made, 500, 100)) == ((100, 100), made.cores)
    device.engines = 1
    assert (choose(made, 99, 100), choose(made, 100, 100)) == (made.cores, device)
    assert fill(made) == 13
    for _ in range(30):
        device.add(Query(1000, 1, None))
    assert choose(made, 100, 100) is None


def test_a_service_grows_while_it_misses_and_shrinks_after_its_cool_down():
    scaler = Scaler(0.1, least=1, most=3, cool_down_seconds=10)
    late, calm = Second([0.01] * 30 + [math.inf] * 10, 1.0), Second([0.01] * 30, 0.2)
    assert scaler.wanted(Second([0.01] * 30 + [5.0], 0.5), 1) == 1
    assert [scaler.wanted(late, engines) for engines in (1, 2, 3)] == [2, 3, 3]
    assert [scaler.wanted(calm, 3) for _ in range(14)] == [3] * 13 + [2]
    assert {scaler.wanted(Second([0.01] * 30, 0.9), 2) for _ in range(30)} == {2}
    assert {scaler.wanted(calm, 1) for _ in range(30)} == {1}


def test_a_query_of_tokens_is_cut_only_between_its_texts():
    work_queue = batcher().cores
    work_queue.add(Query(400, 100, "a", offsets=[0, 10, 310, 350, 400]))
    pieces = [piece for batch in iter(work_queue.take, []) for piece in batch]
    assert [(p.start, p.stop, p.size) for p in pieces] == [(0, 2, 310), (2, 4, 90)]


def test_the_default_batch_grows_for_a_small_gain_only_if_the_target_has_room():
    assert [Batcher(CORE, slo, True).setting(Tuning()).batch for slo in (0.1, 5)] == [100, 1000]
