import shutil

import psutil
import pytest

from tests.cluster import is_alive, printed

JOB = """
import os, sys, time
from pyspark.sql import SparkSession

def where(_):
    time.sleep(1)
    return os.environ["MLSCHED_NODE"], sorted(os.sched_getaffinity(0))[0]

context = SparkSession.builder.getOrCreate().sparkContext
print("on", sorted(set(context.parallelize(range(12), 12).map(where).collect())))
pairs = context.parallelize(range(100), 4).map(lambda n: (n % 2, n))
print("sum", pairs.reduceByKey(max).values().sum())
while not os.path.exists(sys.argv[1]):
    time.sleep(0.1)
"""


@pytest.mark.timeout(600)
def test_a_pyspark_job_runs_on_its_own_cluster_and_leaves_nothing(make_cluster, tmp_path):
    pytest.importorskip("pyspark")
    assert shutil.which("java")
    cluster = make_cluster().up("--nodes=2", "--cpus=1", "--gpus=0")
    (tmp_path / "job.py").write_text(JOB)
    command = ["spark-submit", tmp_path / "job.py", tmp_path / "end"]
    job = cluster.submit(command, launcher="spark", workers=2)
    log = printed(job, "sum 197", 400)
    assert f"on {sorted((task['node'], task['cpus'][0]) for task in job.refresh().tasks)}" in log
    started = [p for t in job.tasks for p in psutil.Process(t["pid"]).children(recursive=True)]
    (tmp_path / "end").touch()
    assert job.wait(120).state == "succeeded"
    assert not any(is_alive(process.pid) for process in started)
