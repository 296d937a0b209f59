"""MLF-H as published (Wang, Liu and Shen, CoNEXT 2020).

    priority = alpha x urgency x (1 / I) x gain x size
             + (1 - alpha) x (g_d x deadline + g_r x shortness + g_w x waiting)

A task ranks high while its job is young and its loss is falling, when its deadline is near, when
little remains, and when it has waited. Each part adds gamma times its children's. Tasks start
together, so a job stands where its highest task does. Only overload takes a task off its node.

The three factors of time are all bounded. In the paper's units, waiting would swamp the rest.
"""

from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan
from mlsched.scheduling.passes.migration import migrate
from mlsched.scheduling.passes.scheduling_pass import SchedulingPass
from mlsched.scheduling.policies import terms
from mlsched.scheduling.policies.base import BasePolicy
from mlsched.scheduling.policies.terms import task_weights
from mlsched.scheduling.view import View


class MlfH(BasePolicy):
    summary = "MLFS's heuristic as published: task graphs, the ideal point, migration"
    default_placement = "ideal-point"
    reads_reports = True

    def priority(self, job: Job, view: View) -> Priority:
        settings, now = view.settings, view.now
        remaining, waited = view.remaining_seconds(job), job.waited_seconds(now)
        slack = terms.slack_seconds(job, remaining, now)
        until = terms.next_step(job, view, waited, slack)
        slack = None if slack is None else terms.stepped(slack)
        gain, iteration = terms.gain(job), terms.iteration(job.run_seconds(now))
        learning = settings.alpha * job.spec.urgency * gain / iteration
        deadline = 0.0 if slack is None else terms.DEADLINE_PEAK * terms.nearness(slack)
        shortness = terms.nearness(terms.HORIZON_SECONDS if remaining is None else remaining)
        waiting = 1 - terms.nearness(terms.stepped(waited))
        rest = {
            "deadline": (1 - settings.alpha) * settings.deadline_weight * deadline,
            "remaining": (1 - settings.alpha) * settings.remaining_weight * shortness,
            "waiting": (1 - settings.alpha) * settings.waiting_weight * waiting,
        }
        others = sum(rest.values())
        highest = max(learning * a + others * b for a, b in task_weights(job.spec, settings.gamma))
        parts = {"learning": learning, **rest, "graph": highest - learning - others}
        parts = {name: round(value, 4) for name, value in parts.items()}
        factors = {
            "urgency": job.spec.urgency,
            "gain": gain,
            "iteration": iteration,
            "slack_seconds": slack,
            "remaining_seconds": None if remaining is None else round(remaining),
            "waited_seconds": round(terms.stepped(waited)),
        }
        return Priority(round(sum(parts.values()), 4), parts, factors, until)

    def plan(self, view: View) -> Plan:
        placement = self.placement(view)
        return migrate(view, SchedulingPass(view, placement).run(), placement, by_task=True)
