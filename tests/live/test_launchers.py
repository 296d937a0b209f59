import json
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.cluster import LiveCluster, is_alive, printed, python, until


@pytest.fixture(scope="module")
def two_nodes(tmp_path_factory):
    cluster = LiveCluster(tmp_path_factory.mktemp("mpi") / "a home")
    yield cluster.up("--nodes=2", "--cpus=2", "--gpus=0")
    cluster.close()


def build(kind, folder):
    if not (shutil.which(f"mpirun.{kind}") and shutil.which(f"mpicc.{kind}")):
        pytest.skip(f"needs Debian's {kind}, with its headers")
    source = Path(__file__).parents[1] / "fixtures/allreduce.c"
    subprocess.run([f"mpicc.{kind}", source, "-o", folder / "allreduce"], check=True)
    return [f"mpirun.{kind}", "-np", "3", str(folder / "allreduce")]


def booked_lines(job):
    return [f"rank {n} sum 3 core {task['cpus'][0]}" for n, task in enumerate(job.refresh().tasks)]


@pytest.mark.parametrize("kind", ["openmpi", "mpich"])
def test_ranks_run_across_nodes_on_their_own_cores(two_nodes, tmp_path, kind):
    job = two_nodes.submit(build(kind, tmp_path), launcher="mpi").wait(120)
    assert job.state == "succeeded", job.logs()
    assert len({task["node"] for task in job.tasks}) == 2
    assert sorted(line for line in job.logs().splitlines() if " sum " in line) == booked_lines(job)
    assert booked_lines(job)[2] in job.logs(task=2)


def test_cancelling_leaves_nothing(two_nodes, tmp_path):
    job = two_nodes.submit([*build("openmpi", tmp_path), "wait"], launcher="mpi")
    until(lambda: job.logs().count(" sum ") == 3, 120)
    trees = [psutil.Process(task["pid"]).children(recursive=True) for task in job.refresh().tasks]
    assert [sum(each.name() == "allreduce" for each in tree) for tree in trees] == [1, 1, 1]
    ranks = (each for tree in trees for each in tree if each.name() == "allreduce")
    variables = [rank.environ() for rank in ranks]
    assert not any("MLSCHED_LAUNCHER_SECRET" in each for each in variables)
    assert job.cancel().wait(60).state == "cancelled"
    assert not any(is_alive(each.pid) for tree in trees for each in tree)
    assert not any(Path(v["OMPI_MCA_btl_vader_backing_directory"]).exists() for v in variables)


def test_a_failed_rank_gives_the_job_its_status(two_nodes, tmp_path):
    job = two_nodes.submit([*build("openmpi", tmp_path), "fail"], launcher="mpi").wait(120)
    assert (job.state, job.exit_code) == ("failed", 7), job.logs()


def test_what_a_launcher_cannot_do_is_said(two_nodes):
    def refusal(*words):
        return two_nodes.run("submit", "--launcher=mpi", *words, status=2).stderr

    assert "--workers 4 or neither" in refusal("--workers=2", "--", "mpirun", "-np", "4", "a.out")
    assert "'--wdir'" in refusal("--", "mpirun", "--wdir", "/", "a.out")
    assert "one program" in refusal("--", "mpirun", "-np", "2")
    job = two_nodes.submit(["./missing"], launcher="mpi").wait(60)
    assert (job.exit_code, job.logs()) == (127, "mlsched: command not found: ./missing\n")
    job = two_nodes.submit(["true"], launcher="spark", env={"SPARK_HOME": "/nowhere"}).wait(60)
    assert (job.exit_code, "install pyspark" in job.logs()) == (127, True)


def test_tensorflow_is_told_its_cluster_and_threads(two_nodes):
    code = (
        "import os; print(os.environ['TF_CONFIG'], os.environ['TF_NUM_INTRAOP_THREADS'], sep='|')"
    )
    job = two_nodes.submit(python(code), workers=2, servers=1).wait(60)
    lines = [job.logs(task=task).split("|") for task in range(3)]
    configs = [json.loads(config) for config, _ in lines]
    assert [tuple(c["task"].values()) for c in configs] == [("chief", 0), ("worker", 0), ("ps", 0)]
    assert configs[0]["cluster"] == configs[2]["cluster"]
    assert len({address for (address,) in configs[0]["cluster"].values()}) == 3
    assert lines[0][1] == "1\n"


def test_a_job_is_profiled_as_it_runs_and_says_what_is_enforced(make_cluster, tmp_path):
    settings = ("--set=placement=sns", "--set=profile.window=0.5s", "--set=resctrl=false")
    cluster = make_cluster().up("--cpus=2", "--gpus=0", *settings)
    if not cluster.client.nodes()[0]["caches"]:
        pytest.skip("the kernel describes no cache")
    code = (
        "import mlsched, time\nfor i in range(9999): mlsched.report(i); print(i); time.sleep(0.02)"
    )
    job = cluster.submit(python(code), family="steady", tolerance=0.8)
    printed(job, "1")
    assert "booked, not enforced" in cluster.run("show", job.id).stdout
    (sweep,) = until(lambda: cluster.json("profile", job.id))
    assert (sweep["method"], sweep["points"][-1]["speed"]) == ("load", 1)
    assert not cluster.json("show", job.id)["cache"]["alone"]
    assert cluster.client.nodes()[0]["caches"][0]["bandwidth_gb_s"] > 0
    assert "CACHE A CORE" in cluster.run("profile", "steady", "--plot", tmp_path / "a.png").stdout
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "steady" in cluster.run("profile", "stedy", status=2).stderr
