"""How the ranks of a resized trainer share its batches."""

from collections import Counter

import pytest

from mlsched.runtime.hooks.elastic import Split, Step, _split, deal


@pytest.mark.parametrize(
    ("step", "least", "expected"),
    [
        (Step(8, 1), 1, {1: (1, 1), 2: (1, 2), 4: (1, 4), 8: (1, 8)}),
        (Step(8, 1, least_part=4), 1, {1: (1, 1), 2: (1, 2)}),
        (Step(2, 3, True), 1, {1: (1, 1), 2: (1, 2), 3: (3, 1), 6: (3, 2)}),
        (Step(8, 4, True, least_part=8), 1, {1: (1, 1), 2: (2, 1), 4: (4, 1)}),
        (Step(3, 4), 2, {2: (2, 1), 6: (2, 3)}),
    ],
)
def test_only_sizes_that_divide_a_step_are_allowed(step, least, expected):
    assert {n: split for n in range(least, 9) if (split := _split(step, least, n))} == expected


@pytest.mark.parametrize("split", [Split(1, 2), Split(2, 1), Split(2, 2), Split(1, 4)])
def test_every_sample_keeps_its_weight_in_its_step(split):
    batches = [[*range(start, min(start + 4, 15))] for start in range(0, 15, 4)]
    shares = [list(deal(batches, split, rank)) for rank in range(split.batches * split.parts)]
    for step, parts in enumerate(zip(*shares, strict=True)):
        weights = sum(
            (Counter(dict.fromkeys(p, 1 / len(p) / split.parts)) for p in parts), Counter()
        )
        own = batches[step * split.batches :][: split.batches]
        assert weights == pytest.approx({sample: 1 / len(b) for b in own for sample in b})
