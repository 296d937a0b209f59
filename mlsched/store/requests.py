"""What clients write. None of it needs the scheduler to be running."""

import os
from collections.abc import Callable, Iterable, Mapping

import msgspec

from mlsched.errors import BadInput, Refused, Unreachable
from mlsched.model import events, ids, wording
from mlsched.model.settings import Settings
from mlsched.model.shares import Quota
from mlsched.model.spec import MAX_SPEC_BYTES, JobSpec
from mlsched.store import keys, streams
from mlsched.store.connection import Command, Connection, NoAnswer

#: Smaller blobs always travel with the submission; larger ones only if Redis lacks them.
_INLINE_BYTES = 64 * 1024
_TOKEN_SECONDS = 120
#: A scheduler that fails before its commit leaves the request to the next, whenever that comes.
_RELAYED_TOKEN_SECONDS = 7 * 86400

# KEYS: stream, counter, token or key, bytes stored, blobs...
# ARGV: user, spec, the token's life, the queue limit, the upload limit, the number of jobs if it is
# an array, each blob's content or ''.
# The queue limit is less the array's further jobs.
# Nothing is written before every check has passed, and the token makes a repeat harmless.
_SUBMIT = (
    streams.REGISTER
    + f"""
local earlier = redis.call('GET', KEYS[3])
if earlier then
  redis.call('PUBLISH', '{keys.NOTIFY}', KEYS[1])  -- replicas get this too, so it can be waited for
  return {{'known', tonumber(earlier), 0}}
end
local tally = redis.call('HGET', '{keys.COUNTERS}', ARGV[1])
local unfinished = redis.call('XLEN', KEYS[1]) + (tally and cjson.decode(tally).unfinished or 0)
if unfinished >= tonumber(ARGV[4]) then return {{'queue', 0, 0}} end
local new, size = {{}}, 0
for i = 5, #KEYS do
  if redis.call('EXISTS', KEYS[i]) == 0 then
    if ARGV[i + 2] == '' then return {{'missing', 0, 0}} end
    new[KEYS[i]], size = ARGV[i + 2], size + #ARGV[i + 2]
  end
end
if size > 0 and size + (redis.call('GET', KEYS[4]) or 0) > tonumber(ARGV[5]) then
  return {{'upload', 0, 0}}
end
local slurm_id = redis.call('INCR', '{keys.SLURM_ID}')
for _ = 1, tonumber(ARGV[6]) do redis.call('INCR', '{keys.SLURM_ID}') end
register(KEYS[1])
for key, content in pairs(new) do redis.call('SET', key, content) end
if size > 0 then redis.call('INCRBY', KEYS[4], size) end
local number = redis.call('INCR', KEYS[2])
redis.call('XADD', KEYS[1], '*', 'v', '{keys.FORMAT}', 'number', number, 'spec', ARGV[2],
  'slurm_id', slurm_id)
redis.call('PUBLISH', '{keys.NOTIFY}', KEYS[1])
if ARGV[3] == '0' then redis.call('SET', KEYS[3], number)
else redis.call('SET', KEYS[3], number, 'EX', ARGV[3]) end
return {{'queued', number, slurm_id}}
"""
)


class BlobsGone(BadInput):
    """The submission names blobs that it does not include and that Redis does not have."""


def number_for_key(connection: Connection, user: str, key: str) -> int | None:
    stored = connection.call("GET", keys.submission_key(user, key))
    return stored and int(stored)


def submit(
    connection: Connection,
    user: str,
    spec: JobSpec,
    blobs: Mapping[str, bytes],
    limits: Settings,
    relayed_token: str | None = None,
) -> tuple[int, int]:
    """Queue a job, and return its number and `slurm_id` once the submission is on disk.

    The `slurm_id` is 0 if the submission had been stored before.
    """
    if len(encoded := msgspec.json.encode(spec)) > MAX_SPEC_BYTES:
        raise BadInput(f"the job's options are larger than the limit of {MAX_SPEC_BYTES >> 20}M")
    token = (
        keys.submission_key(user, spec.key)
        if spec.key
        else keys.submission_token(user, relayed_token or os.urandom(16).hex())
    )
    key_names = [keys.user_events(user), keys.job_counter(user), token, keys.blob_bytes(user)]
    key_names += (keys.blob(user, digest) for digest in blobs)
    arguments = (
        user,
        encoded,
        0 if spec.key else _RELAYED_TOKEN_SECONDS if relayed_token else _TOKEN_SECONDS,
        limits.queue_limit - (spec.job_count - 1),
        limits.upload_limit_mib << 20,
        spec.job_count if spec.expands else 0,
    )

    def send() -> tuple[bytes, int, int]:
        small = [blob if len(blob) <= _INLINE_BYTES else b"" for blob in blobs.values()]
        script: Command = ("EVAL", _SUBMIT, len(key_names), *key_names, *arguments)
        ((answer, number, slurm_id),) = connection.durably([(*script, *small)])
        if answer == b"missing":
            ((answer, number, slurm_id),) = connection.durably([(*script, *blobs.values())])
        return answer, number, slurm_id

    answer, number, slurm_id = _twice(send)
    if answer == b"queue":
        raise BadInput(
            f"you would have more unfinished jobs than the queue_limit of {limits.queue_limit}"
        )
    if answer == b"missing":
        raise BlobsGone("its environment or snapshot is no longer stored")
    if answer == b"upload":
        raise BadInput(
            f"your snapshots and environments would pass the upload_limit of "
            f"{wording.size(limits.upload_limit_mib)}; they are freed a minute after their jobs end"
        )
    return number, slurm_id


def read_blob(connection: Connection, user: str, digest: str) -> bytes | None:
    content: bytes | None = connection.call("GET", keys.blob(user, digest))
    return content


def _twice(send: Callable[[], tuple[bytes, int, int]]) -> tuple[bytes, int, int]:
    """Send, and retry once in case the connection was stale. A timeout is not retried."""
    try:
        try:
            return send()
        except (Refused, NoAnswer):
            raise
        except Unreachable:
            return send()
    except Refused:
        raise
    except Unreachable as error:
        raise Unreachable(
            f"{error}; the job may be queued, so check, or submit with --key"
        ) from None


def change(connection: Connection, changes: Iterable[events.JobChange]) -> None:
    """Store the requests at once. Nodes check the set of cancels, so a queued job never starts."""
    commands: list[Command] = []
    for event in changes:
        user = ids.owner(event.job)
        if isinstance(event, events.CancelRequested):
            commands.append(("SADD", keys.cancels(user), event.job))
        commands += streams.append(keys.user_events(user), event)
    connection.durably(commands)


def configure(connection: Connection, event: events.Configured) -> None:
    connection.atomically(streams.append(keys.user_events(ids.owner(event.job)), event))


def last_unread(connection: Connection, user: str) -> bytes | None:
    entries = connection.call("XREVRANGE", keys.user_events(user), "+", "-", "COUNT", 1)
    return entries[0][0] if entries else None


def is_unread(connection: Connection, user: str, entry: bytes) -> bool:
    return bool(connection.call("XRANGE", keys.user_events(user), entry, entry))


def set_quota(connection: Connection, user: str, quota: Quota | None) -> None:
    stored = ("HSET", keys.QUOTAS, user, msgspec.json.encode(quota))
    entry = streams.append(keys.ADMIN_EVENTS, events.QuotaChanged(user, quota))
    connection.atomically([stored if quota else ("HDEL", keys.QUOTAS, user), *entry])


def administer(connection: Connection, event: events.AdminEvent) -> None:
    connection.atomically(streams.append(keys.ADMIN_EVENTS, event))


def ping(connection: Connection) -> None:
    """Send an event that changes nothing. Once it has been read, the scheduler is working."""
    connection.script(streams.ANNOUNCE + "announce(KEYS[1])", [keys.ADMIN_EVENTS])


def admin_events_pending(connection: Connection) -> bool:
    return bool(connection.call("XLEN", keys.ADMIN_EVENTS))
