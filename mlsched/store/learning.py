"""The model that an admin has chosen, and where retraining stands."""

import msgspec

from mlsched.store import keys
from mlsched.store.connection import Connection

#: Of retraining jobs.
FAMILY = "mlsched-retraining"


class Learning(msgspec.Struct, frozen=True, omit_defaults=True):
    #: When it last started or ended.
    at: float = 0.0
    #: The job that is under way, and the policy and model that it competes with.
    job: str | None = None
    incumbent: str | None = None
    outcome: str | None = None


def read(connection: Connection) -> Learning:
    stored = connection.call("HGET", keys.CLUSTER, "learning")
    return msgspec.json.decode(stored or b"{}", type=Learning)


def write(connection: Connection, state: Learning) -> None:
    connection.call("HSET", keys.CLUSTER, "learning", msgspec.json.encode(state))


def chosen_weights(connection: Connection) -> bytes:
    """Empty if the policy runs the model that ships, or none."""
    return connection.call("GET", keys.WEIGHTS) or b""
