"""MLF-RL (Wang, Liu and Shen, CoNEXT 2020): networks make the three choices of MLF-H.

A job's priority is still MLF-H's. It is one of the network's inputs, and picks the jobs that the
network gets to see if very many fit.
"""

from functools import partial

from mlsched.learn.policies import tasks
from mlsched.learn.policies.base import LearnedPolicy
from mlsched.model.plan import Plan
from mlsched.scheduling.passes.migration import migrate
from mlsched.scheduling.passes.order import by_priority
from mlsched.scheduling.passes.scheduling_pass import SchedulingPass
from mlsched.scheduling.placements.ideal_point import ideal_point
from mlsched.scheduling.policies.mlf_h import MlfH
from mlsched.scheduling.resources.placing import Placement
from mlsched.scheduling.view import View


class MlfRl(LearnedPolicy, MlfH):
    summary = "a network chooses the next job, its nodes, and what leaves an overloaded node"
    default_placement = "learned"
    model_kind = "mlf-rl"

    def placement(self, view: View) -> Placement:
        if view.settings.placement in (None, self.default_placement):
            return tasks.placement(self.agent, view)
        return super().placement(view)

    def plan(self, view: View) -> Plan:
        placement, capacity = self.placement(view), view.capacity()
        order = by_priority(view)._replace(
            waiting=partial(tasks.waiting, self.agent, view, capacity)
        )
        plan = SchedulingPass(view, placement, order=order, capacity=capacity).run()
        plan.model = self.model
        reorder = partial(tasks.leaving_first, self.agent, view)
        return migrate(view, plan, ideal_point(view), by_task=True, reorder=reorder)


class Mlfs(MlfRl):
    summary = "mlf-rl with load control, which in the simulator stops the jobs that allow it"
    controls_load = True
