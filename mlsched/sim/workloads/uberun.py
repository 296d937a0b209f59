"""Spread-n-Share's experiment (Tang et al., SC 2019): a batch of jobs that differ in their hunger
for cache and memory bandwidth.

Each parameter names its source:
  [code]      the authors' code
  [measured]  `benchmarks/pair_kernels.py` on an AMD EPYC core, the median of three runs
  [synthetic] made up, as the authors published no curves
"""

import random
from typing import NamedTuple

from mlsched.model.cache import CacheDomain
from mlsched.sim.trace import Appetite, Machine, Trace, TraceJob, Work, alike, gang, lasting

#: [code] 20 jobs of 16 processes, all submitted at once, with at most one Spark job among them.
JOBS, PROCESSES = 20, 16
#: [code] 8 nodes of 28 cores, 20 ways and 120 GB/s. A Xeon E5-2680 v4 has 35 MiB. One way stays
#: with jobs that have no partition, as it does live.
NODES = 8
NODE = Machine("", 0, 28, 128 * 1024, cache=CacheDomain(0, 20, 35.0, 120_000, kept=1))
#: [synthetic] A core of that Xeon is taken to move half of what the measured core does.
_SLOWER = 0.5


class Program(NamedTuple):
    name: str
    framework: str
    #: [code] The run time when compact and alone.
    seconds: float
    #: [synthetic], but for the waiting and bandwidth that are marked below.
    appetite: Appetite


HUNGRY = (
    # [measured] Waiting and bandwidth are those of `stencil`, `gather`, `stencil` and `triad`.
    Program("MG", "mpi", 97.86, Appetite(0.75, 20_500, 2.0, 0.8, 0.03)),
    Program("CG", "mpi", 665.39, Appetite(0.90, 4_300, 2.0, 0.3, 0.08)),
    Program("LU", "mpi", 1118.29, Appetite(0.75, 20_500, 1.5, 0.3, 0.04)),
    Program("bwaves", "mpi", 405.83, Appetite(0.74, 22_300, 2.0, 0.9, 0.0)),
    # [synthetic]
    Program("GAN", "tensorflow", 419.26, Appetite(0.5, 8_000, 1.5, 0.3, 0.0)),
    Program("TS", "spark", 431.89, Appetite(0.5, 8_000, 2.0, 0.5, 0.10)),
    Program("NW", "spark", 111.94, Appetite(0.6, 6_000, 3.0, 0.3, 0.10)),
)
LIGHT = (
    # [measured] Those of `normals` and `matmul`.
    Program("EP", "mpi", 341.19, Appetite(0.07, 1_030, 0.1, 0.1, 0.01)),
    Program("RNN", "tensorflow", 313.83, Appetite(0.19, 2_540, 0.2, 0.1, 0.0)),
    # [synthetic]
    Program("BFS", "mpi", 452.94, Appetite(0.2, 1_500, 0.3, 0.5, 0.15)),
    Program("h264", "mpi", 482.33, Appetite(0.1, 1_000, 0.3, 0.1, 0.0)),
    Program("WC", "spark", 216.83, Appetite(0.15, 2_000, 0.3, 0.4, 0.05)),
)


def _job(program: Program, name: str, at: float, hunger: float) -> TraceJob:
    # [code] A TensorFlow job is one process, and never spreads.
    workers = 1 if program.framework == "tensorflow" else PROCESSES
    shape = {"workers": workers, "cpus": PROCESSES // workers}
    spec = gang(name, program.name, 0, preemptible=False, **shape)  # [code] nothing is preempted
    scale = hunger if program in HUNGRY else 1.0
    own = program.appetite
    appetite = own._replace(bandwidth=own.bandwidth * _SLOWER * scale, hot_mib=own.hot_mib * scale)
    return TraceJob(name, "user", at, spec, Work(lasting(program.seconds), appetite=appetite))


def generate(
    jobs: int | None, seed: int, hungry_share: float | None = None, hunger: float = 1.0
) -> Trace:
    """[code] By default all programs are equally likely. `hunger` scales `HUNGRY`'s demands."""
    draws, count = random.Random(seed), jobs or JOBS
    share = len(HUNGRY) / len(HUNGRY + LIGHT) if hungry_share is None else hungry_share
    chosen: list[Program] = []
    while len(chosen) < count:
        group = HUNGRY if draws.random() < share else LIGHT
        has_spark = any(p.framework == "spark" for p in chosen[len(chosen) // JOBS * JOBS :])
        chosen.append(draws.choice([p for p in group if not has_spark or p.framework != "spark"]))
    trace = Trace("uberun", [], alike(NODE, NODES))
    trace.jobs = [_job(p, f"{p.name}-{index}", 0.0, hunger) for index, p in enumerate(chosen)]
    # The authors profiled beforehand. Here each program has run three times, one job at a time.
    earlier = [*dict.fromkeys(chosen)] * 3
    trace.earlier = [_job(p, p.name, 3600.0 * index, hunger) for index, p in enumerate(earlier)]
    return trace
