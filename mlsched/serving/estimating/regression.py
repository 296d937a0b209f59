"""One family of operators on one device: its time and its scratch memory, learned from samples.

Time is a sum of costs for each call, part, flop and byte, which carries to any size. A Gaussian
process then corrects it near the samples, for caches and for the library's choice of kernel.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from mlsched.serving.estimating.work import OperatorWork

Floats = NDArray[np.floating[Any]]
#: Candidates for the kernel's length scale (in natural logs) and noise (a share of variance).
_REACHES, _NOISES = (1.0, 1.5, 2.2, 3.3, 5.0), (0.01, 0.03, 0.1, 0.3, 1.0)


class Timing(NamedTuple):
    work: OperatorWork
    seconds: float
    #: Memory held during the call, beyond its inputs and outputs.
    scratch_bytes: int


def _terms(works: Sequence[OperatorWork]) -> Floats:
    return np.array([(1, work.parts, work.flops, work.traffic_bytes) for work in works], float)


def _positions(works: Sequence[OperatorWork]) -> Floats:
    logarithms: Floats = np.log(np.array([work.features for work in works], float).clip(min=1))
    return logarithms


def _distances(some: Floats, others: Floats) -> Floats:
    squares: Floats = (some**2).sum(1)[:, None] + (others**2).sum(1) - 2 * some @ others.T
    return squares


class Regressor(Struct, frozen=True):
    costs: list[float]
    reach: float
    #: For each sample: its position, its weight in the correction, and its scratch per byte moved.
    positions: list[list[float]]
    weights: list[float]
    scratch: list[float]
    #: The median relative error on samples that were left out.
    error: float

    def predict(self, works: Sequence[OperatorWork]) -> tuple[Floats, Floats]:
        """Each operator's predicted seconds and scratch bytes."""
        terms, known = _terms(works), np.array(self.positions)
        # Beyond the samples, the correction at their edge holds.
        distances = _distances(_positions(works).clip(known.min(0), known.max(0)), known)
        correction = np.exp(-distances / (2 * self.reach**2)) @ self.weights
        nearest = np.array(self.scratch)[distances.argsort(1)[:, :3]]
        return terms @ self.costs * np.exp(correction), np.median(nearest, axis=1) * terms[:, 3]


def fit(samples: Sequence[Timing]) -> Regressor:
    from scipy.optimize import nnls

    works, seconds = [each.work for each in samples], np.array([each.seconds for each in samples])
    terms, positions = _terms(works), _positions(works)
    relative = terms / seconds[:, None]
    scales = relative.max(0).clip(min=1e-30)
    costs = nnls(relative / scales, np.ones(len(samples)))[0] / scales
    costs *= np.exp(np.log(seconds / (terms @ costs)).mean())
    residuals, distances = np.log(seconds / (terms @ costs)), _distances(positions, positions)
    trials = []
    for reach, noise in product(_REACHES, _NOISES):
        kernel = np.exp(-distances / (2 * reach**2))
        inverse = np.linalg.inv(kernel + noise * np.eye(len(samples)))
        left_out = np.abs((weights := inverse @ residuals) / inverse.diagonal())
        trials.append((left_out.mean(), reach, weights.tolist(), np.expm1(np.median(left_out))))
    _, reach, chosen, error = min(trials)
    scratch = [each.scratch_bytes / max(1, each.work.traffic_bytes) for each in samples]
    return Regressor(
        costs.tolist(), reach, positions.round(4).tolist(), chosen, scratch, float(error)
    )
