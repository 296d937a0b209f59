"""What all policies have in common."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

from mlsched.core.placing import Placement
from mlsched.core.view import View
from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan
from mlsched.policies.placement import PLACEMENTS

if TYPE_CHECKING:
    from mlsched.policies.elastic.resizing import Share
    from mlsched.policies.learned.agent import Agent


class BasePolicy(ABC):
    summary: ClassVar[str]
    default_placement: ClassVar[str] = "pack"
    #: Whether reports can change what it does. If not, the simulator saves itself sending them.
    reads_reports: ClassVar[bool] = False
    #: Whether it must decide at the very moment at which a priority falls due.
    punctual: ClassVar[bool] = False
    #: Whether it sizes elastic jobs. If not, they run as they asked, or at their smallest.
    sizes: ClassVar[bool] = False
    #: Whether the simulator applies the jobs' stop rules under it, unasked.
    controls_load: ClassVar[bool] = False

    @abstractmethod
    def priority(self, job: Job, view: View) -> Priority: ...

    @abstractmethod
    def plan(self, view: View) -> Plan: ...

    @property
    def model(self) -> str | None:
        """The name of the trained model that it runs."""
        return None

    def share(self, view: View) -> "Share | None":
        """How it sizes elastic jobs, if it does."""
        return None

    def placement(self, view: View) -> Placement:
        chosen = PLACEMENTS.get(view.settings.placement or "") or PLACEMENTS[self.default_placement]
        return chosen(view)


class LearnedPolicy(BasePolicy):
    """Its modules import NumPy only once it runs, which spares all other clusters the memory."""

    model_kind: ClassVar[str]

    def __init__(self, agent: "Agent") -> None:
        self.agent = agent

    @property
    def model(self) -> str | None:
        return self.agent.label
