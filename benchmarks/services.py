"""What the serving benchmarks share: DeepRecSys's targets and sizes, and a running service."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager

from harness import cli

from mlsched.serving.catalogue import BUILT_IN
from mlsched.serving.endpoint import Endpoint
from mlsched.serving.tuning.live import LiveService
from mlsched.serving.tuning.sizes import RECOMMENDATION, parse_sizes

TARGETS_MS = dict(zip(BUILT_IN, (100, 400, 100, 5, 25, 25, 100, 35), strict=True))
SIZES = parse_sizes(RECOMMENDATION, 1024)


@contextmanager
def served(name: str, scale: float) -> Iterator[LiveService]:
    """On every core."""
    cores = len(os.sched_getaffinity(0))
    flags = f"--slo={TARGETS_MS[name]}ms", f"--cpus={cores}", f"--scale={scale}", "--json"
    job = json.loads(cli("serve", name, *flags))
    try:
        yield LiveService(Endpoint(job["url"], name))
    finally:
        cli("cancel", job["id"])
