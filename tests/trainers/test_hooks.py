"""Where a hook yields, stands aside, or takes a job through a crash or its time limit."""

import time

import pytest

from tests.slow.test_callbacks import Script
from tests.trainers.trainings import (
    PYTHON,
    SECONDS,
    WITH_MLSCHED,
    Training,
    from_one_to,
    series,
    succeeds,
)


@pytest.mark.parametrize("kind", ["lightning", "transformers"])
def test_a_script_that_resumes_by_itself_does_so_and_loses_nothing(one_core, training):
    training.hold()
    job = training.submit(one_core, "--variant=resumes,old-name", "--hold=0:24", preemptible=True)
    training.preempt(one_core, job)()
    assert "this training resumes" not in succeeds(job).logs()
    assert training.steps() == from_one_to(30)


@pytest.mark.parametrize("kind", ["lightning"])
def test_a_retry_goes_on_from_the_last_interval(one_core, training):
    succeeds(training.submit(one_core, "--crash=0:16", retries=1, env={"MLSCHED_SAVE_EVERY": 0}))
    assert training.steps() == [*from_one_to(16), *range(16, 31)]


@pytest.mark.parametrize("kind", ["keras-torch"])
def test_after_its_time_limit_a_rerun_resumes_and_only_then_publishes(one_core, training, kind):
    began = time.monotonic()
    Training(kind, training.folder.with_name("outside")).run_outside()
    ample = 15 + 3 * (time.monotonic() - began)
    training.hold()
    script = ["sh", "-c", '"$@"; touch published', "-", *training.command("--hold=0:14")]
    options = {"cwd": training.folder, "env": training.env, "grace": "5m"}
    job = one_core.submit(script, time=ample, **options)
    training.holds(job)
    training.release_once_asked(one_core, job)
    assert job.wait(SECONDS).reason == "time_limit"
    assert not (training.folder / "published").exists()
    succeeds(job.rerun(time="1h", resume=True))
    assert training.steps() == from_one_to(30)
    assert (training.folder / "published").exists()


@pytest.mark.parametrize("kind", ["lightning"])
@pytest.mark.parametrize(
    ("variant", "switch", "lines"), [("future", "on", 1), ("", "off", 0)], ids=["unknown", "off"]
)
def test_on_an_unknown_version_or_turned_off_it_stands_aside(
    one_core, training, variant, switch, lines
):
    arguments = ("--epochs", "1", "1", f"--variant={variant}")
    job = training.submit(one_core, *arguments, env={"MLSCHED_HOOKS": switch}).wait(SECONDS)
    assert (job.state, len(training.models())) == ("succeeded", 2)
    assert job.logs().count("mlsched:") == job.logs().count("lightning 3.0.0 is not a") == lines
    assert series(job, "loss") == []


@pytest.mark.parametrize("library", ["lightning", "transformers"])
def test_it_yields_to_our_explicit_callback(one_core, library, tmp_path):
    script = Script(library, tmp_path / "run")
    job = one_core.submit(script.command("--save-every=0"), preemptible=True, env=WITH_MLSCHED)
    assert [step for step, _ in series(succeeds(job), script.validation)] == [*range(10, 61, 10)]
    assert [path.name[:5] for path in script.checkpoints.iterdir()] == ["step-"] * 2


def test_it_imports_no_framework_that_the_script_did_not(one_core):
    code = "import sys; print({'torch', 'keras', 'transformers', 'lightning'} & set(sys.modules))"
    job = one_core.submit([PYTHON, "-c", code], preemptible=True)
    assert succeeds(job).logs() == "set()\n"


@pytest.mark.parametrize(
    ("kind", "has_fallen"), [("lightning", True), ("transformers", True), ("keras-torch", False)]
)
def test_it_gives_the_learning_rate(one_core, training, has_fallen):
    job = succeeds(training.submit(one_core))
    schedule = job._record.progress.schedule
    first = 1e-3 if training.framework == "transformers" else 0.02
    assert schedule.peak == pytest.approx(first, 0.1)
    assert (schedule.rate < 0.9 * schedule.peak, schedule.has_restarted) == (has_fallen, False)
    assert not schedule.is_fixed  # a schedule, or for Keras a callback that might be one
    assert not any("_rate" in point for point in job.metrics())


@pytest.mark.parametrize("kind", ["transformers"])
def test_a_trainer_that_has_no_schedule_says_so(one_core, training):
    job = succeeds(training.submit(one_core, "--variant=constant"))
    assert job._record.progress.schedule.is_fixed
