"""`mlsched down`: making sure that no job is running before the daemons go."""

from collections.abc import Callable
from contextlib import closing, suppress

from mlsched.errors import MlschedError, Unreachable
from mlsched.local import control
from mlsched.local.home import Home
from mlsched.local.waiting import scheduler_answers, wait_until
from mlsched.model import events
from mlsched.model.job import Job
from mlsched.model.node import NodeState
from mlsched.store import records, requests
from mlsched.store.connection import Connection, connect

#: The pause ends by itself, in case this command is killed.
_PAUSE_SECONDS = 30
_ANSWER_SECONDS = 12


def shut_down(home: Home, cancel: bool, say: Callable[[str], None]) -> list[str] | None:
    """Stop the cluster, and return the ids of the jobs cancelled. None if it was not up."""
    if (state := control.running(home)) is None:
        return None
    cancelled: list[str] = []
    try:
        with closing(connect(state["url"])) as connection:
            cancelled = _clear(connection, cancel, say)
    except Unreachable as error:
        if not cancel:
            raise Unreachable(
                f"{error}; `mlsched down --cancel` stops the daemons regardless"
            ) from None
        say(f"{error}; stopping the daemons, and leaving any running jobs for the next `up`")
    control.stop(home)
    return cancelled


def _pause(connection: Connection) -> None:
    """Pause scheduling, or each job that ends would make room for a queued one."""
    requests.administer(connection, events.Paused(_PAUSE_SECONDS))
    if not scheduler_answers(connection, _ANSWER_SECONDS):
        raise Unreachable("the scheduler does not answer")


def _holding(connection: Connection) -> list[Job]:
    jobs = (job for job in records.unfinished_jobs(connection) if job.attempt)
    return sorted(jobs, key=lambda job: (job.user, job.serial))


def _clear(connection: Connection, cancel: bool, say: Callable[[str], None]) -> list[str]:
    _pause(connection)
    holding = _holding(connection)
    job_ids = [job.id for job in holding]
    if job_ids and not cancel:
        with suppress(Unreachable):
            requests.administer(connection, events.Paused(0))
        paused = [job.id for job in holding if job.held]
        state, step = ("paused", "release them") if paused else ("running", "wait for them")
        named = paused or job_ids
        shown = ", ".join(named[:5]) + (", ..." if len(named) > 5 else "")
        raise MlschedError(f"jobs are {state} ({shown}); {step}, or use `mlsched down --cancel`")
    if job_ids:
        requests.change(connection, map(events.CancelRequested, job_ids))
        say(f"cancelling {', '.join(job_ids)}")

    def within_reach() -> bool:
        nodes = records.overview(connection).nodes
        tasks = (task for job in _holding(connection) for task in job.attempts[-1].tasks)
        return any(nodes[task.allocation.node].state is NodeState.UP for task in tasks)

    while job_ids and not wait_until(lambda: not within_reach(), _PAUSE_SECONDS / 3):
        _pause(connection)
    return job_ids
