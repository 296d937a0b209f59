"""The forecast of a run's best value: the chance that it improves by each of several shares."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from mlsched.model.progress import Trace
from mlsched.scheduling.predict import plateaus
from mlsched.scheduling.predict.traces import Run

GAINS = (0.001, 0.003, 0.006, 0.01, 0.016, 0.03, 0.06, 0.12, 0.25, 0.5, 0.8, 2.0, 10.0)
FEWEST_POINTS = 4


class Outlook(NamedTuple):
    #: For each of `GAINS`, the chance of more. They never rise.
    chances: Sequence[float]

    def chance(self, gain: float) -> float:
        """The chance of a gain above the largest of `GAINS` that is at most `gain`."""
        known = (chance for each, chance in zip(GAINS, self.chances, strict=True) if each <= gain)
        return min(known, default=1.0)

    def gain(self, chance: float) -> float:
        """The gain that is exceeded with this chance."""
        for (low, above_low), (high, above_high) in pairwise(zip(GAINS, self.chances, strict=True)):
            if above_low >= chance > above_high:
                return low * math.pow(high / low, (above_low - chance) / (above_low - above_high))
        return 0.0 if self.chances[0] < chance else GAINS[-1]


def outlook(run: Run, earlier: Sequence[Trace]) -> Outlook:
    """To the run's last step, or to an unknown end. `earlier` has its family's traces."""
    from mlsched.scheduling.predict import features, network  # NumPy is loaded only when needed

    chances = network.shipped("runs").chances(features.of_a_run(run, earlier))
    if plateaus.is_final(run, earlier):
        chances[GAINS.index(plateaus.TOLERANCE)] = 0.0
    return Outlook([round(min(chances[: index + 1]), 4) for index in range(len(chances))])
