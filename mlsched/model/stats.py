"""How busy the scheduler is, and how often nodes should report to it."""

from bisect import bisect_left

from msgspec import Struct, field

BOUNDS_SECONDS = (0.001, 0.002, 0.005, 0.0075, 0.01, 0.0125, 0.015, 0.02, 0.05, 0.1, 0.25, 1.0)
#: Up to these sizes, nodes report at the full rate.
_UNCROWDED_JOBS, _UNCROWDED_NODES = 100, 400
_SHIPPING_SECONDS = 0.2
MONITOR_SECONDS = 2.0


class SchedulerStats(Struct):
    #: The jobs that hold hardware.
    running: int = 0
    #: The time that the last round and priority update took, with their commits.
    round_seconds: float = 0.0
    #: A histogram of the time from reading events to committing the decision: one count for each of
    #: BOUNDS_SECONDS, and one for overflow. `decision_seconds` is the sum.
    decisions: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_SECONDS) + 1))
    decision_seconds: float = 0.0

    def note_decision(self, seconds: float) -> None:
        self.decisions[bisect_left(BOUNDS_SECONDS, seconds)] += 1
        self.decision_seconds += seconds


class ReportIntervals(Struct, frozen=True):
    #: Between two shipments of a task's output and reports.
    shipping_seconds: float = _SHIPPING_SECONDS
    #: How much of the usual tail of its output the store keeps.
    tail_share: float = 1.0
    #: Between two readings of a node's hardware that the scheduler is sent.
    reading_seconds: float = MONITOR_SECONDS


def intervals_for(running_jobs: int, nodes: int, node_timeout_seconds: float) -> ReportIntervals:
    crowding = max(1.0, running_jobs / _UNCROWDED_JOBS)
    ticks = min(-(-nodes // _UNCROWDED_NODES), node_timeout_seconds / 3 // MONITOR_SECONDS)
    return ReportIntervals(
        _SHIPPING_SECONDS * crowding, 1 / crowding, MONITOR_SECONDS * max(1, ticks)
    )
