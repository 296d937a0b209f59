"""DL2 (Peng et al., TPDS 2021): a network hands out workers and servers, one step at a time.

Jobs are let in in the order of `auto`. Only elastic ones are preempted, by being given nothing.
"""

from mlsched.learn.policies.base import LearnedPolicy
from mlsched.learn.policies.sizing_state import SizingState
from mlsched.model.plan import Plan
from mlsched.scheduling.elastic.pool import Pool
from mlsched.scheduling.elastic.resizing import Share, resize
from mlsched.scheduling.elastic.sizes import Size, Sizes
from mlsched.scheduling.passes.fair_share import fair_order
from mlsched.scheduling.passes.scheduling_pass import SchedulingPass
from mlsched.scheduling.policies.auto import Auto
from mlsched.scheduling.view import View


class Dl2(LearnedPolicy, Auto):
    summary = "a network gives elastic jobs their workers and servers, step by step"
    model_kind = "dl2"

    def share(self, view: View) -> Share:
        def share(jobs: list[Sizes], pool: Pool) -> list[Size]:
            self.agent.allocate(state := SizingState(jobs, pool, view))
            return state.chosen()

        return share

    def plan(self, view: View) -> Plan:
        placement = self.placement(view)
        sized = resize(view, placement, self.share(view), reserves=True, order=fair_order)
        plan = SchedulingPass(
            view, placement, order=fair_order(view), reserves=True, sized=sized
        ).run()
        plan.model = self.model
        return plan
