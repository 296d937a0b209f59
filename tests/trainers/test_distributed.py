"""Workers form one group, or the job fails."""

import pytest

from tests.trainers.trainings import EAGER, SECONDS, from_one_to, series, succeeds

TORCHRUN = ("-m", "torch.distributed.run")


@pytest.mark.parametrize(("kind", "launcher"), [("lightning", ()), ("transformers", TORCHRUN)])
def test_two_workers_train_as_one_and_resume_at_one_step(isolated, training, launcher):
    cluster = isolated("--cpus=2", *EAGER)
    training.hold()
    env = training.fetch_for_offline_use()
    arguments = ("--variant=two-nodes", "--hold=0:14")
    job = training.submit(
        cluster, *arguments, launcher=launcher, env=env, workers=2, preemptible=True, grace="5m"
    )
    resume = training.preempt(cluster, job, cpus=2, tasks=2)
    assert training.models() == []
    resume()
    succeeds(job)
    assert training.steps(rank=0) == training.steps(rank=1) == from_one_to(30)
    assert [model["ranks"] for model in training.models()] == [2]
    assert [step for step, _ in series(job, training.validation)] == [10, 20, 30]


@pytest.mark.parametrize("kind", ["lightning"])
def test_an_early_stop_under_torchrun_succeeds(isolated, training):
    arguments = ("--variant=two-devices", "--epochs", "100000")
    launcher = (*TORCHRUN, "--nproc-per-node=2")
    options = {"launcher": launcher, "cpus": 2, "stop": "target", "target": 0.3}
    job = succeeds(training.submit(isolated("--cpus=2"), *arguments, **options))
    assert (job.reason, job.exit_code) == ("target", 0)
    assert training.steps(rank=0) == training.steps(rank=1)
    assert training.models()[0]["score"] < 0.3


@pytest.mark.parametrize(
    ("kind", "remedy"), [("lightning", "num_nodes=2"), ("keras-torch", "strategy")]
)
def test_workers_that_would_each_train_alone_fail_before_a_step(cluster, training, remedy):
    job = training.submit(cluster, workers=2).wait(SECONDS)
    assert (job.state, training.steps(rank=0), training.steps(rank=1)) == ("failed", [], [])
    assert remedy in job.logs(task=0) + job.logs(task=1)
