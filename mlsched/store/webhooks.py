"""Webhooks that are due. Each is queued in the commit that ends its job, so none is lost."""

import msgspec

from mlsched.model import ids
from mlsched.model.job import Job
from mlsched.store import keys
from mlsched.store.connection import Command, Connection, server_seconds


class WebhookCall(msgspec.Struct, frozen=True):
    #: A job or an array.
    job: str
    url: str
    failures: int = 0
    #: Unset for a job's end, so that a stored call is encoded as it was.
    is_idle: bool | msgspec.UnsetType = msgspec.UNSET


def enter(job: Job) -> Command:
    call = WebhookCall(ids.array_of(job.id), job.spec.webhook or "")
    return ("ZADD", keys.WEBHOOKS, 0, msgspec.json.encode(call))


def enter_idle(job_id: str, url: str) -> Command:
    return ("ZADD", keys.WEBHOOKS, 0, msgspec.json.encode(WebhookCall(job_id, url, is_idle=True)))


def upcoming(connection: Connection, count: int) -> list[tuple[float, WebhookCall]]:
    """The next `count` calls, each with the seconds until it is due."""
    now, flat = connection.atomically(
        [("TIME",), ("ZRANGE", keys.WEBHOOKS, 0, count - 1, "WITHSCORES")]
    )
    return [
        (float(due) - server_seconds(now), msgspec.json.decode(raw, type=WebhookCall))
        for raw, due in zip(flat[::2], flat[1::2], strict=True)
    ]


def settle(connection: Connection, call: WebhookCall, again_in_seconds: float | None) -> None:
    commands: list[Command] = [("ZREM", keys.WEBHOOKS, msgspec.json.encode(call))]
    if again_in_seconds is not None:
        due = server_seconds(connection.call("TIME")) + again_in_seconds
        again = msgspec.structs.replace(call, failures=call.failures + 1)
        commands.append(("ZADD", keys.WEBHOOKS, due, msgspec.json.encode(again)))
    connection.atomically(commands)
