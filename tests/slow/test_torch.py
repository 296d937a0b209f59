"""Real PyTorch across ranks. Its rendezvous listens widely, so each cluster has a namespace."""

import sys

import pytest

from tests.cluster import gate, printed, reaches, until

torch = pytest.importorskip("torch")

TRAIN = """
import os, sys, time, torch
from mlsched.torch import Loop

def train(folder):
    torch.manual_seed(0)
    x, y = torch.randn(101, 5), torch.randn(101, 1)
    model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)
    loop = Loop(model, optimizer, samples=101, batch_size=10, epochs=300)
    print(f"{loop.workers} workers on {os.environ.get('MLSCHED_NODE')}")
    for indices in loop:
        loop.backward(torch.nn.functional.mse_loss(loop.model(x[indices]), y[indices]))
        if folder and not os.path.exists(f"{folder}/hurry"):
            time.sleep(0.4 / loop.workers)
    return model.state_dict()

if __name__ == "__main__":
    weights = train(sys.argv[1])
    if os.environ["RANK"] == "0":
        torch.save(weights, f"{sys.argv[1]}/weights.pt")
"""


@pytest.mark.timeout(420)
def test_a_job_is_resized_preempted_and_moved_and_ends_with_the_same_weights(isolated, tmp_path):
    cluster = isolated("--nodes=2", "--cpus=1", "--set=min_run=1s", "--set=min_run_startups=0")
    (script := tmp_path / "train.py").write_text(TRAIN)
    blocker = reaches(cluster.submit(gate(tmp_path / "first")), "running")
    job = cluster.submit(
        [sys.executable, script, tmp_path], workers="1:2", preemptible=True, steps=3300
    )

    def trains(attempt):
        """Its nodes, once that attempt has reported."""
        until(lambda: job.logs().count(" workers on ") >= attempt, 120)
        reports = len(job.metrics())
        until(lambda: len(job.metrics()) > reports)
        return [task["node"] for task in job.refresh().tasks]

    assert len(trains(1)) == 1
    blocker.cancel()
    assert len(trains(2)) == 2
    blocker = cluster.submit(gate(tmp_path / "second"))
    (home,) = trains(3)
    urgent = cluster.submit(["true"], urgency=10, require={"node": home})
    assert urgent.wait(60).state == "succeeded"
    assert trains(4) == [home]
    cluster.run("drain", home)
    blocker.cancel()
    assert trains(5) == [blocker.refresh().tasks[0]["node"]]
    (tmp_path / "hurry").touch()
    assert job.wait(120).state == "succeeded"

    history = cluster.json("show", job.id)["history"]
    assert [each["workers"] for each in history] == [1, 2, 1, 1, 1]
    assert [each["reason"] for each in history] == [*["resized"] * 2, *["preempted"] * 2, None]
    exec(TRAIN, module := {"__name__": "undisturbed"})
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), module["train"](None))


def test_two_plain_torchrun_jobs_run_at_once(isolated, tmp_path):
    cluster = isolated("--cpus=3")
    (script := tmp_path / "plain.py").write_text(
        "import os, sys, time, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(total := torch.ones(1))\n"
        "print('sum', int(total), flush=True)\n"
        "while not os.path.exists(sys.argv[1]): time.sleep(0.1)\n"
        "dist.destroy_process_group()\n"
    )
    command = [sys.executable, "-m", "torch.distributed.run", script, tmp_path / "open"]
    gang, single = cluster.submit(command, workers=2), cluster.submit(command)
    until(lambda: "sum 2" in gang.logs() or gang.refresh().finished_at, 150)
    printed(single, "sum 1")
    (tmp_path / "open").touch()
    assert [job.wait(60).state for job in (gang, single)] == ["succeeded"] * 2
