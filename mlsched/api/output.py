"""Reading a job's log and metrics from Redis and from nodes."""

from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from mlsched.api.backoff import Backoff
from mlsched.api.display import render
from mlsched.api.session import Session
from mlsched.errors import BadInput
from mlsched.model import ids, metrics, wording
from mlsched.model.events import OutputKind, OutputRequested
from mlsched.model.job import Job, State, Task
from mlsched.store import output
from mlsched.store.connection import Connection

_FOLLOW_MS = 100
_LAST_LINES = 10
_LAST_BYTES = 64 * 1024


class Note(NamedTuple):
    """A remark by mlsched about the output, such as that some is missing."""

    text: str


class _Cursor:
    def __init__(
        self, connection: Connection, kind: OutputKind, nodes_up: Container[str] | None = None
    ) -> None:
        """With `nodes_up`, it does not wait for any other node to answer."""
        self._nodes_up = nodes_up
        self._connection = connection
        self._kind = kind
        self._offset = 0

    def advance(self, task: Task, wait_ms: int = 0) -> Iterator[bytes | Note]:
        """Yield all that the task has written since the last call."""
        node = task.allocation.node
        pieces = output.read_tail(
            self._connection, node, task.key, self._kind, self._offset, wait_ms
        )
        if task.outcome:
            size = task.outcome.log_bytes if self._kind == "log" else task.outcome.metrics_bytes
            pieces.append((size, b""))
        for start, data in pieces:
            yield from self._fetch_up_to(task, start)
            if fresh := data[self._offset - start :]:
                self._offset += len(fresh)
                yield fresh

    def _fetch_up_to(self, task: Task, end: int) -> Iterator[bytes | Note]:
        while self._offset < end:
            request = OutputRequested(task.allocation.node, task.key, self._kind, self._offset)
            cause = "past the log limit"
            try:
                if self._nodes_up is not None and request.node not in self._nodes_up:
                    raise output.OutputUnavailable(f"node {request.node} is not up")
                start, data = output.fetch_chunk(self._connection, request)
            except output.OutputUnavailable as error:
                start, data, cause = end, b"", f"only on the node's disk, and {error}"
            else:
                if not data:
                    start, cause = end, "no longer on the node's disk"
            if (start := min(start, end)) > self._offset:
                yield Note(f"{start - self._offset:,} bytes are left out here: {cause}")
            data = data[: end - start]
            self._offset = start + len(data)
            if data:
                yield data


def stream_logs(session: Session, job_id: str, index: int, follow: bool) -> Iterator[bytes | Note]:
    """The log of a job, or those of an array's jobs in turn, each under a heading."""
    whole, ends_line = session.load_for_output(job_id), True
    for job in session.expand(whole):
        heading = f"==> {job.id} <==\n".encode() if job.id != whole.id else b""
        if heading and not (follow or job.attempts):
            continue
        for item in _stream_log(session.connection, partial(session.load, job.id), index, follow):
            if heading:
                yield heading if ends_line else b"\n" + heading
            heading, ends_line = b"", isinstance(item, Note) or item.endswith(b"\n")
            yield item


def _stream_log(
    connection: Connection, load: Callable[[], Job], index: int, follow: bool
) -> Iterator[bytes | Note]:
    """One task's output over all attempts. With `follow`, until the job has finished."""
    job = load()
    workers = job.spec.worker_range or (0, job.spec.workers)
    servers = job.spec.server_range or (0, job.spec.servers)
    tasks = workers[1] + servers[1]
    if not 0 <= index < tasks:
        raise BadInput(
            f"--task {index}: {job.id} has {wording.count(tasks, 'task')}, counted from 0"
        )
    attempt, cursor, backoff = 0, _Cursor(connection, "log"), Backoff()
    while attempt < len(job.attempts) or (follow and not job.state.finished):
        with backoff:
            if attempt < len(job.attempts) and index >= len(job.attempts[attempt].tasks):
                attempt += 1  # this attempt had fewer tasks
                continue
            if attempt < len(job.attempts) and not (follow and job.attempts[attempt].at_barrier):
                task = job.attempts[attempt].tasks[index]
                waits = follow and task.outcome is None
                yield from cursor.advance(task, _FOLLOW_MS if waits else 0)
                if not waits:
                    if task.outcome and (
                        attempt + 1 < len(job.attempts) or (follow and not job.state.finished)
                    ):
                        yield Note(f"attempt {attempt + 1} ended here: {task.outcome.reason}")
                    attempt, cursor = attempt + 1, _Cursor(connection, "log")
                    continue
            else:
                backoff.pause()
            job = load()


def last_lines(session: Session, job: Job, nodes_up: Container[str] = ()) -> list[str]:
    lines = log_end(session, job, nodes_up).split("\n")[:-1]
    return [line[:500] for line in lines[-_LAST_LINES:]]


def log_end(
    session: Session, job: Job, nodes_up: Container[str] = (), rank: int | None = None
) -> str:
    """The end of the latest attempt's log: from Redis, or else from its node if that is up."""
    if not (job.attempts and job.attempts[-1].tasks):
        return ""
    connection, last = session.connection, job.attempts[-1]
    task = (last.culprit if job.state is State.FAILED else None) or last.tasks[last.reporter or 0]
    task = task if rank is None else last.tasks[min(rank, len(last.tasks) - 1)]
    node = task.allocation.node
    since = max(0, output.tail_end(connection, node, task.key, "log") - _LAST_BYTES)
    data = b"".join(
        piece for _, piece in output.read_tail(connection, node, task.key, "log", since)
    )
    if not data and task.outcome and task.outcome.log_bytes and node in nodes_up:
        request = OutputRequested(
            node, task.key, "log", max(0, task.outcome.log_bytes - _LAST_BYTES)
        )
        with suppress(output.OutputUnavailable):
            data = output.fetch_chunk(connection, request)[1]
    return render(data[-_LAST_BYTES:])


def read_metrics(
    session: Session, job: Job, tell: Callable[[str], None], nodes_up: Container[str] | None = None
) -> list[dict[str, Any]]:
    if job.spec.expands:
        first = ids.element_id(job.id, job.spec.expands.indices[0])
        raise BadInput(f"{job.id} is an array; name one job, such as {first}, or see `leaderboard`")
    points = []
    for attempt in job.attempts:
        chunks, task = [], attempt.tasks[attempt.reporter or 0]
        for item in _Cursor(session.connection, "metrics", nodes_up).advance(task):
            if isinstance(item, Note):
                tell(f"metrics of {job.id}: {item.text}")
            chunks.append(b"\n" if isinstance(item, Note) else item)
        reports = metrics.parse_lines(b"".join(chunks))
        points += [_point(each, job.spec.metric) for each in reports if metrics.TICK not in each]
    return points


def _point(report: dict[str, float | None], metric: str) -> dict[str, Any]:
    for mark in metrics.MARKS:
        report.pop(mark, None)
    step = report.pop("step") or 0.0
    point = {"step": int(step) if step == int(step) else step, "time": report.pop("time")}
    # Whatever the script calls it, the job's own metric can be found under its own name.
    if training := metrics.forms(metric, report)[0]:
        point[metric] = report.pop(training) if training == metric.lower() else report[training]
    return point | report
