"""Profile kernels on a live cluster, run them in pairs, and compare predicted and measured speeds.

It needs two idle cores that share a cache. Prints Markdown.
"""

import argparse
import json
import sys
import time
from itertools import combinations_with_replacement
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from comparison import print_table
from harness import cli, cluster

from mlsched import Client, Job
from mlsched.cache import needs
from mlsched.model.cache import CachePoint, CacheProfile

#: The kernel, and its data as a multiple of the cache.
PROGRAMS = {"streaming": ("triad", 4.0), "reusing": ("gather", 0.75), "compute": ("matmul", 0.01)}
SECONDS = 4


def submit(client: Client, name: str, seconds: float) -> Job:
    kernel, size = PROGRAMS[name]
    mib = max(1, round(size * client.nodes()[0]["caches"][0]["mib"]))
    script = Path(__file__).with_name("pair_kernels.py")
    command = [sys.executable, str(script), kernel, f"--mib={mib}", f"--seconds={seconds}"]
    return client.submit(command, family=name)


def profile(client: Client, name: str) -> dict[str, Any]:
    job = submit(client, name, 600)
    while not (found := json.loads(cli("profile", job.id, "--json"))):
        time.sleep(10)
    job.cancel().wait()
    return dict(found[0])


def rates(client: Client, *names: str) -> list[float]:
    """Steps a second, while all of them ran."""
    jobs = [submit(client, name, SECONDS) for name in names]
    time.sleep(SECONDS)  # polling would compete with them
    curves = [job.wait().metrics() for job in jobs]
    began, ended = max(c[0]["time"] for c in curves), min(c[-1]["time"] for c in curves)
    parts = ([point for point in curve if began <= point["time"] <= ended] for curve in curves)
    return [(p[-1]["step"] - p[0]["step"]) / (p[-1]["time"] - p[0]["time"]) for p in parts]


def predict(own: dict[str, Any], other: dict[str, Any], domain: dict[str, Any]) -> float:
    """Its speed with the cache that the other leaves, or with its part of a full bus."""
    profile = CacheProfile(tuple(CachePoint(*point.values()) for point in own["points"]))
    wanted = sum(each["points"][-1]["bandwidth_gb_s"] for each in (own, other))
    left = domain["mib"] - other["takes_mib"]
    return float(min(needs.at(profile, left).speed, domain["bandwidth_gb_s"] / (wanted or 1e-9)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    with cluster("--cpus=2", "--gpus=0", "--set=placement=sns"), Client() as client:
        profiles = {name: profile(client, name) for name in PROGRAMS}
        domain = client.nodes()[0]["caches"][0]
        print(cli("profile"))
    speeds: dict[tuple[str, str], list[float]] = {}
    with cluster("--cpus=2", "--gpus=0"), Client() as client:
        for _ in range(repeats):
            alone = {name: rates(client, name)[0] for name in PROGRAMS}
            for one, other in combinations_with_replacement(PROGRAMS, 2):
                first, second = rates(client, one, other)
                speeds.setdefault((one, other), []).append(first / alone[one])
                if one != other:
                    speeds.setdefault((other, one), []).append(second / alone[other])
    rows = [
        [
            *pair,
            f"{1 - predict(profiles[pair[0]], profiles[pair[1]], domain):.1%}",
            f"{profiles[pair[0]]['noise']:.1%}",
            f"{1 - fmean(each):.1%} ± {stdev(each):.1%}",
        ]
        for pair, each in sorted(speeds.items())
    ]
    print_table(["Kernel", "Beside", "Predicted", "Noise of its profile", "Measured"], rows)


if __name__ == "__main__":
    main()
