"""A backup: one line of JSON for a header, one for each key, and one for a checksum."""

import base64
import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import mlsched
from mlsched.errors import BadInput
from mlsched.store import keys, members, private
from mlsched.store.connection import Command, Connection, FormatMismatch, check_format

# One script, so that the records form a consistent snapshot. Blobs and tails are large, so they are
# only listed here, and are read afterwards.
_READ_ALL = """
local readers = {
  string = function(key) return {redis.call('GET', key)} end,
  hash = function(key) return redis.call('HGETALL', key) end,
  set = function(key) return redis.call('SMEMBERS', key) end,
  list = function(key) return redis.call('LRANGE', key, 0, -1) end,
  zset = function(key) return redis.call('ZRANGE', key, 0, -1, 'WITHSCORES') end,
  stream = function(key) return redis.call('XRANGE', key, '-', '+') end,
}
local found = {}
for _, key in ipairs(redis.call('KEYS', 'mlsched:*')) do
  if redis.call('PTTL', key) == -1 and key ~= ARGV[1] then
    local kind = redis.call('TYPE', key).ok
    local large = string.find(key, '^mlsched:out:') or string.find(key, '^mlsched:user:[^:]*:blob:')
    found[#found + 1] = {key, kind, not large and readers[kind](key)}
  end
end
return found
"""
_WRITERS = {"string": "SET", "hash": "HSET", "set": "SADD", "list": "RPUSH", "zset": "ZADD"}
_WORDS_AT_ONCE = 1000


def _to_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_json(item) for item in value]
    try:
        if b"\0" not in value:
            return value.decode()
    except UnicodeDecodeError:
        pass
    return {"base64": base64.b64encode(value).decode()}


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_from_json(item) for item in value]
    return value.encode() if isinstance(value, str) else base64.b64decode(value["base64"])


def dump(connection: Connection) -> Iterator[bytes]:
    checksum = hashlib.sha256()
    for entry in _entries(connection):
        line = json.dumps(entry, separators=(",", ":")).encode()
        checksum.update(line)
        yield line + b"\n"
    yield json.dumps({"sha256": checksum.hexdigest()}).encode() + b"\n"


def _entries(connection: Connection) -> Iterator[dict[str, Any]]:
    connection.call("EXISTS", keys.CREDENTIALS)  # refuses all but admins, in plain words
    stored = int(connection.call("HGET", keys.CLUSTER, "format") or keys.FORMAT)
    yield {"mlsched_backup": stored, "version": mlsched.__version__}
    stored_keys = {
        key: (kind, value) for key, kind, value in connection.script(_READ_ALL, [], keys.LEADER)
    }
    _leave_out_finished(connection, stored_keys)
    for key, (kind, value) in sorted(stored_keys.items()):
        if value is None:
            value = (
                connection.call("XRANGE", key, "-", "+")
                if kind == b"stream"
                else [connection.call("GET", key)]
            )
        if value and value != [None]:
            yield {"key": _to_json(key), "type": kind.decode(), "value": _to_json(value)}


def _leave_out_finished(connection: Connection, stored: dict[bytes, tuple[bytes, Any]]) -> None:
    """Drop the environments, snapshots and webhooks kept only for `rerun`. They hold secrets."""

    def value(key: str) -> list[Any]:
        return list(stored.get(key.encode(), (b"", []))[1])

    users = (key.split(b":")[2] for key in stored if key.startswith(b"mlsched:user:"))
    for user in {name.decode() for name in users}:
        unread = b"".join(word for _, fields in value(keys.user_events(user)) for word in fields)
        unused = value(keys.unused_blobs(user))[::2]
        dropped = [blob for blob in unused if blob.rpartition(b":")[2] not in unread]
        freed = sum(connection.call("STRLEN", blob) for blob in dropped if stored.pop(blob, None))
        for total in value(keys.blob_bytes(user)):
            stored[keys.blob_bytes(user).encode()] = b"string", [b"%d" % max(0, int(total) - freed)]
        if parts := value(keys.finished_private(user)):
            parts[1::2] = map(private.without_webhook, parts[1::2])
            stored[keys.finished_private(user).encode()] = b"hash", parts


def is_backup(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(64)
    return not start or b'{"mlsched_backup"' in start


def parse(lines: Iterable[bytes]) -> list[Command]:
    """The commands that restore a backup. BadInput unless it is whole, and of a known format."""
    checksum, commands, started = hashlib.sha256(), list[Command](), False
    for number, raw in enumerate(lines, start=1):
        if not (line := raw.removeprefix(b"\xef\xbb\xbf").strip()):
            continue
        try:
            entry = json.loads(line)
            if not started:
                check_format(str(entry["mlsched_backup"]).encode(), older_too=True)
            elif "sha256" in entry:
                if entry["sha256"] != checksum.hexdigest():
                    raise BadInput("it has been changed or damaged: its checksum is wrong")
                return commands
            else:
                commands += _commands(
                    _from_json(entry["key"]), entry["type"], _from_json(entry["value"])
                )
        except (BadInput, FormatMismatch) as error:
            raise BadInput(str(error).replace("the cluster's data", "it")) from None
        except (ValueError, KeyError, TypeError, RecursionError):
            raise BadInput(
                f"line {number} is damaged" if started else "not an mlsched backup"
            ) from None
        checksum.update(line)
        started = True
    raise BadInput("it is cut short" if started else "it is empty")


def _commands(key: bytes, kind: str, value: list[Any]) -> Iterator[Command]:
    if not key.startswith(b"mlsched:"):
        raise ValueError
    if kind == "stream":
        for entry_id, fields in value:
            yield ("XADD", key, entry_id, *fields)
        return
    if kind == "zset":
        value = [word for pair in zip(value[1::2], value[::2], strict=True) for word in pair]
    for start in range(0, len(value), _WORDS_AT_ONCE):
        yield (_WRITERS[kind], key, *value[start : start + _WORDS_AT_ONCE])


def restore(connection: Connection, commands: list[Command]) -> None:
    """Restore into a cluster that has had no job or user. Its daemons notice, and restart."""
    present = connection.call("KEYS", "mlsched:*")
    if any(key.startswith(b"mlsched:user:") for key in present) or connection.call(
        "HEXISTS", keys.CLUSTER, "shared"
    ):
        raise BadInput("this cluster has jobs or users of its own; restore into a new MLSCHED_HOME")
    wipe: list[Command] = [("DEL", *present)] if present else []
    connection.atomically([*wipe, *commands, ("HSET", keys.CLUSTER, "restored", 1)])
    members.reapply(connection)
