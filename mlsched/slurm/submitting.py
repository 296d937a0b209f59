"""What `sbatch`, `srun` and `salloc` share in submitting a job."""

import os
from collections.abc import Iterable, Sequence

from mlsched.api.session import Session
from mlsched.errors import BadInput
from mlsched.model.job import Job
from mlsched.slurm import console, flags, own_options
from mlsched.slurm.options import Given, Options, UsageError, from_variables
from mlsched.slurm.translating import Origin, make_request
from mlsched.spec.options import merge_options


def read_arguments(
    command: str, arguments: Sequence[str], rest: str
) -> tuple[list[Given], list[str]] | None:
    given, words = flags.flags_of(command).parse(arguments)
    if words[:1] == [":"]:
        raise UsageError("heterogeneous jobs are not supported")
    is_done = console.answers_itself(command, given, flags.honoured(command), rest)
    return None if is_done else (given, words)


def options_of(command: str, given: list[Given], directives: Iterable[Given] = ()) -> Options:
    return Options(directives, from_variables(os.environ, flags.variables_of(command)), given)


def submit(
    session: Session,
    origin: Origin,
    options: Options,
    command: Sequence[str],
    script_text: str | None = None,
    own_lines: Iterable[Given] = (),
) -> Job | None:
    """Queue the job. None with `--test-only`."""
    own = merge_options(own_options.of_lines(own_lines), own_options.of_variables())
    own.setdefault("snapshot", False)  # Slurm's clients look for the outputs in their own folder
    failure = (
        "Batch job submission failed" if origin == "sbatch" else "Unable to allocate resources"
    )
    try:
        request, notes = make_request(session, origin, options, command, script_text, own)
        for note in notes * ("quiet" not in options):
            console.say(origin, note)
        if "test-only" not in options:
            return session.submit(request)[0]
        session.check_feasible(session.resolve_after(request.spec))
    except UsageError:
        raise
    except BadInput as error:
        raise BadInput(f"{failure}: {error}") from None
    console.say(origin, "Job could be queued; mlsched estimates a start only for a queued job")
    return None
