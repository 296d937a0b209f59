"""Going from one plan to the next, with new replicas running before old ones stop."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from mlsched.serving.deployment import EngineSpec, Hosted, PendingRollout, Rollout, Slot
from mlsched.serving.packing import Demand, PackingPlan, Problem, Replica, is_core
from mlsched.serving.planning.planner import make_plan

#: The fractions of a surge to try planning for, until one takes nothing from another model.
_PARTS = (1, 0.7, 0.45, 0.25, 0.1)


def with_rates(problem: Problem, rates: Mapping[str, float], part: float = 1) -> Problem:
    """The problem at new `rates`. Only `part` of each increase over its own rate counts."""
    models = (
        replace(m, rate=min(rates[m.name], m.rate + part * (rates[m.name] - m.rate)))
        for m in problem.models
    )
    return replace(problem, models=tuple(models))


def _served(plan: PackingPlan, rates: Mapping[str, float]) -> dict[str, float]:
    carried = dict.fromkeys(rates, 0.0)
    for replica in plan.replicas:
        carried[replica.model] += replica.rate
    return {name: min(rate, carried[name]) for name, rate in rates.items()}


def replan(
    problem: Problem, rates: Mapping[str, float], old: PackingPlan
) -> tuple[PackingPlan | None, bool]:
    """A plan that serves more than `old`, or as much for less; and whether devices are lacking.

    No model loses what it has of the rate in its file.
    """
    before = _served(old, rates)
    has_surge, is_short = any(rates[m.name] > m.rate for m in problem.models), False
    for part in _PARTS if has_surge else _PARTS[:1]:
        new = make_plan(with_rates(problem, rates, part))
        after = _served(new, rates)
        is_short |= any(short.is_servable for short in new.unserved)
        if all(after[m.name] >= 0.99 * min(m.rate, before[m.name]) for m in problem.models):
            gain = sum(after.values()) / sum(before.values())
            return new if gain > 1.001 or (gain > 0.999 and new.cost < old.cost) else None, is_short
    return None, is_short


def _can_take_turns(replicas: Sequence[Replica], demands: Mapping[str, Demand]) -> bool:
    """Whether the replicas keep their targets when they take turns in one engine."""
    if len({replica.model for replica in replicas}) < len(replicas):
        return False
    round_ms = sum(r.latency_ms * r.compute for r in replicas) / sum(r.compute for r in replicas)
    return all(
        round_ms <= 1.05 * r.latency_ms
        or (
            r.wait_ms + 2 * round_ms <= demands[r.model].slo_ms
            and 1000 * r.batch / round_ms >= min(r.rate, demands[r.model].rate)
        )
        for r in replicas
    )


def _engines(problem: Problem, replicas: Iterable[Replica]) -> tuple[EngineSpec, ...]:
    """Group replicas into engines. Kin share one, unless long batches would delay a model."""
    demands = {demand.name: demand for demand in problem.models}
    planned, copies = defaultdict[Hashable, list[Replica]](list), Counter[Hashable]()
    for place, r in enumerate(replicas):  # the plan's memory counts on these being together
        key = demands[r.model].engine_key(r.device, r.batch, r.compute, r.latency_ms) or place
        copies[key, r.model] += 1
        planned[key, copies[key, r.model]].append(r)
    groups: list[list[Replica]] = []
    for together in planned.values():
        kin = demands[together[0].model].kin
        alike = (group for group in groups if kin and demands[group[0].model].kin == kin)
        if group := next((g for g in alike if _can_take_turns([*g, *together], demands)), None):
            group += together
        else:
            groups.append(together)
    specs: list[EngineSpec] = []
    for group in groups:
        pairs = ((demands[replica.model], replica.batch) for replica in group)
        hosted = tuple(Hosted(d.name, d.source, d.slo_ms, batch, d.stamp) for d, batch in pairs)
        compute, memory = sum(r.compute for r in group), sum(r.memory for r in group)
        copy = sum(spec.models == hosted for spec in specs)
        specs.append(EngineSpec(hosted, min(100, compute), min(100, memory), copy))
    return tuple(specs)


def _holds_both(slot: Slot, engines: Sequence[EngineSpec]) -> bool:
    return is_core(slot.kind) or sum(e.memory for e in {*slot.running, *engines}) <= 100 + 1e-6


def begin(rollout: Rollout, pending: PendingRollout, now: float) -> None:
    """Each planned device takes the slot that runs most of its engines already, if that has the
    memory for old and new at once. Otherwise it gets a new one."""
    devices = pending.plan.by_device()
    wanted = {
        device: _engines(pending.basis.problem, replicas) for device, replicas in devices.items()
    }
    for slot in rollout.slots:
        slot.target = ()
    matches = [
        (len({*slot.running} & {*engines}), -slot.number, device, slot)
        for device, engines in wanted.items()
        for slot in rollout.slots
        if slot.kind == device[0] and _holds_both(slot, engines)
    ]
    for *_, device, slot in sorted(matches, key=lambda match: match[:2], reverse=True):
        if device in wanted and not slot.target:
            slot.target = wanted.pop(device)
    for (kind, _), engines in wanted.items():
        rollout.slots.append(Slot(rollout.next_number(), kind, target=engines))
    rollout.pending, rollout.changed_at, rollout.failure = pending, now, None
    rollout.slots = [slot for slot in rollout.slots if slot.running or slot.target]


def finish(rollout: Rollout, pending: PendingRollout, now: float) -> None:
    rollout.slots = [replace(slot, running=slot.target) for slot in rollout.slots if slot.target]
    rollout.plan, rollout.basis, rollout.rates = pending.plan, pending.basis, pending.rates
    rollout.pending, rollout.changed_at = None, now
    rollout.plans += 1


def abandon(rollout: Rollout, cause: str, now: float) -> None:
    rollout.slots = [replace(slot, target=slot.running) for slot in rollout.slots if slot.running]
    rollout.pending, rollout.changed_at, rollout.failure = None, now, cause
