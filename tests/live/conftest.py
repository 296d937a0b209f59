"""Each module that asks for a lab gets one of its own."""

import os
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.cluster import LiveCluster
from tests.live.lab import Lab


@pytest.fixture(scope="module")
def _lab():
    if os.geteuid() != 0:
        pytest.skip("needs root")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        with closing(LiveCluster(Path(folder, "home"), cwd="/")) as cluster:
            yield Lab(Path(folder), cluster)


@pytest.fixture
def lab(_lab):
    return _lab
