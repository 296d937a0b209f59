"""What a job's own Python and its libraries find when they start."""

import json
import subprocess
import sys

import pytest

from tests.cluster import python

THREADS = "import os; print(os.environ['OMP_NUM_THREADS'], os.environ['MKL_NUM_THREADS'])"


def output(job):
    assert job.wait(60).state == "succeeded", job.logs()
    return job.logs()


@pytest.mark.parametrize("how", ["inherited", "--env", "in the command"])
def test_the_users_own_thread_count_holds(cluster, monkeypatch, how):
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if how == "inherited":
        monkeypatch.setenv("OMP_NUM_THREADS", "7")
    before = ["env", "OMP_NUM_THREADS=7"] if how == "in the command" else []
    env = {"OMP_NUM_THREADS": "7"} if how == "--env" else {}
    assert output(cluster.submit([*before, *python(THREADS)], env=env)) == "7 7\n"


@pytest.mark.parametrize("place", ["PYTHONPATH", "site-packages"])
def test_the_users_sitecustomize_runs_once_beside_ours(cluster, tmp_path, place):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    folder = packages if place == "site-packages" else tmp_path
    (folder / "sitecustomize.py").write_text("print('mine'); MARK = 1")
    code = "import sys, sitecustomize; print(sitecustomize.MARK, '_mlsched.startup' in sys.modules)"
    env = {"PYTHONPATH": str(tmp_path) if place == "PYTHONPATH" else ""}
    job = cluster.submit([tmp_path / "env/bin/python", "-c", code], env=env)
    assert output(job) == "mine\n1 True\n"


def test_each_worker_is_a_node_with_one_rank_to_every_framework(cluster):
    job = cluster.submit(python("import json, os; print(json.dumps(dict(os.environ)))"), workers=2)
    output(job)
    for rank in (0, 1):
        given = json.loads(job.logs(task=rank))
        for names, value in {
            "RANK NODE_RANK GROUP_RANK CROSS_RANK": rank,
            "WORLD_SIZE GROUP_WORLD_SIZE CROSS_SIZE": 2,
            "LOCAL_WORLD_SIZE LOCAL_SIZE": 1,
            "LOCAL_RANK": 0,
            "NCCL_SOCKET_IFNAME GLOO_SOCKET_IFNAME": "lo",
        }.items():
            assert {given[name] for name in names.split()} == {str(value)}, names
