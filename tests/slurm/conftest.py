import os

import pytest

from mlsched.store import keys
from tests.cluster import LiveCluster
from tests.slurm.comparison import FIRST_ID


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """The cluster of `record.py`, with Slurm's commands. `variables` is what a client needs."""
    folder = tmp_path_factory.mktemp("slurm")
    cluster = LiveCluster(folder / "home").up("--nodes=0")
    try:
        cluster.redis.set(keys.SLURM_ID, FIRST_ID - 1)
        size = ("--cpus=8", "--gpus=4")
        cluster.join(cluster.url, "n1", *size, "--label=speed=fast")
        cluster.join(cluster.url, "n2", *size, "--label=size=big", "--label=partition=small")
        cluster.run("slurm-commands", folder / "bin")
        path = os.pathsep.join([str(folder / "bin"), os.defpath])
        cluster.variables = {"PATH": path, "MLSCHED_HOME": str(cluster.home)}
        yield cluster
    finally:
        cluster.close()
    assert "Traceback" not in cluster.daemon_logs()
