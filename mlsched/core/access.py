"""Whose jobs a node may run."""

from mlsched.model.members import Roster
from mlsched.model.node import NodeSpec


def accepts(node: NodeSpec, user: str, roster: Roster) -> bool:
    if node.owner and user != node.owner:
        return False
    if node.is_root:
        # Only the lone admin of a cluster on their own machine gets to run as root.
        return bool(roster.account(user)) if roster.shared else node.machine == roster.machine
    if node.trust_all or node.owner or not roster.shared:
        return True
    # All of its jobs run as one account, so it cannot keep people apart.
    return node.account == (roster.account(user) or user)


def door(node: NodeSpec, roster: Roster) -> tuple[object, ...]:
    """All that `accepts` reads of a node."""
    return node.owner, node.is_root, node.machine == roster.machine, node.trust_all, node.account
