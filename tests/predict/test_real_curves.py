"""Stop rules on measured curves, on plateaus that end, and on targets out of reach."""

import math
import random
from itertools import groupby, pairwise
from operator import itemgetter
from statistics import fmean

import msgspec
import pytest

from mlsched.model.family import Family
from mlsched.model.job import Reason, State
from mlsched.scheduling.predict.forecast import forecast
from mlsched.scheduling.predict.phases import Phase, phase
from mlsched.sim.readers.application import Application
from mlsched.sim.workloads.curves import example_runs
from tests.predict.test_stopping import stop_step
from tests.scenario import Scenario, flattened
from tests.sim.runs import DATA, needs_data


def test_the_examples_which_no_network_has_seen_save_much_within_the_stated_risk(replay):
    saved, unharmed, family = [], [], itemgetter("family")
    for _, runs in groupby(sorted(example_runs(), key=family), family):
        curves = [run["val_acc"] for run in runs]
        *earlier, last = (
            [f"epoch {n}/{len(curve)} val_acc {score}" for n, score in enumerate(curve, 1)]
            for curve in curves
        )
        rows = replay(last, "--metric=val_acc", "--stop=converged", more=earlier)
        for curve, row in zip(curves, rows, strict=True):
            saved.append(1 - row["step"] / len(curve))
            unharmed.append(row["best"] >= 0.99 * max(curve))
    assert fmean(saved) >= 0.4
    assert fmean(unharmed) >= 0.9


@needs_data
@pytest.mark.parametrize("declared", [["--steps=90"], []])
def test_no_imagenet_run_stops_before_its_last_drop(replay, declared):
    runs = [each.metric for each in Application(DATA / "pollux/traces/imagenet").runs]
    logs = [[f"epoch {n} val_acc {score}" for n, score in enumerate(run, 1)] for run in runs]
    for first, second in pairwise(logs):
        rows = replay(second, "--metric=val_acc", "--stop=converged", *declared, more=[first])
        assert min(row["step"] for row in rows) > 62


def stepped(epochs, seed):
    """A plateau, and a drop of the learning rate after two thirds."""
    draws = random.Random(seed)
    level = (
        2 * math.exp(-30 * t / epochs) + (1 if t < 2 * epochs / 3 else 0.7) for t in range(epochs)
    )
    return [loss + draws.gauss(0, 0.002) for loss in level]


@pytest.mark.parametrize("epochs", [90, 300])
def test_a_plateau_is_sat_out_once_the_family_has_jumped_from_one(epochs):
    story = Scenario()
    first = story.submit("train.py", steps=90)
    story.report(first, stepped(90, 0))
    story.end(first)
    job = story.submit("train.py", stop="converged", steps=epochs)
    for step, loss in enumerate(stepped(epochs, 1)[: 2 * epochs // 3 + 2], 1):
        story.report(job, [loss], first_step=step)
    assert job.state is State.RUNNING


def test_a_jump_that_format_1_stored_is_still_waited_for():
    story = Scenario()
    job = story.submit("train.py", stop="converged", steps=200)
    stored = b'{"jumps": [{"metric": "loss", "step": 60, "steps": 100}, null]}'
    story.state.families[job.family] = msgspec.json.decode(stored, type=Family)
    story.report(job, flattened(125))
    assert job.state is State.RUNNING
    story.report(job, [0.5], first_step=127)
    assert job.attempt.stop is Reason.CONVERGED


@pytest.mark.parametrize("shape", [lambda t: 0.5 + t**-0.5, lambda t: 0.5 + math.exp(-t / 25)])
def test_the_forecast_is_near_the_truth_and_its_doubt_grows_with_the_distance(shape):
    draws = random.Random(0)
    points = [shape(t) + draws.gauss(0, 0.003) for t in range(1, 51)]
    near, far = forecast(points, 60), forecast(points, 200)
    assert near.value == pytest.approx(shape(60), abs=0.01)
    assert abs(far.value - shape(200)) < 3 * far.doubt
    assert near.doubt < far.doubt < 0.1


def test_the_three_phases_follow_each_other_and_one_spike_moves_nothing():
    curve = [1 + 2 * math.exp(-t / 5) + max(0, t - 45) / 50 for t in range(80)]
    assert [phase(curve[:n]) for n in (10, 45, 80)] == list(Phase)
    assert phase([*curve[:40], 3, *curve[41:45]]) is Phase.FLUCTUATION


@pytest.mark.parametrize("steps", [200, None])
def test_a_target_out_of_reach_fails_the_job_and_one_within_reach_does_not(steps):
    curve = [0.5 + 2 * math.exp(-t / 10) for t in range(200)]
    story = Scenario()
    job = story.submit(stop="target", target=0.1, steps=steps)
    story.report(job, curve[:150])
    story.obey(job)
    assert (job.state, job.reason) == (State.FAILED, Reason.TARGET_UNREACHABLE)
    assert job.message == "loss was not going to reach 0.1"
    assert stop_step(curve, stop="target", target=curve[80] + 1e-4, steps=steps) in (80, 81)
