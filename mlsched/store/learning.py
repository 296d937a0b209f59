"""The model that an admin has chosen, and where retraining stands."""

import msgspec

from mlsched.store import keys
from mlsched.store.connection import Connection, LeadersWrite

#: Of retraining jobs.
FAMILY = "mlsched-retraining"


class Learning(msgspec.Struct, frozen=True, omit_defaults=True):
    #: When it last started or ended.
    at: float = 0.0
    #: The job that is under way, the policy that it competes with, and the count of choices then.
    job: str | None = None
    incumbent: str | None = None
    choices: int = 0
    outcome: str | None = None


def read(connection: Connection) -> Learning:
    stored = connection.call("HGET", keys.CLUSTER, "learning")
    return msgspec.json.decode(stored or b"{}", type=Learning)


def write(as_leader: LeadersWrite, state: Learning) -> None:
    as_leader(("HSET", keys.CLUSTER, "learning", msgspec.json.encode(state)))


def policy_choices(connection: Connection) -> int:
    """It grows whenever a policy is chosen, even the same one."""
    return int(connection.call("HGET", keys.CLUSTER, "policy_choices") or 0)


def chosen_weights(connection: Connection) -> bytes:
    """Empty if the policy runs the model that ships, or none."""
    return connection.call("GET", keys.WEIGHTS) or b""
