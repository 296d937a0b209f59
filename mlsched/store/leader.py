"""The one writer of records. Each commit is a single step that first checks who leads."""

import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec

import mlsched
from mlsched.core.state import Changes, Records
from mlsched.model import events
from mlsched.model.job import Job
from mlsched.model.settings import Settings
from mlsched.store import keys, records, streams
from mlsched.store.connection import Command, Connection, as_dict, server_seconds
from mlsched.store.inbox import Batch

LEASE_MS = 5000
_SET_ASIDE_KEPT = 100
_PRUNED_AT_ONCE = 500
#: An unused blob stays this long, so that the next job of a series need not upload it again.
_BLOB_SECONDS = 600

# LEADER names the last scheduler to have taken the lease, and never expires. So one that merely
# stalled carries on, and one that was replaced meanwhile can write nothing.
_ACQUIRE = """
local holder = redis.call('GET', KEYS[2])
if holder and holder ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1])
redis.call('SET', KEYS[2], ARGV[1], 'PX', ARGV[2])
return 1
"""

# ARGV: the token, then commands, each as its length and its words.
_COMMIT = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
local i = 2
while i <= #ARGV do
  local length = tonumber(ARGV[i])
  redis.call(unpack(ARGV, i + 1, i + length))
  i = i + length + 1
end
return 1
"""

# An unread submission may name the blob, so it is let go only while its owner's stream is empty.
_EXPIRE_BLOB = """
if redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('XLEN', KEYS[2]) == 0 then
  redis.call('EXPIRE', KEYS[3], ARGV[2])
  redis.call('SREM', KEYS[4], KEYS[3])
end
"""


class NotLeader(Exception):
    """Another scheduler has taken over."""


class LeaderStore:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._token = uuid.uuid4().hex
        self._blob_users: defaultdict[str, set[str]] = defaultdict(set)

    def now(self) -> float:
        return server_seconds(self.connection.call("TIME"))

    def acquire(self) -> bool:
        streams.cluster_id(self.connection)
        key_names = [keys.LEADER, keys.LEASE]
        return bool(self.connection.script(_ACQUIRE, key_names, self._token, LEASE_MS))

    def renew(self) -> None:
        self._write([("SET", keys.LEASE, self._token, "PX", LEASE_MS)])

    def release(self) -> None:
        self._write([("DEL", keys.LEASE), ("DEL", keys.LEADER)])

    def load(self, settings: Settings) -> Records:
        """Read everything that the core needs, and publish the settings in force."""
        about = ("settings", msgspec.json.encode(settings), "version", mlsched.__version__)
        self._write([("HSET", keys.CLUSTER, *about, "policy_error", "")])
        families, numbers = self.connection.atomically(
            [
                ("HGETALL", keys.FAMILIES),
                ("HGETALL", keys.LAST_NUMBERS),
            ]
        )
        public = records.overview(self.connection)
        jobs = records.unfinished_jobs(self.connection)
        self._blob_users.clear()
        for job in jobs:
            for key in _blob_keys(job):
                self._blob_users[key].add(job.id)
        return Records(
            jobs=jobs,
            nodes=list(public.nodes.values()),
            waits=public.waits,
            families={name: msgspec.json.decode(raw) for name, raw in as_dict(families).items()},
            last_numbers={user: int(raw) for user, raw in as_dict(numbers).items()},
        )

    def commit(self, changes: Changes, consumed: Batch) -> None:
        commands = [*self._record_commands(changes), *_consume_commands(consumed, changes)]
        if commands:
            self._write(commands)

    def show_policy_error(self, message: str | None) -> None:
        self._write([("HSET", keys.CLUSTER, "policy_error", message or "")])

    def tidy(self, history_jobs: int) -> None:
        """Drop the oldest finished jobs past the bound, and blobs that no job needs."""
        oldest, unused = self.connection.atomically(
            [
                ("ZRANGE", keys.FINISHED, history_jobs, history_jobs + _PRUNED_AT_ONCE, "REV"),
                ("SRANDMEMBER", keys.UNUSED_BLOBS, 100),
            ]
        )
        if oldest:
            self._write([("HDEL", keys.JOBS, *oldest), ("ZREM", keys.FINISHED, *oldest)])
        for key in map(bytes.decode, unused):
            if key in self._blob_users:
                self._write([("SREM", keys.UNUSED_BLOBS, key)])
            else:
                stream = keys.user_events(keys.role_and_sender(key)[1])
                key_names = [keys.LEADER, stream, key, keys.UNUSED_BLOBS]
                self.connection.script(_EXPIRE_BLOB, key_names, self._token, _BLOB_SECONDS)

    def _write(self, commands: Sequence[Command]) -> None:
        flat = [word for command in commands for word in (len(command), *command)]
        if not self.connection.script(_COMMIT, [keys.LEADER], self._token, *flat):
            raise NotLeader

    def _record_commands(self, changes: Changes) -> Iterator[Command]:
        for job in changes.jobs.values():
            yield from self._job_commands(job)
        for name, node in changes.nodes.items():
            yield _put(keys.NODES, name, node)
        for (name, task), assignment in changes.assignments.items():
            yield _put(keys.assigned(name), task, assignment)
        for lane, wait in changes.waits.items():
            yield _put(keys.WAITS, lane, wait)
        for family, runs in changes.families.items():
            yield _put(keys.FAMILIES, family, runs)
        for user, number in changes.last_numbers.items():
            yield _put(keys.LAST_NUMBERS, user, number)

    def _job_commands(self, job: Job) -> Iterator[Command]:
        yield _put(keys.JOBS, job.id, job)
        if job.finished_at is None:
            yield ("SADD", keys.UNFINISHED, job.id)
            for key in _blob_keys(job):
                self._blob_users[key].add(job.id)
            return
        yield ("SREM", keys.UNFINISHED, job.id)
        yield ("ZADD", keys.FINISHED, job.finished_at, job.id)
        yield ("SREM", keys.cancels(job.user), job.id)
        for key in _blob_keys(job):
            self._blob_users[key].discard(job.id)
            if not self._blob_users[key]:
                del self._blob_users[key]
                yield ("SADD", keys.UNUSED_BLOBS, key)


def _blob_keys(job: Job) -> list[str]:
    return [keys.blob(job.user, digest) for digest in job.spec.blobs]


def _put(key: str, name: str, record: object) -> Command:
    if record is None:
        return ("HDEL", key, name)
    return ("HSET", key, name, msgspec.json.encode(record))


def _consume_commands(batch: Batch, changes: Changes) -> Iterator[Command]:
    for stream, last in batch.positions.items():
        yield ("XTRIM", stream, "MINID", last)
        yield ("XDEL", stream, last)
    for event, sender, _ in batch.envelopes:
        # A cancel that changed nothing came too late, or twice. No node needs to see it.
        if isinstance(event, events.CancelRequested) and event.job not in changes.jobs:
            yield ("SREM", keys.cancels(sender), event.job)
    if batch.set_aside:
        yield ("LPUSH", keys.SET_ASIDE, *batch.set_aside[-_SET_ASIDE_KEPT:])
        yield ("LTRIM", keys.SET_ASIDE, 0, _SET_ASIDE_KEPT - 1)
