"""What all policies have in common."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, Self

from mlsched.errors import BadInput
from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan
from mlsched.model.settings import Settings
from mlsched.registry import PLACEMENTS, POLICIES, known_name
from mlsched.scheduling.placements.gpu_choice import GpuChoice
from mlsched.scheduling.resources.placing import Placement
from mlsched.scheduling.view import View

if TYPE_CHECKING:
    from mlsched.scheduling.elastic.resizing import Share


class BasePolicy(ABC):
    summary: ClassVar[str]
    default_placement: ClassVar[str] = "pack"
    #: Whether reports affect its decisions. If not, the simulator does not send them.
    reads_reports: ClassVar[bool] = False
    #: Whether it needs a pass at the exact moment at which a priority falls due.
    needs_exact_timers: ClassVar[bool] = False
    #: Whether it sizes elastic jobs. If not, they run as they asked, or at their smallest.
    sizes: ClassVar[bool] = False
    #: Whether the simulator applies the jobs' stop rules by default under this policy.
    controls_load: ClassVar[bool] = False
    #: The kind of trained model that it runs, if it is a learned policy.
    model_kind: ClassVar[str | None] = None

    @classmethod
    def create(cls, weights: bytes, source: str) -> Self:
        """Build the policy. `source` names the weights in error messages."""
        if weights:
            raise BadInput(f"{source}: this is not a learned policy, and it takes no model")
        return cls()

    @abstractmethod
    def priority(self, job: Job, view: View) -> Priority: ...

    @abstractmethod
    def plan(self, view: View) -> Plan: ...

    @property
    def model(self) -> str | None:
        """The name of the trained model that it runs."""
        return None

    def applied_to(self, settings: Settings) -> Settings:
        return settings

    def share(self, view: View) -> "Share | None":
        """How it sizes elastic jobs, if it does."""
        return None

    def placement(self, view: View) -> Placement:
        chosen = PLACEMENTS.get(view.settings.placement or "") or PLACEMENTS[self.default_placement]
        if len(view.gpu_types) < 2:
            return chosen(view)
        return chosen(view)._replace(gpu_types=GpuChoice(view))


def make_policy(name: str, weights: bytes = b"", source: str = "the model") -> BasePolicy:
    """A learned policy runs the model in `weights`, or else the one that ships."""
    kind = POLICIES[name := known_name(name, POLICIES, "policy")]
    return kind.create(weights, source)
