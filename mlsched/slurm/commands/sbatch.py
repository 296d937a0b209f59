"""`sbatch`: queuing a batch script."""

import sys

from mlsched.errors import BadInput
from mlsched.model.job import Job, State
from mlsched.slurm import console, flags, own_options, reading, submitting
from mlsched.slurm.options import Options


def run(arguments: list[str]) -> int:
    if not (read := submitting.read_arguments("sbatch", arguments, "SCRIPT [ARGUMENTS...]")):
        return 0
    given, command = read
    if "wrap" in (asked := Options(given)):
        if command:
            raise BadInput("Script arguments not permitted with --wrap option")
        script, command = reading.Script(f"#!/bin/sh\n{asked.text('wrap')}\n", [], [], []), ["wrap"]
    else:
        text = (
            reading.read_file(command[0])
            if command
            else reading.read_text(sys.stdin.buffer, "stdin")
        )
        command, known = command or ["sbatch"], (flags.flags_of("sbatch"), own_options.flags())
        script = reading.parse(text, command[0], *known, is_exact=True)
    options = submitting.options_of("sbatch", given, script.directives)
    for note in script.notes * ("quiet" not in options):
        console.say("sbatch", note)
    session = console.connect()
    if not (job := submitting.submit(session, "sbatch", options, command, script.text, script.own)):
        return 0
    number = job.slurm_id if job.slurm_ids else session.load(job.id).slurm_id
    if "parsable" in options or "quiet" not in options:
        print(number if "parsable" in options else f"Submitted batch job {number}", flush=True)
    return max(map(_status, session.wait([job.id], None))) if "wait" in options else 0


def _status(job: Job) -> int:
    """As in Slurm, an end by a signal gives 1."""
    cause = job.attempts[-1].cause if job.attempts else None
    is_own = cause and not cause.signal
    return 0 if job.state is State.SUCCEEDED else (is_own and job.exit_code) or 1
