import os
import subprocess

import pytest

from tests.cluster import MLSCHED
from tests.trainers.trainings import EAGER, PYTHON, Training


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(600))


@pytest.fixture(scope="session", autouse=True)
def _lacks_mlsched():
    done = subprocess.run([PYTHON, "-I", "-c", "import mlsched"], capture_output=True, text=True)
    assert "No module named 'mlsched'" in done.stderr


@pytest.fixture
def one_core(make_cluster, worker_id):
    """Each of pytest's workers takes another core, as the frameworks are slow to import."""
    cores = sorted(os.sched_getaffinity(0))
    core = cores[int(worker_id.strip("gwmaster") or 0) % len(cores)]
    return make_cluster(program=("taskset", "-c", str(core), *MLSCHED)).up(
        "--cpus=1", "--gpus=0", *EAGER
    )


@pytest.fixture
def training(kind, tmp_path):
    return Training(kind, tmp_path / "run")
