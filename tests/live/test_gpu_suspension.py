"""Suspending jobs that hold a GPU: a real node and real processes, on the fake CUDA driver."""

import pytest

from mlsched import MlschedError
from mlsched_workers.hardware.gpu_suspension import run_trial
from tests.cluster import printed, python, reaches, until
from tests.gpus import Cards, card

ON_GPU = """
import itertools, os, sys, time
from cuda.bindings import driver
driver.cuInit(0), driver.cuDevicePrimaryCtxRetain(0)
{}
for step in itertools.count():
    driver.cuMemcpyHtoD(1, b"x", 1)
    print("tick", step, flush=True)
    time.sleep(0.05)
"""


@pytest.fixture
def cards(tmp_path):
    return Cards(tmp_path, card("GPU-a", 1)).add_driver()


def start(cluster, cards, extra="", **options):
    job = cluster.submit(python(ON_GPU.format(extra)), gpus=1, cpus=1, env=cards.env, **options)
    printed(job, "tick")
    return reaches(job, "running")


def goes_on(job):
    before = job.logs()
    return until(lambda: job.logs().count("tick") > before.count("tick") + 2)


@pytest.mark.parametrize(
    ("faults", "problem"),
    [
        ({}, ""),
        ({"cuCheckpointProcessCheckpoint": "NOT_SUPPORTED"}, "CUDA_ERROR_NOT_SUPPORTED"),
        ({"forgets": True}, "did not come back intact"),
    ],
)
def test_only_a_trial_that_works_turns_it_on(cards, monkeypatch, faults, problem):
    for name, value in cards.env.items():
        monkeypatch.setenv(name, value)
    cards.fail(**faults)
    found = run_trial("GPU-a")
    assert problem in found["problem"] if problem else found == {"unified_bytes": 1 << 21}


def test_the_gpu_is_handed_on_and_comes_back_even_to_a_restarted_node(make_cluster, cards):
    cluster = make_cluster(env=cards.env).up("--cpus=2", "--set=min_run=0", "--set=grace=1")
    assert cluster.client.nodes()[0]["suspends_gpus"]
    job = start(cluster, cards, preemptible=True, urgency=1, mem="200M")
    pid = job.tasks[0]["pid"]
    urgent = start(cluster, cards, urgency=10)
    assert (job.refresh().state, cards.state_of(pid)) == ("suspended", "CHECKPOINTED")
    cluster.kill("node")
    cards.fail(cuCheckpointProcessRestore="OUT_OF_MEMORY")
    urgent.cancel()
    printed(job, "cannot resume yet")
    cards.fail()
    assert goes_on(reaches(job, "running"))
    assert (job.attempts, job.tasks[0]["pid"], cards.state_of(pid)) == (1, pid, "RUNNING")
    assert job.pause().cancel().wait(60).state == "cancelled"


def test_a_job_that_cannot_be_suspended_runs_on(make_cluster, cards):
    cluster = make_cluster(env=cards.env).up("--cpus=2", "--set=grace=1")
    cases = [
        ("driver.cuMemAllocManaged(4096, 1)", {}, "managed memory"),
        (
            "os.fork() or driver.cuDevicePrimaryCtxRetain(0); time.sleep(0.3)",
            {},
            "NCCL or CUDA IPC",
        ),
        ("", {"cuCheckpointProcessLock": "NOT_READY"}, "NOT_READY"),
        ("", {"cuCheckpointProcessCheckpoint": "NOT_SUPPORTED"}, "NOT_SUPPORTED"),
    ]
    for extra, faults, problem in cases:
        job = start(cluster, cards, extra)
        cards.fail(**faults)
        with pytest.raises(MlschedError, match=problem):
            job.pause()
        assert goes_on(reaches(job, "running"))
        job.cancel().wait(60)
    job = start(cluster, cards)
    cards.fail(cuCheckpointProcessCheckpoint="FAILED")
    assert "GPU state was lost" in job.pause().wait(60).message


def test_an_old_driver_leaves_it_off(make_cluster, cards):
    cards.cards[0]["cuda"] = 12040
    cards.save()
    cluster = make_cluster(env=cards.env).up("--cpus=2")
    job = start(cluster, cards)
    assert "driver 570" in cluster.run("pause", job.id, status=1).stderr
    assert goes_on(job)
    assert not cluster.client.nodes()[0]["suspends_gpus"]
