"""DL2 (Peng et al., TPDS 2021): a network hands out workers and servers, one step at a time.

Jobs are let in in the order of `auto`. Only elastic ones are preempted, by being given nothing.
"""

from mlsched.core.view import View
from mlsched.model.plan import Plan
from mlsched.policies.auto import Auto
from mlsched.policies.base import LearnedPolicy
from mlsched.policies.elastic.budget import Budget
from mlsched.policies.elastic.resizing import Share, resize
from mlsched.policies.elastic.sizes import Size, Sizes
from mlsched.policies.fair_share import fair_order
from mlsched.policies.round import Round


class Dl2(LearnedPolicy, Auto):
    summary = "a network gives elastic jobs their workers and servers, step by step"
    model_kind = "dl2"

    def share(self, view: View) -> Share:
        from mlsched.policies.learned.board import Board

        def share(jobs: list[Sizes], budget: Budget) -> list[Size]:
            self.agent.allocate(board := Board(jobs, budget, view))
            return board.chosen()

        return share

    def plan(self, view: View) -> Plan:
        placement = self.placement(view)
        sized = resize(view, placement, self.share(view), reserves=True, order=fair_order)
        plan = Round(view, placement, order=fair_order(view), reserves=True, sized=sized).run()
        plan.model = self.model
        return plan
