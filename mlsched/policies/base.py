"""What all policies have in common."""

from abc import ABC, abstractmethod
from typing import ClassVar

from mlsched.core.placing import Placement
from mlsched.core.view import View
from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan
from mlsched.policies.placement import PLACEMENTS


class BasePolicy(ABC):
    summary: ClassVar[str]
    default_placement: ClassVar[str] = "pack"
    #: Whether reports can change what it does. If not, the simulator saves itself sending them.
    reads_reports: ClassVar[bool] = False
    #: Whether it must decide at the very moment at which a priority falls due.
    punctual: ClassVar[bool] = False
    #: Whether it sizes elastic jobs. If not, they run as they asked, or at their smallest.
    sizes: ClassVar[bool] = False

    @abstractmethod
    def priority(self, job: Job, view: View) -> Priority: ...

    @abstractmethod
    def plan(self, view: View) -> Plan: ...

    def placement(self, view: View) -> Placement:
        return PLACEMENTS[view.settings.placement or self.default_placement](view.settings)
