"""The manual's examples with their heavy parts: torch, serving, tuning and training a policy."""

import pytest

from tests.docs.reader import Reader
from tests.docs.walks import WALKS


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("walk", [w for w in WALKS if w.has_heavy_parts], ids=lambda w: w.name)
def test_the_heavy_examples_run(walk, make_cluster, tmp_path):
    reader = Reader(make_cluster, tmp_path, walk.hardware, heavy=True)
    reader.need_namespace()  # torch's rendezvous listens on every interface
    walk.take(reader)
