"""`auto` cannot read the simulator's ground truth."""

import gc
from dataclasses import replace
from types import FunctionType, ModuleType

from mlsched.scheduling.policies.auto import Auto
from mlsched.sim.readers import read_trace
from tests.sim.runs import SAMPLES, run


def record_plans(monkeypatch, trace, inspect=lambda policy, view: None):
    plans, plan = [], Auto.plan

    def recording(policy, view):
        inspect(policy, view)
        plans.append((view.now, plan(policy, view)))
        return plans[-1][1]

    with monkeypatch.context() as patch:
        patch.setattr(Auto, "plan", recording)
        run(trace, "2x2", "auto", round_seconds=60, restart_seconds=30, adapt_batch=True)
    return plans


def test_nothing_of_the_simulator_can_be_reached_from_the_policy_or_its_view(monkeypatch):
    modules = set()

    def walk(*roots):
        seen, pending = set(), list(roots)
        while pending:
            if id(found := pending.pop()) not in seen and not isinstance(found, type | ModuleType):
                seen.add(id(found))
                if isinstance(found, FunctionType):
                    modules.add(found.__module__)
                    pending += found.__closure__ or ()
                else:
                    modules.add(type(found).__module__)
                    pending += gc.get_referents(found)

    assert record_plans(monkeypatch, read_trace(SAMPLES / "workloads/pollux.csv"), walk)
    assert "mlsched.model.job" in modules
    assert not [name for name in modules if name.startswith("mlsched.sim")]


def test_another_future_changes_no_decision_until_it_has_begun(monkeypatch):
    trace, altered = (read_trace(SAMPLES / "workloads/pollux.csv") for _ in range(2))

    def slower_later(step_time):
        def changed(shape, nodes):
            first, second = (found := step_time(shape, nodes)).epoch_seconds
            return found._replace(epoch_seconds=(first, 50 * second))

        return changed

    altered.jobs = [
        job._replace(work=replace(job.work, step_time=slower_later(job.work.step_time)))
        for job in trace.jobs
    ]
    steps = {}
    plain = record_plans(
        monkeypatch,
        trace,
        lambda _, view: steps.update({view.now: max(j.progress.step or 0 for j in view.elastic())}),
    )
    other = record_plans(monkeypatch, altered)
    before = [each for each in plain if each[0] < min(at for at in steps if steps[at] >= 1)]
    assert len(before) > 1
    assert other[: len(before)] == before
    assert other != plain
