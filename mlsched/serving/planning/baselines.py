"""Simpler ways to plan, under the same rules, to compare a plan with."""

from collections.abc import Callable

from mlsched.serving.planning.layout import Choices, Layout, PlannedDevice
from mlsched.serving.planning.placement import best_fit, fill


def one_model_per_device(choices: Choices) -> Layout:
    """Each device holds as many replicas of one model as help. The model and the kind that serve
    most for the price come next."""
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


def compute_alone(choices: Choices) -> Layout:
    """Best fit by compute, where memory only has to fit. The better of two orders counts."""
    return min((best_fit(choices, order, 0) for order in choices.config()), key=Layout.score)


BASELINES: dict[str, Callable[[Choices], Layout]] = {
    "one_model_per_device": one_model_per_device,
    "compute_alone": compute_alone,
}
