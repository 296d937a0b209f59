"""A real node on the fake NVML."""

import getpass
import os

import pytest

from tests.cluster import gate, printed, reaches, until
from tests.gpus import Cards, card

SHOW_DEVICES = ["sh", "-c", "echo $CUDA_DEVICE_ORDER $CUDA_VISIBLE_DEVICES; exec sleep 600"]


@pytest.fixture
def cards(tmp_path):
    return Cards(tmp_path, card("GPU-b", 0x82), card("GPU-a", 0x3B), card("GPU-c", 0xC1))


def up(make_cluster, cards, visible):
    return make_cluster(env={**cards.env, "CUDA_VISIBLE_DEVICES": visible}).up("--cpus=4")


def test_jobs_get_the_nodes_own_gpus_by_index_and_share_them_by_memory(make_cluster, cards):
    cluster = up(make_cluster, cards, "1,2")
    whole = cluster.submit(SHOW_DEVICES, gpus=1, cpus=1)
    shared = [cluster.submit(SHOW_DEVICES, gpu_mem="6G", cpus=1) for _ in range(3)]
    seen = [printed(job, "PCI_BUS_ID").split()[1] for job in (whole, *shared[:2])]
    assert (seen, whole.refresh().tasks[0]["gpus"]) == (["1", "2", "2"], [1])
    assert until(lambda: shared[2].why()["obstacles"]) == {"gpu_memory": 1}
    assert (
        "the largest node has 2" in cluster.run("submit", "--gpus=3", "--", "true", status=2).stderr
    )


def test_a_colleagues_gpu_is_shown_and_avoided(make_cluster, cards):
    cards.run_on(1, {"pid": os.getpid(), "mib": 9000})
    cluster = up(make_cluster, cards, "0,1")
    first, second = (cluster.submit(SHOW_DEVICES, gpus=1, cpus=1) for _ in range(2))
    assert reaches(first, "running").tasks[0]["gpus"] == [1]
    assert until(lambda: second.why()["obstacles"]) == {"foreign_gpu": 1}
    assert f"{getpass.getuser()}'s " in cluster.run("nodes").stdout
    cards.run_on(1)
    assert reaches(second, "running").tasks[0]["gpus"] == [0]


def test_a_gpu_is_reused_only_once_the_jobs_process_has_left_it(make_cluster, cards, tmp_path):
    cluster = up(make_cluster, cards, "0")
    first = reaches(cluster.submit(gate(tmp_path / "go"), gpus=1, cpus=1), "running")
    pid = first.tasks[0]["pid"]
    cards.run_on(1, {"pid": pid, "mib": 100})
    until(lambda: (first.tasks[0]["usage"] or {}).get("gpu_mem_mib") == 100)
    second = cluster.submit(["true"], gpus=1, cpus=1)
    (tmp_path / "go").touch()
    until(lambda: not os.path.exists(f"/proc/{pid}"))
    reaches(cluster.submit(["sleep", "1"]), "succeeded")
    assert second.refresh().state == "queued"
    cards.run_on(1)
    assert (second.wait(60).state, first.refresh().tasks[0]["usage"]["gpu_mem_mib"]) == (
        "succeeded",
        100,
    )
