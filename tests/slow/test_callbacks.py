"""The callbacks, in the real Lightning and Hugging Face trainers."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.cluster import gate, reaches, until
from tests.trainers.trainings import EAGER, PYTHON, WITH_MLSCHED

SCRIPTS = Path(__file__).with_name("callbacks")
ENV = {"HF_HUB_OFFLINE": "1", **WITH_MLSCHED}
ALL_STEPS = list(range(1, 61))


class Script:
    def __init__(self, library, folder):
        self.library, self.folder = library, folder
        self.validation = "val_loss" if library == "lightning" else "eval_loss"
        folder.mkdir()

    def command(self, *arguments, launcher=()):
        script = SCRIPTS / f"with_{self.library}.py"
        return [PYTHON, *launcher, str(script), str(self.folder), *arguments]

    def steps(self, rank=0, attempt=None):
        lines = (line.split() for line in (self.folder / f"steps-{rank}").read_text().splitlines())
        return [int(step) for number, step in lines if attempt in (None, int(number))]

    def published(self, rank=0):
        path = self.folder / f"published-{rank}"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    @property
    def checkpoints(self):
        return Path((self.folder / "checkpoints").read_text())

    def holds(self, job):
        until(lambda: (self.folder / "holding").exists() or job.refresh().finished_at, 150)
        assert not job.finished_at, job.logs()


@pytest.fixture(scope="module", params=["lightning", "transformers"])
def library(request):
    if not os.path.exists(PYTHON):
        pytest.skip("needs the environment that `make test-trainers` builds")
    return request.param


@pytest.fixture
def script(library, tmp_path):
    return Script(library, tmp_path / "run")


@pytest.fixture(scope="module")
def outside(library, tmp_path_factory):
    """An undisturbed run with no scheduler."""
    script = Script(library, tmp_path_factory.mktemp("outside") / "run")
    env = {name: value for name, value in os.environ.items() if not name.startswith("MLSCHED_")}
    env["OMP_NUM_THREADS"] = "1"  # as in a job with one core, so that sums round alike
    command = script.command("--save-every=0")
    subprocess.run(command, env=env | ENV, cwd=script.folder, check=True, timeout=150)
    return script


def succeeds(job):
    assert job.wait(150).state == "succeeded", (job.reason, job.logs())


def series(job, name):
    return [(report["step"], report[name]) for report in job.metrics() if name in report]


def saved_steps(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.iterdir())


def preempt(cluster, script, job, cpus=1):
    """Returns what lets the job run again."""
    script.holds(job)
    reaches(cluster.submit(gate(script.folder / "open"), urgency=10, cpus=cpus), "running")
    assert job.refresh().state == "queued"
    return (script.folder / "open").touch


def test_outside_mlsched_it_does_nothing(outside):
    assert outside.steps() == ALL_STEPS
    assert {path.name for path in outside.folder.iterdir()} == {"own", "published-0", "steps-0"}


def test_reports_arrive_and_each_validation_counts_once(make_cluster, script, outside):
    cluster = make_cluster().up("--cpus=1", "--gpus=0")
    succeeds(job := cluster.submit(script.command("--save-every=0"), env=ENV))
    validation, training = series(job, script.validation), series(job, "loss")
    assert [step for step, _ in validation] == [10, 20, 30, 40, 50, 60]
    assert [step for step, _ in training] == sorted({step for step, _ in training})
    assert training[-1][0] == 60
    assert training[-1][1] < training[0][1]
    assert not series(job, "train_loss")
    assert len(saved_steps(script.checkpoints)) == 2
    assert script.published() == outside.published()
    if script.library == "lightning":
        assert {value for _, value in series(job, "size")} == {4}
        assert series(job, "val_size") == [(step, 40) for step, _ in validation]
        assert [step for step, _ in series(job, "mean_error")] == [10, 20, 30, 40, 50, 60]
        assert training[-1][1] == pytest.approx(validation[-1][1], rel=0.3)
    else:
        (own,) = (script.folder / "own").iterdir()
        assert not (own / "optimizer.pt").exists()


def test_a_reached_target_ends_it_and_the_script_goes_on(make_cluster, script):
    cluster = make_cluster().up("--cpus=1", "--gpus=0")
    command = script.command("--epochs=500", "--pause=0.02")
    succeeds(job := cluster.submit(command, stop="target", target=1.0, env=ENV))
    assert (job.reason, job.exit_code) == ("target", 0)
    (published,) = script.published()
    assert saved_steps(script.checkpoints) == [published["step"]] == script.steps()[-1:]
    assert published["step"] < 5000


@pytest.mark.parametrize("step", [13, 20], ids=["mid-epoch", "epoch-end"])
def test_a_preempted_job_takes_each_step_once(make_cluster, script, outside, step):
    cluster = make_cluster().up("--cpus=1", "--gpus=0", *EAGER)
    command = script.command(f"--hold-at={step}", "--pause=0.11")
    job = cluster.submit(command, preemptible=True, env=ENV)
    resume = preempt(cluster, script, job)
    assert saved_steps(script.checkpoints) == script.steps()[-1:]
    assert script.steps()[-1] in (step, step + 1)
    assert not script.published()
    resume()
    succeeds(job)
    assert script.steps() == ALL_STEPS
    assert [step for step, _ in series(job, script.validation)] == [10, 20, 30, 40, 50, 60]
    assert script.published() == outside.published()


def test_a_retry_passes_over_a_half_written_checkpoint(make_cluster, script):
    cluster = make_cluster().up("--cpus=1", "--gpus=0")
    command = script.command("--save-every=0", "--crash-at=5", "--pause=0.11")
    succeeds(cluster.submit(command, retries=1, env=ENV))
    assert script.steps(attempt=1) == [1, 2, 3, 4, 5]
    assert script.steps(attempt=2) == ALL_STEPS[4:]
    assert len(saved_steps(script.checkpoints)) == 2
    assert not list(script.checkpoints.rglob("half"))


def test_a_torn_checkpoint_is_passed_over(make_cluster, script):
    cluster = make_cluster().up("--cpus=1", "--gpus=0", *EAGER)
    command = script.command("--save-every=0", "--hold-at=13", "--pause=0.11")
    job = cluster.submit(command, preemptible=True, env=ENV)
    resume = preempt(cluster, script, job)
    previous, latest = saved_steps(folder := script.checkpoints)
    files = (path for path in (folder / f"step-{latest}").rglob("*") if path.is_file())
    os.truncate(max(files, key=lambda path: path.stat().st_size), 100)
    resume()
    succeeds(job)
    assert script.steps(attempt=2) == ALL_STEPS[previous:]
    assert "which is damaged" in job.logs()


@pytest.mark.timeout(360)
def test_two_ranks_stop_at_one_step_and_only_the_first_reports(isolated, script):
    cluster = isolated("--cpus=2", *EAGER)
    command = script.command("--hold-at=13", launcher=("-m", "torch.distributed.run"))
    job = cluster.submit(command, workers=2, preemptible=True, env=ENV)
    resume = preempt(cluster, script, job, cpus=2)
    assert script.steps(0) == script.steps(1)
    assert saved_steps(script.checkpoints) == script.steps()[-1:]
    assert not script.published(0) + script.published(1)
    resume()
    succeeds(job)
    assert script.steps(0) == script.steps(1) == ALL_STEPS
    assert script.published(0) == script.published(1) != []
    assert [step for step, _ in series(job, script.validation)] == [10, 20, 30, 40, 50, 60]
    assert "Traceback" not in job.logs()


@pytest.mark.parametrize("library", ["lightning"], indirect=True)
def test_pytorch_lightning_takes_the_same_callback(make_cluster, script):
    cluster = make_cluster().up("--cpus=1", "--gpus=0")
    command = script.command("--package=pytorch_lightning", "--save-every=0")
    succeeds(job := cluster.submit(command, env=ENV))
    assert len(series(job, "val_loss")) == 6
    assert len(saved_steps(script.checkpoints)) == 2
