"""The simulated experiment of DL2 (Peng et al., TPDS 2021): parameter-server jobs of eight types.

Each parameter names its source: [code] for the authors' simulator, or [ours] where it gives none.
"""

import math
import random
from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path

from mlsched.sim.trace import Machine, Trace, TraceJob, Work, alike, gang
from mlsched.sim.workloads.dl2_speeds import TYPES, read_measurements, step_time

JOBS = 200  # [code]
#: [code] A node has 2 GPUs and CPU for four tasks, which is a core each here.
NODES, GPUS_PER_NODE, CORES_PER_NODE = 500, 2, 4
SLOT_SECONDS, MOST_PER_SLOT = 1200, 10  # [code]
ARRIVALS = ("uniform", "poisson", "google")  # [code]
#: [code] The Google table has 75 slots and one spike, and spans 3 to 10 with a mean of 6.05.
#: [ours] A daily wave and a spike that have those properties stand in for it.
GOOGLE_SLOTS, GOOGLE_LEVEL, GOOGLE_WAVE, GOOGLE_SPIKE = 75, 5.87, 2.6, range(40, 43)
LENGTHS = ("fixed", "weibull")
WEIBULL_SCALE, WEIBULL_SHAPE, WEIBULL_CAP = 10_000, 2, 30_000  # [code] in epochs
#: [ours] An owner asks for this many workers, and as many servers. Most types peak below 5.
PAIRS = (1, 4)
#: [code] The range of workers, and of servers, that a policy may give a job.
TASKS = (1, 16)
#: [ours] How often a job reports its epoch.
REPORTS = 50


def generate(
    jobs: int | None,
    seed: int,
    profiles: Path | None,
    arrivals: str = "google",
    lengths: str = "fixed",
    estimate_error: float = 0.0,
) -> Trace:
    """With an `estimate_error`, true lengths and speeds are off by up to that share."""
    draws = random.Random(seed)
    measured = read_measurements(profiles) if profiles else None
    made: list[TraceJob] = []
    for at in list(islice(_arrivals(arrivals, draws), jobs or JOBS)):
        kind, pairs = draws.choice(TYPES), draws.randint(*PAIRS)
        drawn = min(WEIBULL_CAP, math.ceil(draws.weibullvariate(WEIBULL_SCALE, WEIBULL_SHAPE)))
        declared = drawn if lengths == "weibull" else kind.epochs
        epochs, speed = (x * (1 + estimate_error * draws.uniform(-1, 1)) for x in (declared, 1))
        name = f"{kind.name}-{len(made)}"
        spec = gang(
            name,
            kind.name,
            pairs,
            gpus=kind.gpus,
            servers=pairs,
            steps=declared,
            worker_range=TASKS,
            server_range=TASKS,
        )
        running = partial(step_time, kind, measured, epochs / REPORTS, speed, REPORTS)
        made.append(TraceJob(name, "lab", at, spec, Work(running, epochs / REPORTS)))
    return Trace("dl2", made, alike(Machine("", GPUS_PER_NODE, CORES_PER_NODE, 64 * 1024), NODES))


def _arrivals(kind: str, draws: random.Random) -> Iterator[float]:
    for slot in count():
        if kind == "poisson":
            arrived, clock = 0, draws.expovariate(MOST_PER_SLOT)
            while clock < 1:
                arrived, clock = arrived + 1, clock + draws.expovariate(MOST_PER_SLOT)
        elif kind == "google" and (phase := slot % GOOGLE_SLOTS) not in GOOGLE_SPIKE:
            arrived = round(
                GOOGLE_LEVEL + GOOGLE_WAVE * math.sin(2 * math.pi * phase / GOOGLE_SLOTS)
            )
        else:
            arrived = MOST_PER_SLOT
        yield from [float(slot * SLOT_SECONDS)] * min(arrived, MOST_PER_SLOT)
