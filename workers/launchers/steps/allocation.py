"""What a job has, for its steps to share. It is kept in files in the control folder."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mlsched.slurm.programs import JOB_FILE

from ..local import write_file

#: What is written to this pipe in the control folder goes to the job's log alone.
LOG_PIPE = "log"
#: The first worker writes it once all have met.
_ALLOCATION_FILE = "allocation.json"
_MEETING_SECONDS = 150.0


class Worker(NamedTuple):
    node: str
    #: Its name in SLURM_JOB_NODELIST, by which the others can reach it.
    host: str
    address: str
    cores: int
    tasks: int
    #: Each GPU's name in CUDA_VISIBLE_DEVICES, and its number on the node.
    gpus: Sequence[tuple[str, str]] = ()
    #: The address and port at which it takes tasks.
    server: Sequence[str | int] = ()


class Job(NamedTuple):
    rank: int
    workers: list[Worker]
    mem_mib: int | None
    cpus_per_task: int | None
    gpus_per_task: int | None
    #: Whether its cores came with its GPUs, and were not asked for.
    has_open_cores: bool
    given: dict[str, str]
    is_attached: bool
    input: str | None
    output: str
    error: str | None
    append: bool
    #: Whether it fails if it cannot write those files.
    needs_files: bool
    secret: str = ""
    #: The SLURM_ variables that the script began with.
    variables: Mapping[str, str] = {}


def _read(path: str) -> Job:
    with open(path, "rb") as file:
        job = Job(*json.load(file))
    return job._replace(workers=[Worker(*each) for each in job.workers])


def read_job(control: str) -> Job:
    """The job as its node describes it."""
    return _read(f"{control}/{JOB_FILE}")


def publish(control: str, job: Job) -> None:
    write_file(f"{control}/.{_ALLOCATION_FILE}", json.dumps(job), 0o600)
    os.rename(f"{control}/.{_ALLOCATION_FILE}", f"{control}/{_ALLOCATION_FILE}")


def read_allocation(control: str) -> Job:
    """The job with all its workers' devices. A client may ask before those have met."""
    if not os.path.exists(f"{control}/{JOB_FILE}"):
        raise OSError("this job began under an earlier mlsched; submit it again")
    if read_job(control).rank:
        raise OSError("steps can be started only from the job's first node")
    give_up = time.monotonic() + _MEETING_SECONDS
    while not os.path.exists(f"{control}/{_ALLOCATION_FILE}") and time.monotonic() < give_up:
        time.sleep(0.02)
    return _read(f"{control}/{_ALLOCATION_FILE}")
