"""The gradient noise scale (McCandlish et al., 2018), from gradients at two batch sizes."""

from dataclasses import dataclass

#: The weight of the past in the running means.
_MEMORY = 0.95


@dataclass
class NoiseScale:
    #: Running sums of the true gradient's squared norm, and of one sample's variance.
    square: float = 0.0
    variance: float = 0.0

    def add(self, small_square: float, small: float, large_square: float, large: float) -> None:
        """Add the squared norms of mean gradients over `small` and over `large` samples."""
        square = (large * large_square - small * small_square) / (large - small)
        variance = (small_square - large_square) / (1 / small - 1 / large)
        if abs(square) + abs(variance) < float("inf"):
            self.square = _MEMORY * self.square + square
            self.variance = _MEMORY * self.variance + variance

    @property
    def samples(self) -> float | None:
        """The batch size beyond which more samples add little. None until it has been measured."""
        if self.variance <= 0:
            return None
        return self.variance / max(self.square, self.variance / 1e6)

    def gain(self, batch: int, base: int) -> float:
        """How many steps at the base batch size a step at this one is worth."""
        noise = self.samples or 0.0
        return batch / base * (noise + base) / (noise + batch)
