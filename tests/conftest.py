import subprocess

import pytest

from tests.cluster import MLSCHED, LiveCluster

ISOLATED = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-")


@pytest.fixture
def make_cluster(tmp_path):
    """Makes clusters that are not up yet, and takes them down afterwards."""
    made = []

    def make(name="home", **options):
        made.append(LiveCluster(tmp_path / name, **options))
        return made[-1]

    yield make
    for cluster in reversed(made):
        cluster.close()
        assert "Traceback" not in cluster.daemon_logs()


@pytest.fixture(scope="session")
def _shared_cluster(tmp_path_factory):
    cluster = LiveCluster(tmp_path_factory.mktemp("shared") / "home").up("--cpus=2", "--gpus=0")
    yield cluster
    cluster.close()
    assert "Traceback" not in cluster.daemon_logs()


@pytest.fixture
def cluster(_shared_cluster):
    """An idle node with two cores and default settings."""
    yield _shared_cluster
    _shared_cluster.cancel_all()


@pytest.fixture
def isolated(make_cluster):
    """Starts clusters in a network namespace of their own."""
    if subprocess.run(["sh", "-c", '"$@"', "-", *ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")

    def up(*arguments):
        cluster = make_cluster()
        cluster.run("up", "--detach", "--gpus=0", *arguments, program=(*ISOLATED, *MLSCHED))
        return cluster

    return up
