"""What clients write. None of it needs the scheduler to be running."""

import uuid
from collections.abc import Mapping

import msgspec

from mlsched.errors import Unreachable
from mlsched.model import events, ids
from mlsched.model.spec import JobSpec
from mlsched.store import keys, streams
from mlsched.store.connection import Connection, Refused

#: Smaller blobs always travel with the submission; larger ones only if Redis lacks them.
_INLINE_BYTES = 64 * 1024

# KEYS: stream, counter, token, blobs...   ARGV: spec, then each blob's content or ''.
# Returns the job's number, or 0 if a blob is missing. The token makes a repeat harmless.
_SUBMIT = (
    streams.REGISTER
    + f"""
local earlier = redis.call('GET', KEYS[3])
if earlier then return tonumber(earlier) end
for i = 4, #KEYS do
  if ARGV[i - 2] == '' and redis.call('EXISTS', KEYS[i]) == 0 then return 0 end
end
register(KEYS[1])
for i = 4, #KEYS do
  if ARGV[i - 2] ~= '' then redis.call('SET', KEYS[i], ARGV[i - 2], 'NX') end
  redis.call('PERSIST', KEYS[i])
end
local number = redis.call('INCR', KEYS[2])
redis.call('XADD', KEYS[1], '*', 'v', '{keys.FORMAT}', 'number', number, 'spec', ARGV[1])
redis.call('SET', KEYS[3], number, 'EX', 120)
return number
"""
)


def submit(connection: Connection, user: str, spec: JobSpec, blobs: Mapping[str, bytes]) -> int:
    """Queue a job and return its number. When this returns, the submission is on disk."""
    key_names = [
        keys.user_events(user),
        keys.job_counter(user),
        keys.submission_token(user, uuid.uuid4().hex),
        *(keys.blob(user, digest) for digest in blobs),
    ]
    encoded = msgspec.json.encode(spec)

    def send() -> int:
        small = [blob if len(blob) <= _INLINE_BYTES else b"" for blob in blobs.values()]
        number = connection.script(_SUBMIT, key_names, encoded, *small)
        return int(number or connection.script(_SUBMIT, key_names, encoded, *blobs.values()))

    try:
        return send()
    except Refused:
        raise
    except Unreachable:
        try:
            return send()
        except Unreachable as error:
            raise Unreachable(f"{error}; check `mlsched status` before submitting again") from None


def cancel(connection: Connection, job: str) -> None:
    """Nodes consult the set before a launch, so a job cancelled while queued never starts."""
    user = ids.owner(job)
    event = streams.append(keys.user_events(user), events.CancelRequested(job))
    connection.atomically([("SADD", keys.cancels(user), job), event])


def administer(connection: Connection, event: events.AdminEvent) -> None:
    connection.call(*streams.append(keys.ADMIN_EVENTS, event))


def admin_events_pending(connection: Connection) -> bool:
    return bool(connection.call("XLEN", keys.ADMIN_EVENTS))
