"""Making a policy from its name, with its model if it is a learned one."""

from typing import TYPE_CHECKING

from mlsched.errors import BadInput
from mlsched.policies import POLICIES, known_name
from mlsched.policies.base import BasePolicy, LearnedPolicy
from mlsched.weights.files import parse, shipped

if TYPE_CHECKING:
    from mlsched.policies.learned.agent import Agent


def kind_of(policy: str) -> str | None:
    """The kind of model that a policy runs, if it is a learned one."""
    known = POLICIES[policy]
    return known.model_kind if issubclass(known, LearnedPolicy) else None


def make_policy(name: str, agent: "Agent | None" = None) -> BasePolicy:
    """A learned one without an agent gets the weights that ship."""
    known = POLICIES[name]
    return (
        known(agent or shipped(known.model_kind)) if issubclass(known, LearnedPolicy) else known()
    )


def choose(name: str, data: bytes, source: str) -> BasePolicy:
    """With the model in `data`, if there is any."""
    name = known_name(name, POLICIES, "policy")
    if not data:
        return make_policy(name)
    if not (kind := kind_of(name)):
        raise BadInput(f"{name} is not a learned policy, and takes no model")
    return make_policy(name, parse(data, kind, source))
