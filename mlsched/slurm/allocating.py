"""Getting an allocation that a command stays attached to, as `srun` and `salloc` do."""

import math
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from mlsched.api.attachment import await_start
from mlsched.api.session import Session
from mlsched.errors import BadInput, MlschedError
from mlsched.model.job import Job
from mlsched.model.values import whole
from mlsched.slurm import console, submitting
from mlsched.slurm.options import Options
from mlsched.slurm.translating import Origin

ENDINGS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
#: A job that can start at once has done so by then.
_AT_ONCE_SECONDS = 1.0
_RECORDED_SECONDS = 10.0


def connect(command: str) -> Session:
    if console.control_folder():
        raise BadInput(f"inside a job, {command} reaches no other allocation; use sbatch")
    return console.connect()


@contextmanager
def allocation(
    session: Session, origin: Origin, options: Options, command: Sequence[str]
) -> Iterator[Job | None]:
    """Give the job once it runs. It is cancelled if the block fails or is interrupted."""
    patience = options.get("immediate", lambda text: whole(0, 10**9)(text or 0))
    for number in ENDINGS:
        signal.signal(number, signal.default_int_handler)
    # Blocked until the job has an id, so that Ctrl-C never leaves a job behind.
    signal.pthread_sigmask(signal.SIG_BLOCK, ENDINGS)
    if not (job := submitting.submit(session, origin, options, command)):
        yield None
        return
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDINGS)
        yield _await(session, origin, job, math.inf if patience is None else patience, options)
    except BaseException:
        with suppress(MlschedError):
            session.cancel(session.load(job.id))
        raise


def _await(session: Session, origin: str, job: Job, patience: float, options: Options) -> Job:
    began, has_waited = time.monotonic(), False

    def say(message: str) -> None:
        if "quiet" not in options:
            console.say(origin, message)

    def while_waiting(queued: Job) -> None:
        nonlocal has_waited
        if (seconds := time.monotonic() - began) > max(_AT_ONCE_SECONDS, patience):
            raise BadInput("Unable to allocate resources: Requested nodes are busy")
        if seconds > _AT_ONCE_SECONDS and not has_waited:
            has_waited = True
            say(f"job {queued.slurm_id} queued and waiting for resources")

    if not (job := await_start(session, job.id, while_waiting)).attempt:
        raise MlschedError(f"Job allocation {job.slurm_id} has been revoked: {why_ended(job)}")
    if has_waited:
        say(f"job {job.slurm_id} has been allocated resources")
    return job


def why_ended(job: Job) -> str:
    return job.message or job.reason or job.state


def await_record(session: Session, job: Job) -> Job:
    """So that `sacct` has the job's end when the command returns."""
    return session.wait([job.id], _RECORDED_SECONDS)[0]
