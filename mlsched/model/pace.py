"""How often nodes speak. In a large cluster each speaks less, to bound the store's load."""

from msgspec import Struct

#: Up to these sizes nothing slows down.
_UNCROWDED_JOBS, _UNCROWDED_NODES = 100, 400
_SHIPPING_SECONDS = 0.2
MONITOR_SECONDS = 2.0


class Pace(Struct, frozen=True):
    #: Between two shipments of a task's output and reports.
    shipping_seconds: float = _SHIPPING_SECONDS
    #: How much of the usual tail of its output the store keeps.
    tail_share: float = 1.0
    #: Between two readings of a node's hardware that the scheduler is sent.
    reading_seconds: float = MONITOR_SECONDS


def pace_for(running_jobs: int, nodes: int, node_timeout_seconds: float) -> Pace:
    crowding = max(1.0, running_jobs / _UNCROWDED_JOBS)
    ticks = min(-(-nodes // _UNCROWDED_NODES), node_timeout_seconds / 3 // MONITOR_SECONDS)
    return Pace(_SHIPPING_SECONDS * crowding, 1 / crowding, MONITOR_SECONDS * max(1, ticks))
