"""Finding the finished jobs that a requeue names. Only the store still has them."""

from msgspec.structs import replace

from mlsched.model import events, ids
from mlsched.model.job import State
from mlsched.scheduling.state import ClusterState
from mlsched.store import private, records
from mlsched.store.connection import Connection


def with_finished(
    connection: Connection, state: ClusterState, event: events.Event, user: str
) -> events.Event:
    """Turn a request to requeue finished jobs into their revival. Other events stay as they are."""
    if not (isinstance(event, events.RequeueRequested) and event.finished):
        return event
    if ids.owner(event.job) != user:
        return events.Revived([], None)
    record = records.array_records(connection, [event.job]).get(event.job)
    names = (
        [ids.element_id(event.job, index) for index in record.indices] if record else [event.job]
    )
    # The store is behind for the jobs that have changed since the last commit.
    stored = (state.changes.jobs.get(job.id, job) for job in records.load_jobs(connection, names))
    wanted, revived, has_failures = set(event.finished), [], False
    for job in (job for job in stored if job.state.finished):
        may_run = job.id in wanted and job.spec.may_requeue and job.id not in state.changes.jobs
        if may_run and (spec := private.whole_spec(connection, job)):
            revived.append(replace(job, spec=spec, held=event.hold))
        else:
            has_failures |= job.state is not State.SUCCEEDED
    return events.Revived(revived, record and replace(record, has_failures=has_failures))
