"""The base class of the learned policies."""

from typing import ClassVar, Self

from mlsched.learn import weights as models
from mlsched.learn.policies.agent import Agent
from mlsched.registry import POLICIES
from mlsched.scheduling.policies.base import BasePolicy


class LearnedPolicy(BasePolicy):
    model_kind: ClassVar[str]

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = agent

    @classmethod
    def create(cls, weights: bytes, source: str) -> Self:
        kind = cls.model_kind
        return cls(models.parse(weights, kind, source) if weights else models.shipped(kind))

    @property
    def model(self) -> str | None:
        return self.agent.label


def with_agent(name: str, agent: Agent | None) -> BasePolicy | None:
    """Build policy `name` around `agent`. None without an agent or a learned policy."""
    kind = POLICIES[name]
    return kind(agent) if agent and issubclass(kind, LearnedPolicy) else None
