"""Whose jobs a node may run."""

from mlsched.model.members import Roster
from mlsched.model.node import NodeSpec


def accepts(node: NodeSpec, user: str, roster: Roster) -> bool:
    if node.is_root:
        # Only the lone admin of a cluster on their own machine gets to run as root.
        return bool(roster.account(user)) if roster.shared else node.machine == roster.machine
    if node.trust_all:
        return True
    if node.owner:
        return user == node.owner
    # All of its jobs run as one account, so it cannot keep people apart.
    return not roster.shared or node.account == (roster.account(user) or user)
