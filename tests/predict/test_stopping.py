import math
import random

import pytest

from mlsched.model.job import Reason, State
from mlsched.model.progress import Curve
from mlsched.scheduling.predict import curves
from tests.scenario import Scenario, falling, flattened

NAN = math.nan


def stop_step(losses, **options):
    story = Scenario()
    job = story.submit(**options)
    for step, loss in enumerate(losses, start=1):
        story.report(job, [loss], first_step=step)
        if job.state is State.STOPPING:
            return step
    return None


def test_nothing_is_stopped_without_a_rule():
    assert stop_step(flattened(200) + [NAN] * 20, target=5) is None


def test_a_flat_loss_converges_and_the_job_succeeds():
    story = Scenario()
    job = story.submit(stop="converged")
    story.report(job, flattened(60))
    story.obey(job, exit_code=143)
    assert (job.state, job.reason) == (State.SUCCEEDED, Reason.CONVERGED)


@pytest.mark.parametrize("noise", [0, 0.002, 0.02])
@pytest.mark.parametrize(
    "shape",
    [
        lambda t: 10 - 0.001 * t,
        lambda t: 1 + 3 / math.sqrt(t + 1),
        lambda t: 2.3 if t < 40 else 2.3 - (t - 40) / 400,
    ],
    ids=["slow", "power law", "warm-up"],
)
def test_a_loss_that_still_falls_is_left_alone(shape, noise):
    rng = random.Random(0)
    losses = [shape(t) * (1 + rng.gauss(0, noise)) for t in range(600)]
    assert stop_step(losses, stop="converged") is None


def test_a_noisy_plateau_converges_once_the_fall_is_over():
    rng = random.Random(1)
    losses = [0.3 + 2 * math.exp(-t / 10) + rng.gauss(0, 0.01) for t in range(400)]
    assert 50 < stop_step(losses, stop="converged") < 250


def test_the_scale_of_the_loss_does_not_matter():
    steps = {
        stop_step([k * x for x in flattened(99)], stop="converged") for k in (2**-20, 1, 2**20)
    }
    assert len(steps) == 1
    assert None not in steps


def test_min_steps_holds_a_rule_back():
    assert stop_step(flattened(200), stop="converged", min_steps=150) == 150
    assert stop_step(flattened(200), stop="target", target=1, min_steps=150) == 150


def test_a_target_is_met_from_either_side():
    assert stop_step([3, 2, 1, 0.5], stop="target", target=1) == 3
    assert stop_step([0.5, 0.8, 0.95], stop="target", target=0.9, metric="acc") == 3


def test_one_lucky_batch_does_not_meet_a_target():
    rng = random.Random(0)
    losses = [0.6 + rng.gauss(0, 0.1) for _ in range(20)] + [0.29] + [0.6] * 3 + [0.1] * 9
    assert stop_step(losses, stop="target", target=0.3) > 24


def test_validation_decides_where_there_is_any():
    story = Scenario()
    job = story.submit(stop="target", target=1)
    story.report(job, [2, 0.1], validation=[2, 1.5])
    story.report(job, [0.05], first_step=3)
    assert job.state is State.RUNNING
    story.report(job, validation=[0.9], first_step=3)
    assert job.attempt.stop is Reason.TARGET


def test_overfitting_converges_although_the_training_loss_falls():
    story = Scenario()
    job = story.submit(stop="converged")
    story.report(job, falling(60), validation=[abs(t - 15) / 10 + 1 for t in range(60)])
    assert job.attempt.stop is Reason.CONVERGED


def test_single_nans_stay_out_of_the_curve():
    losses = [NAN if t % 7 == 3 else x for t, x in enumerate(flattened(99))]
    story = Scenario()
    job = story.submit(stop="converged")
    story.report(job, losses)
    assert job.attempt.stop is Reason.CONVERGED
    assert all(map(math.isfinite, job.progress.training.points))


def test_one_jobs_nans_touch_no_other_job():
    story = Scenario()
    broken = story.submit(stop="converged")
    healthy = story.submit(stop="converged")
    story.report(broken, [1.0] + [NAN] * 5)
    story.after(1)
    assert math.isfinite(broken.priority.value)
    story.obey(broken)
    story.report(healthy, flattened(60))
    assert (broken.state, broken.reason) == (State.FAILED, Reason.DIVERGED)
    assert healthy.attempt.stop is Reason.CONVERGED


def test_a_curve_stays_small_however_long_the_job():
    curve = Curve()
    for step in range(50_000):
        curves.add(curve, float(step), "min")
    assert len(curve.points) < curves.MAX_POINTS
    assert curve.points == sorted(curve.points)
    assert (curve.best, curve.last) == (0, 49_999)
