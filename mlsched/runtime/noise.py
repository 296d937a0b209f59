"""The gradient noise scale (McCandlish et al., 2018), from gradients at two batch sizes."""

import math
from dataclasses import dataclass

#: The weight of the past in the running means.
_MEMORY = 0.95


@dataclass
class NoiseScale:
    #: Running sums of the true gradient's squared norm, and of one sample's variance.
    square: float = 0.0
    variance: float = 0.0
    #: The sum of their weights, and the squared error of `square`.
    weight: float = 0.0
    error: float = 0.0

    def add(self, small_square: float, small: float, large_square: float, large: float) -> None:
        """Add the squared norms of mean gradients over `small` and over `large` samples."""
        square = (large * large_square - small * small_square) / (large - small)
        variance = (small_square - large_square) / (1 / small - 1 / large)
        if square * square + abs(variance) < math.inf:
            surprise = square - self.square / self.weight if self.weight else square
            self.error = _MEMORY**2 * self.error + surprise**2
            self.weight = _MEMORY * self.weight + 1
            self.square = _MEMORY * self.square + square
            self.variance = _MEMORY * self.variance + variance

    @property
    def samples(self) -> float | None:
        """The batch size beyond which more samples add little. None until it has been measured."""
        if self.variance <= 0:
            return None
        # `square` is a difference of noisy terms. By chance it may be near 0, or below.
        square = max(self.square, math.sqrt(self.error), self.variance / 1e6)
        return self.variance / square

    def gain(self, batch: int, base: int, square_now: float) -> float:
        """How many steps at the base batch size a step at this one is worth.

        A gradient that is larger than noise explains is the first sign of divergence. It gets less
        gain at once, where the running sums would take many steps to notice.
        """
        if not (noise := self.samples):
            return 1.0
        variance = self.variance / (self.weight or 1 / (1 - _MEMORY))
        expected = variance / noise + variance / batch
        return 1 + (variance / base - variance / batch) / max(expected, square_now)
