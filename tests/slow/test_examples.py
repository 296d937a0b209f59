import re
import sys
from pathlib import Path

import pytest

from tests.cluster import reaches

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_a_resumed_example_ends_as_an_undisturbed_one_does(cluster, tmp_path):
    def train(folder, epochs):
        (tmp_path / folder).mkdir(exist_ok=True)
        command = ["env", f"MLSCHED_CHECKPOINT_DIR={tmp_path / folder}", sys.executable, "svm.py"]
        return cluster.submit([*command, f"--epochs={epochs}"], cwd=EXAMPLES)

    whole = train("a", 4)
    reaches(train("b", 2), "succeeded")
    resumed = train("b", 4).wait(120).metrics()
    assert [point["step"] for point in resumed] == [3, 4]
    assert resumed[-1]["loss"] == whole.wait(120).metrics()[-1]["loss"]


def test_one_example_imports_nothing_of_ours():
    assert not re.search(
        r"^(import|from) (mlsched|digits)", (EXAMPLES / "mlp.py").read_text(), re.M
    )


@pytest.mark.parametrize(
    "arguments",
    [
        ("--workers=1", "--servers=1", "--", sys.executable, "parameter_server.py", "--steps=150"),
        ("pipeline.toml", "--", sys.executable, "pipeline.py", "--steps=60"),
    ],
    ids=["parameter server", "pipeline"],
)
def test_the_examples_learn(arguments, isolated):
    cluster = isolated("--cpus=2")
    job = cluster.client.job(cluster.run("submit", *arguments, cwd=EXAMPLES).stdout.strip())
    assert job.wait(150).state == "succeeded", job.logs()
    losses = [point["loss"] for point in job.metrics()]
    assert losses[-1] < losses[0] / 3


@pytest.mark.timeout(600)
def test_the_demo_trains_all_five_families_with_a_preemption_and_an_early_stop(
    make_cluster, tmp_path
):
    demo = make_cluster(env={"TMPDIR": str(tmp_path)}).spawn("demo")
    summary, events = demo.communicate()
    assert demo.returncode == 0, events
    accuracy = {
        name: float(value) for name, value in re.findall(r"(\w+) +succeeded +([\d.]+)%", summary)
    }
    assert accuracy.keys() == {"alexnet", "resnet", "mlp", "lstm", "svm"}
    assert min(accuracy.values()) > 90
    assert re.search(r"Early stops: [1-9].*Preemptions: [1-9]", summary)
    assert not list(tmp_path.glob("mlsched-demo-*"))


def test_optuna_runs_its_trials_as_jobs(cluster):
    pytest.importorskip("optuna")
    arguments = ("optuna_search.py", "--trials=6", "--epochs=100")
    said = cluster.run(*arguments, program=[sys.executable], cwd=EXAMPLES).stdout
    assert float(re.search(r"best val_acc (\S+)", said)[1]) > 0.8
    assert sum(job.name.startswith("trial") for job in cluster.client.jobs()) == 6
