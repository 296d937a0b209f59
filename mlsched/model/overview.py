"""The cluster's public state, apart from its jobs."""

from typing import NamedTuple

from mlsched.model.members import Roster
from mlsched.model.node import Node, NodeState
from mlsched.model.plan import Wait
from mlsched.model.settings import Settings
from mlsched.model.shares import FairShares


class Overview(NamedTuple):
    now: float
    scheduler_running: bool
    settings: Settings
    version: str | None
    policy_error: str | None
    nodes: dict[str, Node]
    waits: dict[str, Wait]
    roster: Roster
    #: The name of the trained model that the policy runs.
    model: str | None = None
    fair_shares: FairShares = FairShares()

    @property
    def any_node_up(self) -> bool:
        return any(node.state is NodeState.UP for node in self.nodes.values())
