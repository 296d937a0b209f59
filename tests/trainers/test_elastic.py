"""Unchanged scripts for one device, which the scheduler resizes without changing their training."""

import pytest

from tests.cluster import gate, reaches, until
from tests.trainers.trainings import EAGER, SECONDS, Training, from_one_to, succeeds


def sized(folder):
    return Training("sized", folder)


def grown(cluster, training, variant):
    """Begins beside another job, and is stopped to take its core in the second epoch."""
    other = reaches(cluster.submit(gate(training.folder / "open")), "running")
    training.hold()
    job = training.submit(cluster, f"--variant={variant}", "--hold=0:14", workers="1:2", grace="5m")
    training.holds(job)
    (training.folder / "open").touch()
    other.wait()
    training.release_once_asked(cluster, job)
    return succeeds(job)


@pytest.mark.parametrize(
    ("variant", "shares"),
    [
        ("lightning", [2] * 9 + [3]),
        ("transformers", [2] * 9 + [3]),
        ("transformers,accumulates,normalises", [2] * 10),
    ],
)
def test_a_second_worker_shares_each_step_and_the_weights_stay(isolated, tmp_path, variant, shares):
    training = sized(tmp_path / "run")
    grown(isolated("--cpus=2", *EAGER), training, variant)
    (alone,) = sized(tmp_path / "alone").run_outside(f"--variant={variant}").models()
    (model,) = training.models()
    assert (model["workers"], model["seen"]) == (2, shares)
    assert training.steps(rank=0) == from_one_to(30)
    assert model["values"] == pytest.approx(alone["values"], abs=1e-4)


def test_a_script_that_divides_its_batch_by_itself_is_not_divided_again(isolated, tmp_path):
    training = sized(tmp_path / "run")
    grown(isolated("--cpus=2", *EAGER), training, "lightning,divides")
    assert training.models()[0]["seen"] == [2] * 10
    assert training.steps(rank=0) == from_one_to(30)


@pytest.mark.parametrize(
    ("variant", "cause"),
    [("lightning,normalises", "batch normalisation"), ("transformers,sums", "a mean over samples")],
)
def test_a_training_that_more_workers_would_change_keeps_one(isolated, tmp_path, variant, cause):
    training = sized(tmp_path / "run")
    job = training.submit(isolated("--cpus=2", *EAGER), f"--variant={variant}", workers="1:2")
    until(lambda: job.refresh().finished_at, SECONDS)
    assert "keeps to 1 of its workers" in succeeds(job).logs()
    assert cause in job.logs()
    assert (training.steps(rank=0), training.steps(rank=1)) == (from_one_to(30), [])
