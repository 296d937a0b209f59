"""Each kind of script runs to its end, stops early with a model, and survives a preemption."""

import shlex

import pytest

from tests.trainers.trainings import Training, from_one_to, series, succeeds

TRAINERS = ["lightning", "transformers", "keras-tensorflow", "keras-torch", "keras-jax"]
TWO_RUNS = ("--epochs", "2", "3")


@pytest.mark.parametrize("kind", [*TRAINERS, "plain"])
def test_a_job_is_only_observed_and_if_preempted_takes_each_step_once(one_core, kind, tmp_path):
    outside = Training(kind, tmp_path / "outside").run_outside(*TWO_RUNS)

    observed = Training(kind, tmp_path / "observed")
    job = succeeds(observed.submit(one_core, *TWO_RUNS))
    assert observed.models() == outside.models()
    losses = [loss for model in outside.models() for loss in model["losses"]]
    assert [loss for _, loss in series(job, "loss")] == pytest.approx(losses, rel=1e-6)
    every = 10 if kind.startswith("keras") else 1
    lengths = (20,) if kind == "plain" else (20, 30)
    steps = [step for last in lengths for step in range(every, last + 1, every)]
    assert [step for step, _ in series(job, "loss")] == steps
    last = (lengths[-1], pytest.approx(outside.models()[-1]["score"], abs=1e-6))
    assert series(job, observed.validation)[-1] == last
    assert len(series(job, observed.validation)) == sum(lengths) // 10
    assert not list(one_core.home.rglob("fit-*"))
    if kind == "plain":
        return

    (preempted := Training(kind, tmp_path / "preempted")).hold()
    job = preempted.submit(one_core, *TWO_RUNS, "--hold=1:14", preemptible=True)
    resume = preempted.preempt(one_core, job)
    assert preempted.steps(run=1) == from_one_to(14)
    assert len(preempted.models()) == 1
    assert one_core.json("show", job.id)["progress"] == pytest.approx(14 / 30)
    resume()
    assert not succeeds(job).why()["restarts_from_zero"]
    assert (preempted.steps(run=0), preempted.steps(run=1)) == (from_one_to(20), from_one_to(30))
    assert preempted.results() == outside.results()


@pytest.mark.parametrize("kind", TRAINERS[:3])
def test_an_early_stop_ends_one_fit_and_the_script_goes_on(one_core, training):
    command = training.command("--epochs", "100000", "3")
    script = ["sh", "-c", '"$@" | tee log && touch published', "-", *command]
    options = {"stop": "target", "target": 0.3, "grace": "1s", "env": training.env}
    job = succeeds(one_core.submit(script, cwd=training.folder, **options))
    assert (job.reason, job.exit_code) == ("target", 0)
    stopped, whole = training.models()
    assert stopped["score"] < 0.3 < whole["score"]
    assert training.steps(run=1) == from_one_to(30)
    assert (training.folder / "published").exists()


@pytest.mark.parametrize("kind", ["plain"])
def test_a_loop_that_has_written_a_checkpoint_is_stopped_and_leaves_it_whole(one_core, training):
    load = f"{training.command()[0]} -c 'import torch; print(list(torch.load(\"model.pt\")))'"
    script = ["sh", "-c", f'"$@" && {load}', "-", *training.command("--epochs", "10000000")]
    job = succeeds(one_core.submit(script, cwd=training.folder, stop="target", target=0.3))
    assert (job.reason, job.exit_code) == ("target", 0)
    assert job.logs().endswith("['weight', 'bias']\n")


@pytest.mark.parametrize("hooks", ["on", "off"])
def test_lightning_requeues_itself_on_a_signal_and_resumes(one_core, tmp_path, hooks):
    (training := Training("lightning", tmp_path / "run")).hold()
    command = shlex.join(training.command("--hold=0:14"))
    script = f"#!/bin/bash\n#SBATCH --time=30 --signal=SIGUSR1@90\nsrun {command}\n"
    (training.folder / "job.sh").write_text(script)
    one_core.run("slurm-commands", tmp_path)
    terms = {"cwd": training.folder, "env": {"MLSCHED_HOOKS": hooks}}
    number = one_core.run("--parsable", "job.sh", program=[tmp_path / "sbatch"], **terms).stdout
    training.holds(job := one_core.client.job(1))
    one_core.run("--signal=USR1", number.strip(), program=[tmp_path / "scancel"])
    training.release_once_asked(one_core, job)
    assert succeeds(job).attempts == 2
    assert "auto-requeue signal" in job.logs()
    assert training.steps() == [*from_one_to(14), *range(14, 31)]  # the signal came within step 14
