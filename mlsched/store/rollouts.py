"""Where each deployed plan stands, by the id of its gateway's job."""

import msgspec

from mlsched.model.deployment import Rollout
from mlsched.store import keys
from mlsched.store.connection import Connection, LeadersWrite


def read(connection: Connection, gateway: str) -> Rollout:
    return msgspec.json.decode(
        connection.call("HGET", keys.ROLLOUTS, gateway) or b"{}", type=Rollout
    )


def write(as_leader: LeadersWrite, gateway: str, rollout: Rollout) -> None:
    as_leader(("HSET", keys.ROLLOUTS, gateway, msgspec.json.encode(rollout)))


def keep_only(connection: Connection, as_leader: LeadersWrite, gateways: set[str]) -> None:
    if gone := {raw.decode() for raw in connection.call("HKEYS", keys.ROLLOUTS)} - gateways:
        as_leader(("HDEL", keys.ROLLOUTS, *gone))
