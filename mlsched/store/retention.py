"""Bounding Redis's memory, by deleting old records, old output tails and unused blobs."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

from mlsched.model import ids
from mlsched.model.job import Job, Task
from mlsched.model.settings import Settings
from mlsched.store import keys, output, records
from mlsched.store.connection import Command, Connection, server_seconds

_AT_ONCE, _BLOBS_AT_ONCE = 50, 500
#: An unused blob stays at least this long, so that the next job of a series need not upload it
#: again. For `rerun` it stays longer, while its owner's blobs are within a share of their limit.
BLOB_SECONDS = 60
RERUN_SECONDS = 7 * 86400
RERUN_SHARE = 1 / 8
_BLOB_CHECK_SECONDS = 10
#: What a tail costs beside its data.
_TAIL_OVERHEAD_BYTES = 2048

# An unread submission may name a blob, so they go only while their owner's stream is empty.
# KEYS: the leader, the stream, the unused blobs, the bytes stored.
# ARGV: the leader's token, the time before which a blob may go, and must, and the bytes to keep.
_DROP_BLOBS = f"""
for _ = 1, {_BLOBS_AT_ONCE} do
  local blob, since = unpack(redis.call('ZRANGE', KEYS[3], 0, 0, 'WITHSCORES'))
  if not blob or redis.call('GET', KEYS[1]) ~= ARGV[1] or redis.call('XLEN', KEYS[2]) > 0 then
    break
  end
  local is_over = (tonumber(redis.call('GET', KEYS[4]) or 0) or 0) > tonumber(ARGV[4])
  if tonumber(since) > tonumber(is_over and ARGV[2] or ARGV[3]) then break end
  redis.pcall('DECRBY', KEYS[4], redis.call('STRLEN', blob))
  redis.call('DEL', blob)
  redis.call('ZREM', KEYS[3], blob)
end
return redis.call('ZCARD', KEYS[3])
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
        #: The users who may have unused blobs.
        self._owners: set[str] = set()
        self._checked_at = -math.inf

    def reset(self, unfinished: Iterable[Job], users: Iterable[str]) -> None:
        self._owners = set(users)
        self._blob_users.clear()
        for job in unfinished:
            for key in _blob_keys(job):
                self._blob_users[key].add(job.id)

    def note(self, job: Job) -> Iterator[Command]:
        """The bookkeeping that goes with writing a job's record."""
        for key in _blob_keys(job):
            if job.finished_at is None:
                if key not in self._blob_users:
                    yield ("ZREM", keys.unused_blobs(job.user), key)
                self._blob_users[key].add(job.id)
                continue
            self._blob_users[key].discard(job.id)
            if not self._blob_users[key]:
                del self._blob_users[key]
                self._owners.add(job.user)
                yield ("ZADD", keys.unused_blobs(job.user), job.finished_at, key)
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
            commands += self._drop_remains(records.load_jobs(self._connection, oldest))
        return commands

    def _drop_remains(self, jobs: list[Job]) -> Iterator[Command]:
        """Delete these jobs' other data. An array's record and key go with its last job."""
        lasts = {ids.array_of(job.id): job for job in reversed(jobs)}
        arrays = records.array_records(self._connection, lasts)
        yield from (("HDEL", keys.finished_private(job.user), job.id) for job in jobs)
        yield from (("HDEL", keys.curves(job.user), job.id) for job in jobs)
        for name, job in lasts.items():
            if array := arrays.get(name):
                if array.finished_at is None or array.finished_at > (job.finished_at or 0):
                    continue
                yield ("HDEL", keys.ARRAYS, name)
            yield ("ZREM", keys.SLURM_IDS, name)
            if job.spec.key:
                yield ("DEL", keys.submission_key(job.user, job.spec.key))

    def _drop_tails(self, excess: int) -> Iterator[Command]:
        for entry in self._connection.call("LRANGE", keys.TAILS, 0, _AT_ONCE) if excess > 0 else ():
            size, node, task = entry.decode().split()
            yield ("DEL", *(keys.output(node, task, kind) for kind in output.TAIL_BYTES))
            yield ("LPOP", keys.TAILS)
            yield ("DECRBY", keys.TAIL_BYTES, size)
            if (excess := excess - int(size)) <= 0:
                return

    def drop_unused_blobs(self, settings: Settings, leader: str) -> None:
        if time.monotonic() - self._checked_at < _BLOB_CHECK_SECONDS or not self._owners:
            return
        self._checked_at, now = time.monotonic(), server_seconds(self._connection.call("TIME"))
        kept_bytes = RERUN_SHARE * (settings.upload_limit_mib << 20)
        terms = (leader, now - BLOB_SECONDS, now - RERUN_SECONDS, kept_bytes)
        for user in list(self._owners):
            names = [keys.user_events(user), keys.unused_blobs(user), keys.blob_bytes(user)]
            if not self._connection.script(_DROP_BLOBS, [keys.LEADER, *names], *terms):
                self._owners.remove(user)
