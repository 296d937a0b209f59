"""Unmodified Lightning in the less common layouts of ranks."""

import os

import pytest

from tests.cluster import MLSCHED
from tests.trainers.trainings import EAGER, PYTHON, Training, from_one_to, series, succeeds

pytestmark = [
    pytest.mark.timeout(600),
    pytest.mark.skipif(not os.path.exists(PYTHON), reason="`make test-trainers` builds its Python"),
]


def resumes_whole(cluster, folder, variant, ranks, **options):
    (training := Training("lightning", folder / "run")).hold()
    options |= {"preemptible": True, "grace": "5m"}
    job = training.submit(cluster, f"--variant={variant}", "--hold=0:14", **options)
    workers = options.get("workers", 1)
    training.preempt(cluster, job, cpus=options["cpus"], tasks=workers)()
    succeeds(job)
    assert [training.steps(rank=rank) for rank in range(ranks)] == [from_one_to(30)] * ranks
    assert [model["ranks"] for model in training.models()] == [ranks]
    assert [step for step, _ in series(job, "val_loss")] == [10, 20, 30]


@pytest.mark.parametrize("variant", ["two-devices", "two-devices,spawn"])
def test_ranks_that_lightning_starts_itself(isolated, tmp_path, variant):
    resumes_whole(isolated("--cpus=2", *EAGER), tmp_path, variant, 2, cpus=2)


def test_two_workers_with_two_devices_each(isolated, tmp_path):
    cluster = isolated("--cpus=4", *EAGER)
    resumes_whole(cluster, tmp_path, "two-nodes,two-devices", 4, workers=2, cpus=2)


def test_nodes_that_share_no_storage(isolated, tmp_path):
    cluster = isolated("--nodes=0", *EAGER)
    inside = ("nsenter", f"--net=/proc/{cluster.pids('scheduler')[0]}/ns/net", *MLSCHED)
    for name in "ab":
        storage = f"--set=storage={tmp_path / name}"
        cluster.join(cluster.url, name, "--cpus=1", storage, program=inside)
    resumes_whole(cluster, tmp_path, "two-nodes", 2, workers=2, cpus=1)
