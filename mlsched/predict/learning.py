"""How much a job is still learning.

MLFS uses the last iteration's loss reduction over the sum of all reductions. Here the history is
always cut into four equal windows, which play the part of iterations. So the result depends neither
on the scale of the loss nor on how often it is reported, and single reports barely move it.
"""

import math
from statistics import fmean

from mlsched.model.progress import Progress
from mlsched.predict import curves

WINDOWS = 4
MIN_POINTS = 8
#: A fall of less than this share of the loss is too small to serve as the yardstick.
_SMALLEST_TOTAL = 0.05
#: The fall so far is measured from the mean of the first of this many parts of the history.
_HEAD_PARTS = 32


def pace(progress: Progress, mode: str) -> float | None:
    """1 for a loss that falls as fast as ever, 0 for a flat or rising one, None if unknown."""
    curve = progress.training
    if len(curve.points) < MIN_POINTS:
        curve = progress.validation
    if len(curve.points) < MIN_POINTS:
        return None
    points = curves.as_loss(curve, mode)
    width = len(points) // WINDOWS
    first = fmean(points[: max(1, len(points) // _HEAD_PARTS)])
    before, latest = fmean(points[-2 * width : -width]), fmean(points[-width:])
    error = curves.noise(points[-max(2 * width, 5) :]) * math.sqrt(2 / width)
    total = max(first - latest, _SMALLEST_TOTAL * abs(first))
    full_pace = total / (len(points) / width - 0.5)
    if error > full_pace / 4:
        return None  # too noisy to tell a flat loss from a falling one
    return min(1.0, max(0.0, before - latest - error) / full_pace) if full_pace else 0.0
