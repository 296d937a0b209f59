"""Ways to choose among the nodes on which a task fits, by name."""

from collections.abc import Callable

from mlsched.core.placing import Placement
from mlsched.core.view import View
from mlsched.policies.placement import ideal_point, pack, same_size, sns, spread

PLACEMENTS: dict[str, Callable[[View], Placement]] = {
    "pack": pack.pack,
    "spread": spread.spread,
    "ideal-point": ideal_point.ideal_point,
    "same-size": same_size.same_size,
    "ce": sns.ce,
    "cs": sns.cs,
    "sns": sns.sns,
}
