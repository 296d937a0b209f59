import pytest

from mlsched import BadInput
from mlsched.api.request import prepare
from mlsched.model import arrays


def expand(**options):
    return prepare("train {lr} {n} ${n} {other}", options).spec.expands


@pytest.mark.parametrize(
    ("given", "indices", "limit"),
    [
        ("0-3", (0, 1, 2, 3), None),
        ("7, 1,1-9:4 %2", (1, 5, 7, 9), 2),
        (range(2), (0, 1), None),
        (4, (4,), None),
    ],
)
def test_indices(given, indices, limit):
    assert expand(array=given) == arrays.Array(indices, limit)


def test_a_grid_is_in_order_and_fills_only_its_own_blanks():
    array = expand(sweep=["lr=1e-3, 0.1", "n=1,2"], array="%3")
    assert array.points == (("1e-3", "1"), ("1e-3", "2"), ("0.1", "1"), ("0.1", "2"))
    assert array.limit == 3
    assert arrays.elements(array)[1].fill("{lr} {n} ${n} {other}") == "1e-3 2 ${n} {other}"
    assert (
        expand(sweep={"lr": ["1e-3", 0.1], "n": range(1, 3)}, array="2-3").points
        == array.points[2:]
    )


def test_halving_shuffles_a_grid_the_same_way_each_time():
    options = {"sweep": {"n": range(20)}, "stop": "halving", "steps": 9}
    plain = expand(sweep=options["sweep"]).points
    assert plain != expand(**options).points == expand(**options).points
    assert sorted(plain) == sorted(expand(**options).points)


def test_samples_are_distinct_in_range_and_repeatable():
    options = {"sweep": ["lr=log:1e-5:1e-1", "n=int:1:3"], "samples": 400}
    points = expand(**options, sweep_seed=1).points
    assert points == expand(**options, sweep_seed=1).points != expand(**options).points
    rates = sorted(float(lr) for lr, _ in points)
    assert 1e-5 <= rates[0] < 5e-4 < rates[200] < 2e-3 < rates[-1] <= 0.1
    assert ({n for _, n in points}, len(set(points))) == ({"1", "2", "3"}, 400)
    assert sorted(expand(sweep="n=a,b,c", samples=3).points) == [("a",), ("b",), ("c",)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"array": "0-999999999"}, "at most 10000"),
        ({"array": "3-1"}, "expected indices"),
        ({"array": "0-9%0"}, "after the %"),
        ({"array": "%2"}, "needs indices"),
        ({"sweep": "lr"}, "NAME=a,b,c"),
        ({"sweep": "lr=1,,2"}, "none of them empty"),
        ({"sweep": ["lr=1", "lr=2"]}, "twice"),
        ({"sweep": "rate=1,2"}, "has {rate}"),
        ({"sweep": "lr=log:0:1", "samples": 2}, "above 0"),
        ({"sweep": ["lr=log:1e-5"]}, "^--sweep 'lr=log:1e-5': expected a range as"),
        ({"sweep": "lr=loguniform:1e-5:1e-1"}, "expected a range as"),
        ({"sweep": "lr=uniform:-1e308:1e308", "samples": 2}, "1e\\+300"),
        ({"webhook": "http://127.0.0.1:99999/"}, "port is not valid"),
        ({"sweep": "lr=uniform:0:1"}, "--samples"),
        ({"sweep": "lr=1,2", "samples": 3}, "only 2"),
        ({"sweep": "lr=1,2", "array": "0-2"}, "0 to 1"),
        ({"sweep": {"lr": range(9999), "n": range(9999)}}, "the limit is"),
        ({"samples": 3}, "go with --sweep"),
        ({"stop": "halving", "steps": 9}, "--sweep or --array"),
        ({"stop": "halving", "array": "0-9"}, "--steps"),
        ({"array": "0-9999", "require": {"x": "y" * 9000}}, "limit of 32M"),
        ({"webhook": "file:///etc/passwd"}, "^--webhook: expected an e-mail address, or an http"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(BadInput, match=message):
        expand(**options)
