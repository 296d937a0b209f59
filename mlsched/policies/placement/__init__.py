"""Ways to choose among the nodes on which a task fits, by name."""

from collections.abc import Callable

from mlsched.core.placing import Placement
from mlsched.model.settings import Settings
from mlsched.policies.placement import ideal_point, pack, same_size, spread

PLACEMENTS: dict[str, Callable[[Settings], Placement]] = {
    "pack": pack.pack,
    "spread": spread.spread,
    "ideal-point": ideal_point.ideal_point,
    "same-size": same_size.same_size,
}
