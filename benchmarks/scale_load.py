"""The nodes and jobs with which `scale.py` loads the scheduler.

[mlfs] is from the MLFS paper, and [ours] is chosen.
"""

import random
from collections.abc import Iterator
from itertools import count

from msgspec.structs import replace

from mlsched.api.request import prepare
from mlsched.model.node import CpuSlot, GpuSlot, NodeSpec
from mlsched.model.spec import JobSpec
from mlsched.sim.workloads import mlfs

#: [ours] As many cores beside the GPUs' own as bring a full node to a little over ten jobs.
GPUS, CORES, CORES_PER_GPU = 8, 48, 4
#: [ours] Users, each of whom submits arrays of this many jobs with options of their own.
USERS, ARRAY_JOBS = 100, 100
#: [ours] Half of the arrays need no GPU. Of the rest most need one, as in public traces.
GPU_WEIGHTS = {0: 100, 1: 82, 2: 6, 4: 5, 8: 6, 16: 1}
#: [ours] The shares of arrays with each option.
URGENT, PREEMPTIBLE, LIMITED, WITH_STEPS, WITH_STOP_RULE = 0.4, 0.3, 0.3, 0.5, 0.2
#: [mlfs] 550 nodes with 2,474 GPUs, and its largest number of jobs on real machines.
MLFS_GPUS, MLFS_JOBS = [8] * 69 + [4] * 480 + [2], 1860

Submission = tuple[str, JobSpec]


def node(number: int, gpus: int = GPUS) -> NodeSpec:
    name = f"stand-in-{number:04}"
    return NodeSpec(
        name,
        tuple(CpuSlot(cpu, cpu) for cpu in range(CORES)),
        512 * 1024,
        tuple(GpuSlot(i, f"GPU-{number:08x}-{i:027}", "stand-in", 81920) for i in range(gpus)),
        labels={"stand-in": "yes"},
        storage=name,
        host=name,
        trust_all=True,
    )


def _options(draws: random.Random) -> dict[str, object]:
    (gpus,) = draws.choices(list(GPU_WEIGHTS), list(GPU_WEIGHTS.values()))
    each = min(gpus, GPUS)
    options: dict[str, object] = {
        "gpus": each,
        "cpus": each * CORES_PER_GPU or draws.choice((2, 4, 8)),
        "preemptible": draws.random() < PREEMPTIBLE,
    }
    optional = (
        (float(gpus > GPUS), "workers", gpus // GPUS),
        (URGENT, "urgency", draws.randint(1, 10)),
        (LIMITED, "time", f"{draws.randint(1, 48)}h"),
        (WITH_STEPS, "steps", draws.randint(10_000, 100_000)),
        (WITH_STOP_RULE, "stop", "converged"),
    )
    return options | {name: value for share, name, value in optional if draws.random() < share}


def submissions(seed: int, jobs_each: int) -> Iterator[Submission]:
    draws = random.Random(seed)
    for number in count():
        options = _options(draws) | ({"array": f"1-{jobs_each}"} if jobs_each > 1 else {})
        command = ["python", f"train{draws.randrange(5)}.py", "--config", "configs/base.yaml"]
        yield f"user{number % USERS}", prepare(command, options | {"cwd": "/home/work"}).spec


def mlfs_submissions(now: float) -> Iterator[Submission]:
    """The simulator's workload of that name, all at once, and with no rule that would thin it."""
    for job in mlfs.generate(MLFS_JOBS, 0, None).jobs:
        allowed = (job.spec.deadline_at or 0) - job.submitted_at
        yield job.user, replace(job.spec, deadline_at=now + allowed, stop="never", under_load=None)
