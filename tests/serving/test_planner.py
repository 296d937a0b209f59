import json

import pytest
from plan_checker import problems
from plan_instances import as_toml, instance
from plan_optimum import solve

from mlsched.cli.main import main
from mlsched.serving.planning.search import groups

T4 = {"name": "t4", "price": 0.35}


def point(compute=40, memory=20, batch=8, latency_ms=12, device="t4"):
    shares = {"compute": compute, "memory": memory}
    return {"device": device, "batch": batch, "latency_ms": latency_ms} | shares


def model(name, *points, rate=400, slo_ms=100):
    return {"name": name, "rate": rate, "slo_ms": slo_ms, "profile": list(points or [point()])}


@pytest.fixture
def plan(tmp_path, capsys):
    def run(document, *flags, status=0, name="plan.toml"):
        content = as_toml(document) if isinstance(document, dict) else document
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        assert main(["plan", str(path), *map(str, flags)]) == status
        run.out, run.err = capsys.readouterr()
        return json.loads(run.out) if "--json" in flags else None

    return run


def placed(found):
    return sorted((r["device"], r["index"], r["model"], r["batch"]) for r in found["replicas"])


def test_compute_heavy_models_share_devices_with_memory_heavy_ones(plan):
    models = [model(f"c{n}", point(70, 20)) for n in (0, 1)]
    models += [model(f"m{n}", point(20, 70)) for n in (0, 1)]
    found = plan({"device": [T4], "model": models}, "--json")
    assert [(index, name[0]) for _, index, name, _ in placed(found)] == [
        (0, "c"), (0, "m"), (1, "c"), (1, "m")
    ]  # fmt: skip
    assert (found["cost"], found["goodput"]) == (0.7, 1600)
    assert found["baselines"]["one_model_per_device"] == {"cost": 1.4, "goodput": 1600}


def test_groups_balance_compute_against_memory():
    tilts = dict(enumerate([90, 50, 30, 10, -10, -30, -50, -90, 0]))
    found = groups(tilts)
    assert sorted(model for group in found for model in group) == list(tilts)
    assert {sum(tilts[model] for model in group) for group in found} == {0}
    assert max(map(len, found)) == 4


def test_a_batch_that_fills_too_slowly_is_not_chosen(plan):
    points = point(batch=1, latency_ms=5), point(30, 20, batch=64, latency_ms=20)
    for rate, batch in (50, 1), (2000, 64):
        found = plan({"device": [T4], "model": [model("a", *points, rate=rate)]}, "--json")
        assert placed(found) == [("t4", 0, "a", batch)]


def test_a_model_that_interference_would_make_late_gets_a_device_to_itself(plan):
    tight = model("tight", point(20, 20, 1, 10), rate=1, slo_ms=11)
    document = {"device": [T4], "model": [tight, model("loose")]}
    assert plan(document, "--json")["cost"] == 0.7
    assert plan(document | {"device": [T4 | {"interference": 0}]}, "--json")["cost"] == 0.35


def test_a_limited_device_goes_to_the_model_that_needs_it(plan):
    devices = [{"name": "big", "price": 1, "count": 1}, {"name": "small", "price": 2}]
    either = model("either", point(90, device="big"), point(90, device="small"), rate=500)
    document = {"device": devices, "model": [either, model("large", point(90, device="big"))]}
    assert placed(plan(document, "--json")) == [("big", 0, "large", 8), ("small", 0, "either", 8)]


def test_a_model_that_cannot_be_served_is_named_with_a_target_that_does(plan):
    models = [model("fine"), model("hasty", slo_ms=5), model("huge", point(memory=140))]
    found = plan({"device": [T4], "model": models}, "--json", status=1)
    assert placed(found) == [("t4", 0, "fine", 8)]
    assert (
        "hasty is not served: nothing meets slo_ms = 5; the nearest that would do is 29.5"
        in plan.err
    )
    assert "huge is not served: it is too large" in plan.err
    nearest = model("hasty", slo_ms=found["unserved"][0]["nearest_slo_ms"])
    assert plan({"device": [T4], "model": [nearest]}, "--json")["goodput"] == 400


def test_with_too_few_devices_each_goal_does_its_best(plan):
    many = model("many", point(50, batch=32), rate=10_000)
    document = {"device": [T4 | {"count": 1}], "model": [many, model("few", point(50), rate=100)]}
    assert [r[2] for r in placed(plan(document, "--json", "--goal=goodput"))] == ["many", "many"]
    assert "few is not served: there are too few devices" in plan.err
    assert [r[2] for r in placed(plan(document, "--json", status=1))] == ["few", "many"]


@pytest.mark.parametrize("goal", ["cost", "goodput"])
def test_random_plans_are_feasible_and_near_the_optimum(plan, goal):
    gaps = []
    for seed in range(200, 205):
        document = instance(seed, count=None if goal == "cost" else 1)
        found = plan(document, "--json", "--goal", goal)
        assert problems(document, found, serves_all=goal == "cost") == []
        gaps.append(
            abs(found[goal] / solve(document, found["cost"] if goal == "cost" else None).bound - 1)
        )
    assert sum(gaps) / len(gaps) < 0.05


def test_the_checker_notices_a_plan_that_breaks_a_rule(plan):
    document = {"device": [T4], "model": [model("a", point(60)), model("b", point(60))]}
    found = plan(document, "--json")
    crowded = found | {"replicas": [replica | {"index": 0} for replica in found["replicas"]]}
    assert "t4 0 has too little compute" in problems(document, crowded)
    assert "b is short of its rate" in problems(
        document, found | {"replicas": [r for r in found["replicas"] if r["model"] == "a"]}
    )


def test_names_stay_text_in_the_table_and_the_picture(plan, tmp_path):
    name = "\x1b[31m$\\frac$<b>"
    plan({"device": [T4], "model": [model(name)]}, "--plot", tmp_path / "plan.svg")
    assert "\x1b" not in plan.out
    assert "0.35 an hour for 400 requests a second, on 1 x t4" in plan.out
    assert "frac$&lt;b&gt;" in (tmp_path / "plan.svg").read_text()


CLEAN = as_toml({"device": [T4], "model": [model("a")]})
YAML = """
device: [{name: t4, price: 0.35}]
model:
  - {name: a, rate: 400, slo_ms: 100,
     profile: [{device: T4, batch: 8, latency_ms: 12, compute: 40%, memory: 20%}]}
"""


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("\ufeff\r\n" + CLEAN.replace("\n", "\r\n\r\n"), "a.toml"),
        (CLEAN.replace("slo_ms", "SLO-ms").replace("[[model]]", "[Model]"), "a.toml"),
        (YAML, "a.yaml"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(plan, content, name):
    assert plan(content, "--json", name=name) == plan(CLEAN, "--json")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rate = 400", "rate = -1", "[[model]] 'a': rate = -1: expected a number"),
        ("rate = 400", "rate = nan", "expected a finite number"),
        ("rate = 400", "", "[[model]] 'a': rate is missing"),
        ("slo_ms", "slo", "unknown key 'slo'; did you mean slo_ms?"),
        ('device = "t4"', 'device = "t5"', "no [[device]] is called 't5'"),
        ("batch = 8", "batch = 2.5", "profile entry 1: batch = 2.5: expected a whole number"),
        ("profile =", "# profile =", "expected a source or a profile"),
        ("profile =", 'source = "x.py"\nprofile =', "name the function"),
        ("[[model]]", '[[device]]\nname = "T4"\nprice = 1\n[[model]]', "'t4' is given twice"),
        ("[[model]]", "[[modle]]", "did you mean model?"),
        ("rate = 400", "rate = 1e9", "the limit of 20,000 devices"),
        ("rate = 400", "rate = 400\n#" + "x" * 2**24, "larger than the limit of 16M"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_refused_with_its_cause(plan, old, new, message):
    plan(CLEAN.replace(old, new), status=2)
    assert message in plan.err
