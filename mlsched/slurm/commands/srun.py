"""`srun` outside a job: get an allocation or find one, and have its own `srun` run the step."""

import json
import os
import signal
from typing import Any

from mlsched.api.attachment import Attachment, await_start, relay_stdio, wake
from mlsched.api.session import Session
from mlsched.api.updates import require_current
from mlsched.attach import channel, stdio
from mlsched.errors import BadInput
from mlsched.model.environment import inheritable
from mlsched.model.job import Job, Task
from mlsched.slurm import allocating, console, finding, flags, submitting
from mlsched.slurm.options import Given, Options

#: The options that are the step's, in a job that was made to measure for it.
_OF_STEP = (
    *("label", "input", "output", "error", "open-mode", "unbuffered", "pty", "kill-on-bad-exit"),
    *("wait", "multi-prog", "cpu-bind", "export", "mpi"),
)


def run(arguments: list[str]) -> int:
    if not (read := submitting.read_arguments("srun", arguments, "COMMAND [ARGUMENTS...]")):
        return 0
    given, command = read
    if not command:
        raise BadInput("No command given to execute.")
    session, asked = allocating.connect("srun"), Options(given)
    if job_id := asked.text("jobid") or os.environ.get("SLURM_JOB_ID"):
        job = _running(session, job_id)
        step = [*(_spelled(each) for each in given if each.name != "jobid"), "--", *command]
        variables = inheritable(os.environ)
        status = _run_step(session, job.attempts[-1].tasks[0], step, asked, variables, os.getcwd())
        return _verdict(session, job, status)
    options = submitting.options_of("srun", given)
    with allocating.allocation(session, "srun", options, command) as new:
        if not new:
            return 0
        step = [*(_spelled(each) for each in options if each.name in _OF_STEP), "--", *command]
        status = _run_step(session, new.attempts[-1].tasks[0], step, options, {}, None)
    return _verdict(session, allocating.await_record(session, new), status)


def _spelled(given: Given) -> str:
    needs_value = flags.flags_of("srun").describe(given.name).endswith("=VALUE")
    return f"--{given.name}={given.value}" if given.value or needs_value else f"--{given.name}"


def _running(session: Session, job_id: str) -> Job:
    job, *others = finding.require(session, [job_id])
    session.require_own(job, "run a step in it")
    if others or not (job.spec.script and (job.holds_devices or job.is_dormant)):
        problem = "not one running job" if job.spec.script else "not a job of Slurm's commands"
        raise BadInput(f"Unable to confirm allocation for job {job_id}: it is {problem}")
    require_current([job])
    wake(session, job)
    return await_start(session, job.id, lambda _: None, is_awake=job.is_dormant)


def _run_step(
    session: Session,
    task: Task,
    arguments: list[str],
    options: Options,
    variables: dict[str, str],
    folder: str | None,
) -> int | None:
    """Returns the status, or None if the job ended first. The job's main step has no folder."""
    attachment, has_terminal = Attachment(session, task, is_main=not folder), "pty" in options
    order: dict[str, Any] = {"arguments": arguments, "variables": variables, "folder": folder}
    order["terminal"] = stdio.terminal_size() if has_terminal else None
    attachment.channel.send(channel.COMMAND, json.dumps(order).encode())
    return relay_stdio(attachment, has_terminal)


def _verdict(session: Session, job: Job, status: int | None) -> int:
    job = session.load(job.id)
    was_stopped = job.state.finished and job.reason not in (None, "exit_code")
    if status is None or (was_stopped and job.state != "succeeded"):
        console.say("srun", f"Job step aborted: job {job.slurm_id}: {allocating.why_ended(job)}")
        return status or 128 + signal.SIGTERM
    return 0 if was_stopped else status
