"""Scheduling policies, by name."""

from collections.abc import Callable

from mlsched.core.view import Policy
from mlsched.errors import BadInput
from mlsched.model import values, wording
from mlsched.policies.auto import Auto

POLICIES: dict[str, Callable[[], Policy]] = {"auto": Auto}


def make_policy(name: str) -> Policy:
    if name not in POLICIES:
        raise BadInput(f"unknown policy {wording.excerpt(name)}; {values.suggest(name, POLICIES)}")
    return POLICIES[name]()
