"""What keeps Redis's memory bounded: old records, old tails and unused blobs all go."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from mlsched.model.job import Job, Task
from mlsched.model.settings import Settings
from mlsched.store import keys, output, records
from mlsched.store.connection import Command, Connection, server_seconds

_AT_ONCE = 500
#: An unused blob stays this long, so that the next job of a series need not upload it again.
BLOB_SECONDS = 60
#: What a tail costs beside its data.
_TAIL_OVERHEAD_BYTES = 2048

# An unread submission may name the blob, so it goes only while its owner's stream is empty.
_DROP_BLOB = """
if redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('XLEN', KEYS[2]) == 0 then
  redis.pcall('DECRBY', KEYS[4], redis.call('STRLEN', KEYS[3]))
  redis.call('DEL', KEYS[3])
  redis.call('ZREM', KEYS[5], KEYS[3])
end
"""


def _blob_keys(job: Job) -> list[str]:
    return [keys.blob(job.user, digest) for digest in job.spec.blobs]


def _tail_bytes(task: Task) -> int:
    if task.outcome is None:
        return 0
    log, metrics = task.outcome.log_bytes, task.outcome.metrics_bytes
    return sum(
        min(size, 2 * output.TAIL_BYTES[kind]) + _TAIL_OVERHEAD_BYTES
        for kind, size in zip(output.TAIL_BYTES, (log, metrics), strict=True)
        # A lost task's node has not said how much it wrote.
        if size > 0 or task.outcome.exit_code is None
    )


class Retention:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._blob_users: defaultdict[str, set[str]] = defaultdict(set)

    def reset(self, unfinished: Iterable[Job]) -> None:
        self._blob_users.clear()
        for job in unfinished:
            for key in _blob_keys(job):
                self._blob_users[key].add(job.id)

    def note(self, job: Job) -> Iterator[Command]:
        """The bookkeeping that goes with writing a job's record."""
        for key in _blob_keys(job):
            if job.finished_at is None:
                self._blob_users[key].add(job.id)
                continue
            self._blob_users[key].discard(job.id)
            if not self._blob_users[key]:
                del self._blob_users[key]
                yield ("ZADD", keys.UNUSED_BLOBS, job.finished_at, key)
        for attempt in job.attempts if job.finished_at is not None else ():
            for task in attempt.tasks:
                if size := _tail_bytes(task):
                    yield ("RPUSH", keys.TAILS, f"{size} {task.allocation.node} {task.key}")
                    yield ("INCRBY", keys.TAIL_BYTES, size)

    def overdue(self, settings: Settings) -> list[Command]:
        """Commands that drop the oldest records and tails past their bounds."""
        kept = settings.history_jobs
        oldest, tail_bytes = self._connection.atomically(
            [("ZRANGE", keys.FINISHED, kept, kept + _AT_ONCE, "REV"), ("GET", keys.TAIL_BYTES)]
        )
        commands = list(self._drop_tails(int(tail_bytes or 0) - (settings.output_cache_mib << 20)))
        if oldest:
            commands += [("HDEL", keys.JOBS, *oldest), ("ZREM", keys.FINISHED, *oldest)]
            jobs = records.load_jobs(self._connection, oldest)
            commands += [
                ("DEL", keys.submission_key(j.user, j.spec.key)) for j in jobs if j.spec.key
            ]
        return commands

    def _drop_tails(self, excess: int) -> Iterator[Command]:
        for entry in self._connection.call("LRANGE", keys.TAILS, 0, _AT_ONCE) if excess > 0 else ():
            size, node, task = entry.decode().split()
            yield ("DEL", *(keys.output(node, task, kind) for kind in output.TAIL_BYTES))
            yield ("LPOP", keys.TAILS)
            yield ("DECRBY", keys.TAIL_BYTES, size)
            if (excess := excess - int(size)) <= 0:
                return

    def drop_unused_blobs(self, leader: str) -> None:
        before = server_seconds(self._connection.call("TIME")) - BLOB_SECONDS
        unused = self._connection.call(
            "ZRANGE", keys.UNUSED_BLOBS, "-inf", before, "BYSCORE", "LIMIT", 0, _AT_ONCE
        )
        commands: list[Command] = []
        for key in map(bytes.decode, unused):
            user = keys.role_and_sender(key)[1]
            names = (
                keys.LEADER,
                keys.user_events(user),
                key,
                keys.blob_bytes(user),
                keys.UNUSED_BLOBS,
            )
            in_use = key in self._blob_users
            commands.append(
                ("ZREM", keys.UNUSED_BLOBS, key)
                if in_use
                else ("EVAL", _DROP_BLOB, len(names), *names, leader)
            )
        if commands:
            self._connection.atomically(commands)
