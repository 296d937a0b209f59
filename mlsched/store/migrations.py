"""Bringing stored data up to this release's format.

To change the format: raise `keys.FORMAT`, add a step here under the old number, and keep the old
format's fixture in tests/fixtures. Unread events are data too, so a step must rewrite those.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from msgspec import json

from mlsched.model.job import Job
from mlsched.store import keys
from mlsched.store.connection import Command, Connection, check_format

#: For each old format, a function that returns the commands to upgrade it to the next.
STEPS: dict[int, Callable[[Connection], Iterable[Command]]] = {}


def upgrade(connection: Connection) -> None:
    """Upgrade the stored data, one atomic step per format. Only the leader calls this."""
    while True:
        stored = connection.call("HGET", keys.CLUSTER, "format")
        check_format(
            stored, older_too=stored is not None and stored.isdigit() and int(stored) in STEPS
        )
        if stored is None or (version := int(stored)) == keys.FORMAT:
            return
        commands = STEPS[version](connection)
        connection.atomically([*commands, ("HSET", keys.CLUSTER, "format", version + 1)])


def upgrade_record(raw: bytes) -> bytes:
    """Convert a format 1 job, assignment or spec that has a `service` to a persistent job."""
    if b'"service":{' not in raw:
        return raw
    record = json.decode(raw, type=dict[str, Any])
    spec = record.get("spec", record)
    if not isinstance(spec, dict) or not isinstance(service := spec.pop("service", None), dict):
        return raw
    spec |= {"driver": "service", "config": _as_config(service), "persistent": True}
    spec["max_cpus"] = service.get("max_cpus")
    if record is not spec:
        known = record.pop("orders", None) or {**(record.get("attempts") or [{}])[-1], **record}
        details = _as_config({name: known[name] for name in ("rates", "revision") if name in known})
        record["details"], record["granted_cpus"] = details, known.get("cores", ())
        record["announced"] = {"port": known.get("port", 0), "details": details}
    return json.encode(record)


def upgrade_event(raw: bytes) -> bytes:
    """Convert an unread event that does not decode in its stored form."""
    event = json.decode(raw, type=dict[str, Any])
    if event.get("type") in ("Tuned", "Redeployed") and not event.get("instead_of"):
        changes = {k: v for k, v in event.items() if k in ("tuning", "deployment", "hosting")}
        event |= {"type": "Configured", "changes": _as_config(changes)}
    elif event.get("type") == "Reported":
        # Drop the four fields that a stored sample may have for serving.
        with suppress(TypeError, KeyError):
            event["samples"] = [sample[:9] + sample[13:] for sample in event["samples"]]
    return json.encode(event)


def _as_config(fields: dict[str, Any]) -> dict[str, str]:
    return {name: json.encode(value).decode() for name, value in fields.items()}


def decode_job(raw: bytes) -> Job:
    return json.decode(upgrade_record(raw), type=Job)
