"""How much work one scheduling pass may do.

A small cluster, and the simulator, can afford to look at the whole queue after every event. A large
cluster cannot, so its passes are bounded, and each leaves the rest to the next.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple


class Budget(NamedTuple):
    """The defaults leave nothing undone."""

    #: Any job that fits is started. Only for these job classes does the pass also say why they
    #: wait, preempt for them and look for jobs to backfill. None means all of them. They are taken
    #: one at a time, so the caller can end the pass at any point.
    classes: Iterable[str] | None = None
    #: How many jobs of one class a pass tries, looking for one short enough to backfill.
    depth: int = 100
    starts: float = math.inf
    #: How many jobs may be waiting for their victims to stop.
    claims: float = math.inf
    #: With more running jobs than this, a pass looks for victims on a few nodes only.
    victims: float = math.inf
    #: How many more nodes than a job has tasks are compared for its reservation.
    spare_nodes: int = 10**9
    #: A cache of search results for later passes; None turns caching off.
    memo: dict[object, Any] | None = None
    #: How many outdated priorities a pass updates first. 0 leaves them to the periodic task.
    rankings: int = 2000
    #: Whether a changed priority may wait to be stored along with some later commit.
    defers_writes: bool = False
    #: The shortest time between two updates of fair-share usage, which visit every user.
    accounting_seconds: float = 0.0


UNLIMITED = Budget()
BOUNDED = Budget(
    classes=(),
    depth=10,
    starts=8,
    claims=32,
    victims=0,
    spare_nodes=2,
    rankings=0,
    defers_writes=True,
    accounting_seconds=1.0,
)
