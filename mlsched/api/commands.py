"""Running a command inside one's own running job."""

import json
import time
from collections.abc import Callable, Sequence

from mlsched.api.attachment import Attachment, await_start, wake
from mlsched.api.session import Session
from mlsched.api.views import waiting_for
from mlsched.attach import channel
from mlsched.errors import BadInput, MlschedError, NotAllowed
from mlsched.model import wording
from mlsched.model.job import Job, State, Task
from mlsched.model.node import NodeState

_EXPLAIN_AFTER_SECONDS = 2.0


def explaining(session: Session, tell: Callable[[str], None]) -> Callable[[Job], None]:
    """For `await_start`: say once why the job waits, unless it starts soon."""
    explain_at = [time.monotonic() + _EXPLAIN_AFTER_SECONDS]

    def explain(job: Job) -> None:
        if explain_at and time.monotonic() > explain_at[0]:
            tell(f"{job.id} waits: {waiting_for(job, session.overview())}")
            explain_at.clear()

    return explain


def await_task(session: Session, given_id: object, rank: int, tell: Callable[[str], None]) -> Task:
    """Wake the job if it was suspended for being idle, and return its task once that runs."""
    job = session.load(given_id)
    if job.user != session.user:
        raise NotAllowed(f"{job.id} is {job.user}'s job; only its owner may run commands in it")
    if array := job.spec.expands:
        raise BadInput(
            f"{job.id} is an array; name one of its jobs, as {job.id}.{array.indices[0]}"
        )
    if job.held and job.state.is_waiting and not job.is_dormant:
        raise BadInput(f"{job.id} is {job.state} and held; `mlsched release {job.id}` lets it run")
    if not (job.state.finished or session.overview().scheduler_running):
        raise MlschedError("the scheduler is not running, and it passes commands on to nodes")
    wake(session, job)
    job = await_start(session, job.id, explaining(session, tell), is_awake=True)
    if not job.attempt or job.state is not State.RUNNING:
        raise BadInput(f"{job.id} is not running: {job.message or job.state}")
    if rank >= len(tasks := job.attempt.tasks):
        raise BadInput(f"{job.id} has {wording.count(len(tasks), 'task')}, counted from 0")
    if (task := tasks[rank]).outcome:
        raise BadInput(f"task {rank} of {job.id} has ended")
    if not (task.site and task.site.takes_commands):
        raise BadInput(f"{job.id} began under an earlier mlsched, which cannot do this")
    node = session.overview().nodes.get(task.allocation.node)
    if not node or node.state is not NodeState.UP:
        raise MlschedError(f"node {task.allocation.node} does not answer")
    return task


def start(
    session: Session,
    task: Task,
    command: Sequence[str],
    terminal: str | None = None,
    shows_presence: Callable[[bytes], bool] = bool,
) -> Attachment:
    """`terminal` is its size. Input for which `shows_presence` holds keeps the job from idling."""
    attachment = Attachment(session, task, is_main=False, shows_presence=shows_presence)
    order = {"command": command, "terminal": terminal}
    attachment.channel.send(channel.COMMAND, json.dumps(order).encode())
    return attachment
