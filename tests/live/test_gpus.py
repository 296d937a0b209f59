"""A real node on the fake NVML."""

import getpass
import os

import pytest

from tests.cluster import gate, is_alive, printed, reaches, until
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


def errors(cluster):
    return [device["error"] for device in cluster.client.nodes()[0]["devices"]]


def test_a_gpu_on_which_jobs_fail_at_once_is_quarantined(make_cluster, cards, tmp_path):
    cluster = up(make_cluster, cards, "0,1")
    script = ["sh", "-c", '[ "$CUDA_VISIBLE_DEVICES" = 1 ] && sleep 0.3']
    jobs = cluster.submit(script, gpus=1, cpus=1, array="1-20").wait(60).jobs()
    assert sum(job.state == "failed" for job in jobs) < 10
    assert "failed on it at once" in cluster.run("nodes").stdout
    cluster.run("resume", cluster.client.nodes()[0]["name"])
    assert errors(cluster) == [None, None]


@pytest.mark.parametrize(
    ("fault", "word"), [({"xids": [13, 79]}, "Xid error 79"), ({"ecc": 2}, "2 un")]
)
def test_a_gpu_whose_driver_reports_a_fault_is_quarantined(make_cluster, cards, fault, word):
    cluster = up(make_cluster, cards, "0,1")
    cards.cards[0]["xids"] = [13, 31]  # a program's own bugs
    cards.cards[1] |= fault
    cards.save()
    assert word in until(lambda: errors(cluster)[0])
    assert reaches(cluster.submit(SHOW_DEVICES, gpus=1, cpus=1), "running").tasks[0]["gpus"] == [1]
    cluster.run("resume", cluster.client.nodes()[0]["name"])
    assert reaches(cluster.submit(SHOW_DEVICES, gpus=1, cpus=1), "running").tasks[0]["gpus"] == [0]


def test_bookings_outlast_a_start_at_which_nvml_fails(make_cluster, cards):
    cluster = up(make_cluster, cards, "0,1")
    reaches(cluster.submit(SHOW_DEVICES, gpus=1, cpus=1), "running")
    (broken := cards.path.with_suffix(".broken")).write_text("18")
    cluster.run("restart")
    assert "version mismatch" in cluster.run("nodes").stdout
    second = cluster.submit(SHOW_DEVICES, gpus=1, cpus=1)
    assert until(lambda: second.why()["obstacles"])
    broken.unlink()
    assert reaches(second, "running").tasks[0]["gpus"] == [1]


def test_memory_that_no_listed_process_uses_is_not_free(make_cluster, cards):
    cards.cards[1]["unlisted_mib"] = 14_000
    cards.save()
    job = up(make_cluster, cards, "0,1").submit(SHOW_DEVICES, gpus=1, cpus=1)
    assert reaches(job, "running").tasks[0]["gpus"] == [1]


def test_only_on_a_shared_card_is_a_job_over_its_gpu_memory_ended(make_cluster, cards):
    cluster = up(make_cluster, cards, "0")
    jobs = [reaches(cluster.submit(SHOW_DEVICES, gpu_mem="4G", cpus=1), "running") for _ in "ab"]
    over, within = (
        {"pid": job.tasks[0]["pid"], "mib": mib}
        for job, mib in zip(jobs, (9000, 4000), strict=True)
    )
    cards.run_on(1, over, within)
    until(lambda: not is_alive(over["pid"]))
    cards.run_on(1, within | {"mib": 9000})
    assert (jobs[0].wait(60).reason, "--gpu-mem" in jobs[0].message) == ("out_of_memory", True)
    until(lambda: jobs[1].refresh().tasks[0]["usage"]["gpu_mem_mib"] == 9000)
    third = cluster.submit(SHOW_DEVICES, gpu_mem="1G", cpus=1)
    assert until(lambda: third.why()["obstacles"]) == {"gpu_memory": 1}
    assert jobs[1].refresh().state == "running"
    cards.run_on(1)
