"""How hard the scheduler is working, by its own clock."""

from bisect import bisect_left

from msgspec import Struct, field

BOUNDS_SECONDS = (0.001, 0.002, 0.005, 0.0075, 0.01, 0.0125, 0.015, 0.02, 0.05, 0.1, 0.25, 1.0)


class Effort(Struct):
    #: The jobs that hold hardware.
    running: int = 0
    #: All the steps of the last periodic round and priority update, with their commits.
    round_seconds: float = 0.0
    #: From reading events that need a decision to its commit: how many fell within each bound
    #: and not the one before, then how many within none; and their sum.
    decisions: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_SECONDS) + 1))
    decision_seconds: float = 0.0

    def note_decision(self, seconds: float) -> None:
        self.decisions[bisect_left(BOUNDS_SECONDS, seconds)] += 1
        self.decision_seconds += seconds
