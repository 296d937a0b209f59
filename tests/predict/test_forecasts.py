"""The networks' recipe, and what users are shown of their forecasts."""

import math
import random

import numpy as np
import pytest
import safetensors.numpy
import torch

from mlsched.api.forecasts import forecast_text, forecast_view, hindsight_view
from mlsched.learn.forecasts import __main__ as recipe
from mlsched.learn.forecasts import examples, generated, real
from mlsched.learn.forecasts.fitting import Examples, Network
from mlsched.model.family import Family
from mlsched.model.job import Reason
from mlsched.scheduling.predict import network
from mlsched.scheduling.predict.outlook import GAINS
from mlsched.scheduling.predict.plateaus import TOLERANCE
from tests.scenario import Scenario, flattened, node_spec


def played(play, families, size):
    draws = np.random.default_rng(2026)  # the recipe's seed is 0
    return [each for _ in range(families) for each in play(draws, generated.family(draws, size, 6))]


@pytest.mark.parametrize("play", [examples.of_runs, examples.of_sweeps])
def test_numpy_gives_what_torch_does(play, tmp_path):
    found = played(play, 3, 16)
    batch = Examples(*(each.float() for each in Examples.of(found)))
    members = [Network(batch), Network(batch)]
    recipe._save(members, path := tmp_path / "x.safetensors")
    ensemble = network.Ensemble(safetensors.numpy.load_file(path))
    expected = torch.stack([member(batch).sigmoid() for member in members]).mean(0).detach()
    chances = [ensemble.chances(features) for features, _ in found]
    assert np.allclose(chances, expected, atol=2e-3)


def test_the_shipped_forecast_is_calibrated_on_fresh_curves():
    found, place = played(examples.of_runs, 150, 6), GAINS.index(TOLERANCE)
    chances = np.array([network.shipped("runs").chances(each)[place] for each, _ in found])
    gained = np.array([outcomes[place] for _, outcomes in found])
    for low, high in (0, 0.1), (0.1, 0.5), (0.5, 0.9), (0.9, 1):
        part = (chances > low) & (chances <= high)
        assert gained[part].mean() == pytest.approx(chances[part].mean(), abs=0.07)
    assert np.mean((chances > 0.5) == gained) > 0.85


def test_the_recipe_fits_a_network_without_each_source(tmp_path, monkeypatch):
    rows = [f"{name},{name},val_loss,min" for name in "ab"]
    (tmp_path / "index.csv").write_text("\n".join(["task,source,metric,mode", *rows]))
    for name in "ab":
        runs = (" ".join(str(run + 1 / step) for step in range(1, 21)) for run in range(1, 9))
        (tmp_path / f"{name}.csv").write_text("\n".join(["values", *runs, "1 nan"]))
    monkeypatch.setattr(recipe, "_CHUNK", 50)
    small = recipe.RECIPES["runs"]._replace(generated_chunks=1, members=1, steps=5, tuning_steps=5)
    recipe.train("runs", small, real.tasks(tmp_path), tmp_path / "out")
    folds = {path.parent.name for path in tmp_path.glob("out/*/runs.safetensors")}
    assert folds == {"all", "without-a", "without-b"}


@pytest.mark.parametrize("metric", ["loss", "acc"])
def test_the_band_holds_the_end_of_a_run_and_narrows_as_that_nears(metric):
    draws, story = random.Random(0), Scenario()
    losses = [0.2 + 0.7 * math.exp(-t / 25) + draws.gauss(0, 0.001) for t in range(100)]
    values = losses if metric == "loss" else [1 - loss for loss in losses]
    job, widths = story.submit(metric=metric, steps=100, stop="converged"), []
    for first, last in (0, 30), (30, 70):
        story.report(job, validation=values[first:last], first_step=first + 1)
        ahead = forecast_view(job, Family())
        assert ahead["low"] < values[-1] < ahead["high"]
        assert (ahead["step"], ahead["gain_chance"] > 0.9) == (100, True)
        widths.append(ahead["high"] - ahead["low"])
    assert widths[1] < widths[0] / 2
    assert "counts as converged below 10%" in forecast_text(job, ahead)[1]


def test_why_says_what_a_flat_curve_waits_for():
    story = Scenario()
    job = story.submit(steps=100, stop="converged")
    story.report(job, flattened(60), rate=0.1)
    assert (
        "its learning rate has yet to fall" in forecast_text(job, forecast_view(job, Family()))[-1]
    )


@pytest.mark.parametrize("values", [[0.0] * 30, [1e99, -1e99] * 15, [-5.0] * 30, [1e-300] * 30])
def test_any_finite_curve_has_a_finite_forecast(values):
    story = Scenario()
    for _ in range(2):
        job = story.submit("train.py", metric="reward", steps=60)
        story.report(job, [values[0] - 1, *values])
        ahead = forecast_view(job, story.state.families.get(job.family, Family()))
        assert all(math.isfinite(ahead[name]) for name in ("low", "best", "high", "gain_chance"))
        story.end(job)


def test_a_job_without_a_rule_is_told_where_one_would_have_stopped_it():
    story = Scenario(node_spec(cpus=2))
    free, ruled = story.submit(steps=100), story.submit(steps=100, stop="converged")
    for step, loss in enumerate(flattened(100), 1):
        if not ruled.attempt.stop:
            story.report(ruled, [loss], first_step=step)
    story.report(free, flattened(100), seconds=2)
    story.after(200)
    story.end(free)
    found = hindsight_view(free, story.state.families[free.family], story.now)
    step = ruled.progress.step
    assert found == {"step": step, "best": 0.5, "saved_seconds": 2 * (100 - step)}
    assert hindsight_view(ruled, Family(), story.now) is None


@pytest.mark.parametrize(
    ("options", "saved"), [({}, 80), ({"time": 150}, 30), ({"steps": None}, None)]
)
def test_a_stop_saves_the_time_that_was_left(options, saved):
    story = Scenario()
    job = story.submit(**{"steps": 100, "stop": "converged", **options})
    story.report(job, flattened(60), seconds=2)
    story.after(120)
    story.obey(job)
    assert (job.reason, job.saved_seconds) == (Reason.CONVERGED, saved)
