"""From a problem to a plan, with each shortfall's cause, and simpler plans to compare it with."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from mlsched.errors import BadInput
from mlsched.serving.packing import Demand, PackingPlan, Problem, Replica, Shortfall
from mlsched.serving.planning.layout import Choices, Layout, PlannedDevice
from mlsched.serving.planning.options import fitting, memory_beside, wait_ms
from mlsched.serving.planning.placement import best_fit, fill
from mlsched.serving.planning.search import search


def _one_model_per_device(choices: Choices) -> Layout:
    """Fill each device with replicas of one model, picking each time the model and the kind of
    device that serve most for the price."""
    layout = Layout(choices)

    def offer(model: int) -> tuple[float, PlannedDevice]:
        kinds = (kind for kind, left in enumerate(layout.left) if left)
        filled = (fill(layout, PlannedDevice(kind, ()), {model: 1}) for kind in kinds)
        return max(
            ((rate / choices.weight(device.kind), device) for rate, device in filled),
            default=(0, PlannedDevice(0, ())),
        )

    offers = {model: offer(model) for model in choices.servable}
    while offers:
        model = max(offers, key=lambda each: offers[each][0])
        if not (device := offers[model][1]).replicas:
            break
        if layout.left[device.kind]:
            layout.add_copies(device)
        offers[model] = offer(model)
    return layout


def _compute_alone(choices: Choices) -> Layout:
    """Best fit by compute, where memory only has to fit. Returns the better of two orders."""
    return min((best_fit(choices, order, 0) for order in choices.orders()), key=Layout.score)


_BASELINES: dict[str, Callable[[Choices], Layout]] = {
    "one_model_per_device": _one_model_per_device,
    "compute_alone": _compute_alone,
}


def plan_and_baselines(problem: Problem) -> tuple[PackingPlan, dict[str, PackingPlan]]:
    choices, layouts = Choices(problem), {}
    for name, method in _BASELINES.items():
        with suppress(BadInput):  # it would take too many devices
            layouts[name] = method(choices)
    best = search(choices, layouts.values())
    return _as_plan(best), {name: _as_plan(layout) for name, layout in layouts.items()}


def make_plan(problem: Problem) -> PackingPlan:
    return plan_and_baselines(problem)[0]


def _as_plan(layout: Layout) -> PackingPlan:
    choices, problem = layout.choices, layout.choices.problem
    _tidy(layout)
    replicas, counts = [], Counter[int]()
    for kind, held in sorted(
        (d.kind, sorted(d.replicas, key=lambda o: o.model)) for d in layout.devices
    ):
        replicas += [
            Replica(
                problem.models[o.model].name,
                o.point.device,
                counts[kind],
                o.point.batch,
                o.point.compute,
                round(memory_beside(o, held[:place]), 9) if o.saving else o.point.memory,
                round(o.wait_ms, 3),
                round(o.latency_ms, 3),
                round(o.rate, 3),
            )
            for place, o in enumerate(held)
        ]
        counts[kind] += 1
    unserved = [
        _shortfall(problem, demand, layout.needs[model], model in choices.cheapest)
        for model, demand in enumerate(problem.models)
        if layout.need(model)
    ]
    goodput = sum(choices.rates) - sum(short.rate - short.served for short in unserved)
    return PackingPlan(
        layout.cost(layout.devices), round(goodput, 6), tuple(replicas), tuple(unserved)
    )


def _shortfall(problem: Problem, demand: Demand, need: float, is_servable: bool) -> Shortfall:
    name, rate = demand.name, demand.rate
    if is_servable:
        return Shortfall(
            name, rate, max(0, round(rate - need, 6)), "there are too few devices", True
        )
    devices = [device for device in problem.devices if device.count != 0]
    points = [point for device in devices for point in fitting(demand, device)]
    if not points:
        is_listed = {point.device for point in demand.profile} & {d.name for d in devices}
        cause = "it is too large for every device" if is_listed else "there is no device for it"
        return Shortfall(name, rate, 0, cause)
    soonest = min(wait_ms(demand, point) + point.latency_ms for point in points)
    nearest = math.ceil(100 * soonest - 1e-9) / 100
    cause = f"nothing meets slo_ms = {demand.slo_ms:g}; the nearest that would do is {nearest:.10g}"
    return Shortfall(name, rate, 0, cause, False, nearest)


def _tidy(layout: Layout) -> None:
    """Drop idle replicas, and let one do the work of several where it can."""
    for position in reversed(range(len(layout.devices))):
        device = layout.without_spares(layout.remove(position))
        for model in {replica.model for replica in device.replicas}:
            device = _with_one_replica(layout, device, model)
        if device.replicas:
            layout.add(device)


def _with_one_replica(layout: Layout, device: PlannedDevice, model: int) -> PlannedDevice:
    """Replace a model's replicas on the device with one, if that serves at least as much."""
    others = PlannedDevice(device.kind, tuple(r for r in device.replicas if r.model != model))
    rates = [replica.rate for replica in device.replicas if replica.model == model]
    (compute, memory), need = others.free, layout.need(model)
    options = layout.choices.options[model][device.kind]
    fits = (option for option in options if option.compute <= compute and option.memory <= memory)
    best = max(fits, key=lambda option: min(option.rate, need), default=None)
    if best and min(best.rate, need) >= min(sum(rates), need):
        return PlannedDevice(device.kind, (*others.replicas, best))
    return device
