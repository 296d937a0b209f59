"""`srun` inside a job: take a part of the job's allocation, and run a step on it."""

import math
import os
import random
import sys
import time
from functools import partial

from mlsched.errors import BadInput
from mlsched.model.values import whole
from mlsched.runtime.reporting import CONTROL_VARIABLE
from mlsched.slurm import flags, programs
from mlsched.slurm.options import Given, Options, UsageError, from_variables

from .steps import layout, table
from .steps.allocation import Job, read_allocation
from .steps.step import Step, say
from .steps.tasks import Blueprint

_VARIABLES = {
    "SRUN_CPUS_PER_TASK": "cpus-per-task",
    "SLURM_OVERLAP": "overlap",
    "SLURM_EXACT": "exact",
    "SLURM_LABELIO": "label",
    "SLURM_UNBUFFEREDIO": "unbuffered",
    "SLURM_KILL_BAD_EXIT": "kill-on-bad-exit",
    "SLURM_CPU_BIND": "cpu-bind",
    # Inside a task, a step would otherwise wait for ever for the one that it runs in.
    "SLURM_STEP_ID": "overlap",
}
#: The job's options that hold for its steps too.
_INHERITED = ("gpu-bind", "distribution", "ntasks-per-gpu")


def main(arguments: list[str]) -> int:
    try:
        given, command = flags.flags_of("srun").parse(arguments)
        asked = Options(given)
        is_for_another = asked.text("jobid") not in ("", os.environ.get("SLURM_JOB_ID"))
        if is_for_another or any(name in asked for name in ("help", "usage", "version")):
            os.execv(sys.executable, [*programs.front("srun"), *arguments])
        if not command:
            raise BadInput("No command given to execute.")
        return _run(given, command, os.environ[CONTROL_VARIABLE])
    except (BadInput, OSError) as error:
        say(f"error: {error}")
        return 255 if isinstance(error, UsageError) else 1


def _run(given: list[Given], command: list[str], control: str) -> int:
    job = read_allocation(control)
    inherited = (Given(n, job.given[n], f"--{n}") for n in _INHERITED if n in job.given)
    options = Options(inherited, from_variables(os.environ, _VARIABLES), given)
    for note in flags.review("srun", options):
        if "quiet" not in options:
            say(note)
    wish = layout.wish_of(options, job, os.environ)
    if options.text("mpi", "none") != "none" and wish.tasks > 1:
        raise options["mpi"].fail("srun cannot connect MPI ranks; use mpirun, or give --mpi=none")
    if not layout.lay_out(wish, job, ()):
        raise BadInput(
            f"Unable to create step for job {job.variables['SLURM_JOB_ID']}: More processors, GPUs "
            f"or memory requested than permitted; the job has {_describe(job)}"
        )
    blueprint = Blueprint(options, command, wish, job)
    number, shares = _claim(options, wish, job, control)
    return Step(options, job, blueprint.tasks(number, shares), control).run()


def _describe(job: Job) -> str:
    first, memory = job.workers[0], f", {job.mem_mib}M" * bool(job.mem_mib)
    return f"{len(job.workers)} x ({first.cores} CPUs, {len(first.gpus)} GPUs{memory})"


def _claim(
    options: Options, wish: layout.Wish, job: Job, control: str
) -> tuple[int, list[layout.Share]]:
    patience = options.get("immediate", lambda text: whole(0, 10**9)(text or 0))
    began, choose = time.monotonic(), partial(layout.lay_out, wish, job)
    overlaps = "overlap" in options or "external-launcher" in options
    is_told = "quiet" in options
    while not (found := table.claim(control, choose, overlaps)):
        if (waited := time.monotonic() - began) >= (math.inf if patience is None else patience):
            raise BadInput("Unable to create step: Requested nodes are busy")
        if not is_told and waited > 10:
            is_told = True
            say(
                f"Job {job.variables['SLURM_JOB_ID']} step creation temporarily disabled, retrying "
                "(other steps hold what it needs; see --exact and --overlap)"
            )
        time.sleep(random.uniform(0.5, 1) * min(1.0, 0.05 + waited / 10))
    return found
