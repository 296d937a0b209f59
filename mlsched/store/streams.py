"""Events as entries of Redis Streams."""

import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec

from mlsched.model import events
from mlsched.model.spec import MAX_SPEC_BYTES, JobSpec
from mlsched.store import keys
from mlsched.store.connection import Command, Connection, as_dict
from mlsched.store.migrations import upgrade_event, upgrade_record

_EVENTS: dict[str, Any] = {
    "user": events.UserRequest,
    "node": events.NodeEvent,
    "join": events.EnrolRequested,
    "core": events.AdminEvent,
}

#: A Lua function that makes the scheduler look for new streams.
ANNOUNCE = f"""
local function announce(stream)
  redis.call('XADD', '{keys.ADMIN_EVENTS}', '*', 'v', '{keys.FORMAT}', 'stream', stream)
  redis.call('PUBLISH', '{keys.NOTIFY}', '{keys.ADMIN_EVENTS}')
end
"""
#: A Lua function that registers a stream with the scheduler.
REGISTER = f"""{ANNOUNCE}
local function register(stream)
  if redis.call('SISMEMBER', '{keys.STREAMS}', stream) == 0 then
    redis.call('SADD', '{keys.STREAMS}', stream)
    announce(stream)
  end
end
"""


@cache
def _decoder(role: str) -> msgspec.json.Decoder[events.Event]:
    return msgspec.json.Decoder(_EVENTS[role])


def _decode_event(role: str, raw: bytes) -> events.Event:
    try:
        return _decoder(role).decode(raw)
    except msgspec.ValidationError:
        return _decoder(role).decode(upgrade_event(raw))


def append(stream: str, *happened: events.Event, notify: str | None = None) -> list[Command]:
    """The commands that append events to a stream, and notify the scheduler."""
    entries: list[Command] = [
        ("XADD", stream, "*", "v", keys.FORMAT, "event", msgspec.json.encode(event))
        for event in happened
    ]
    return [*entries, ("PUBLISH", keys.NOTIFY, notify or stream)] if entries else []


def register(connection: Connection, *stream_names: str) -> None:
    connection.script(REGISTER + "for _, key in ipairs(KEYS) do register(key) end", stream_names)


def cluster_id(connection: Connection) -> str:
    """A random id, made on first use, that tells this store from any other or a wiped one."""
    if (known := connection.call("HGET", keys.CLUSTER, "id")) is None:
        *_, known = connection.atomically(
            [
                ("HSETNX", keys.CLUSTER, "format", keys.FORMAT),
                ("HSETNX", keys.CLUSTER, "id", os.urandom(4).hex()),
                ("HGET", keys.CLUSTER, "id"),
            ]
        )
    return str(known.decode())


def decode(stream: str, entry_id: bytes, flat: Sequence[bytes]) -> events.Envelope | None:
    """The entry's event, or None if it only announces a stream. ValueError if it is malformed."""
    role, sender = keys.role_and_sender(stream)
    fields = as_dict(flat)
    if (version := fields.get("v", b"none").decode(errors="replace")) != str(keys.FORMAT):
        raise ValueError(f"an event of format {version!r}; this is format {keys.FORMAT}")
    if role == "core" and "stream" in fields:
        return None
    event: events.Event
    if role == "user" and "number" in fields:
        if not 0 < (number := int(fields["number"])) < 10**15:
            raise ValueError(f"job number {number} is out of range")
        try:
            if len(fields.get("spec", b"")) > MAX_SPEC_BYTES:
                raise ValueError(f"larger than the limit of {MAX_SPEC_BYTES >> 20}M")
            if not 0 <= (slurm_id := int(fields.get("slurm_id", 0))) < 10**15:
                raise ValueError(f"slurm_id {slurm_id} is out of range")
            spec = msgspec.json.decode(upgrade_record(fields.get("spec", b"")), type=JobSpec)
            event = events.Submitted(number, spec, slurm_id)
        except (ValueError, RecursionError) as error:
            event = events.SubmittedUnreadable(number, f"unreadable submission: {error}"[:500])
    else:
        try:
            event = _decode_event(role, fields.get("event", b""))
        except RecursionError:
            raise ValueError("nested too deeply") from None
    return events.Envelope(event, sender, int(entry_id.partition(b"-")[0]) / 1000)
