"""The search: place Usher's groups one by one, then keep repacking a few devices at a time.

It is seeded and counts steps, so one problem always gives one plan.
"""

import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

from mlsched.serving.planning.layout import Choices, Layout, PlannedDevice
from mlsched.serving.planning.placement import best_fit, fill

#: The number of repackings per model, and the bounds on the total.
STEPS_EACH, FEWEST_STEPS, MOST_STEPS = 600, 1500, 6000
#: A limit on the options weighed, for devices with many replicas. It takes a few seconds.
_MOST_EFFORT = 3_000_000
#: After this many steps per device, the search restarts from a random layout.
_STEPS_FOR_A_DEVICE = 100
#: How often groups are paired up.
_PAIRINGS = 2
#: Groups are formed among this many neighbours in the order, so the order roughly holds.
_PEERS = 32


def groups(tilts: Mapping[int, float]) -> list[list[int]]:
    """Usher's groups of up to four models, whose tilts (compute less memory) balance.

    Pairing the two ends of the sorted list makes the largest imbalance as small as it can be.
    """
    found = [[model] for model in tilts]
    for _ in range(_PAIRINGS):
        found.sort(key=lambda group: sum(tilts[model] for model in group))
        half = len(found) // 2
        middle = found[half : len(found) - half]
        found = [found[n] + found[-1 - n] for n in range(half)] + middle
    return found


def grouped(choices: Choices, order: Sequence[int]) -> Iterator[int]:
    """The models, with those of a group one after another."""
    for first in range(0, len(order), _PEERS):
        tilts = {
            o.model: (o.compute - o.memory) * choices.rates[o.model] / choices.useful(o)
            for o in (choices.cheapest[model] for model in order[first : first + _PEERS])
        }
        yield from chain(*groups(tilts))


class _Search:
    def __init__(self, start: Layout, seed: int) -> None:
        self._choices = choices = start.choices
        self.layout, self._draw = Layout(choices), random.Random(seed)
        self._swap(0, start.devices)
        self._costs = {model: choices.unit_cost(o) for model, o in choices.cheapest.items()}
        self._short = start.short()

    def scramble(self) -> None:
        self._swap(0, ())
        self._open(self._worths(self._choices.servable))
        self._short = self.layout.short()

    def _open(self, worths: Mapping[int, float]) -> None:
        """Add devices while any can help, each of the kind that gives most for its price."""
        layout, draw = self.layout, self._draw
        while any(map(layout.need, worths)):
            offers = [
                (worth / self._choices.weight(kind) * (1 + 0.3 * draw.random()), device)
                for kind, left in enumerate(layout.left)
                if left
                for worth, device in [fill(layout, PlannedDevice(kind, ()), worths, draw)]
                if worth
            ]
            if not offers:
                return
            layout.add_copies(max(offers, key=lambda offer: offer[0])[1])

    def _looseness(self, devices: Sequence[PlannedDevice]) -> float:
        """A tie-breaker: lower if replicas are smaller, or if some device is nearly empty."""
        return sum(
            self._choices.weight(device.kind) * math.sqrt(max(0, 200 - sum(device.free)))
            for device in devices
        )

    def _worths(self, models: Sequence[int]) -> dict[int, float]:
        """A randomised worth for each model's requests: normally their cost. While some go unserved
        it may be 1, or favour the models with the lowest rates."""
        draw, rates = self._draw, self._choices.rates
        worths = self._costs
        if self._short and (chance := draw.random()) < 0.7:
            first = chance < 0.2 and self._choices.problem.goal == "cost"
            worths = {m: 1 / rates[m] if first else 1.0 for m in models}
        spread = draw.choice((0.05, 0.2, 0.5))
        return {model: worths[model] * draw.lognormvariate(0, spread) for model in models}

    def _lift(self) -> list[PlannedDevice]:
        """Remove and return a few random devices. The first is the emptiest of a sample."""
        layout, draw = self.layout, self._draw
        some = draw.choices(range(len(layout.devices)), k=draw.randint(1, 6))
        lifted = [layout.remove(max(some, key=lambda at: min(layout.devices[at].free)))]
        for _ in range(min(len(layout.devices), draw.randint(0, 3))):
            lifted.append(layout.remove(draw.randrange(len(layout.devices))))
        return lifted

    def step(self) -> None:
        """Repack a few devices, and keep the result unless it is worse."""
        layout, draw = self.layout, self._draw
        old = self._lift()
        others, keeps = len(layout.devices), draw.choice((0, 0.5, 0.8))
        models = {replica.model for device in old for replica in device.replicas}
        models.update(draw.sample(self._short, min(4, len(self._short))))
        worths = self._worths(sorted(models))
        # All but the first may keep some of their replicas.
        for device in old[1:] if keeps else ():
            kept = tuple(replica for replica in device.replicas if draw.random() < keeps)
            layout.add(layout.without_spares(PlannedDevice(device.kind, kept)))
        for position in reversed(range(others, len(layout.devices))):
            device = fill(layout, layout.devices[position], worths, draw)[1]
            layout.remove(position)
            if device.replicas:
                layout.add(device)
        self._open(worths)
        new, failing = layout.devices[others:], layout.failing(models)
        self._swap(others, old)
        before = *layout.failing(models), layout.cost(old), self._looseness(old)
        if (*failing, layout.cost(new), self._looseness(new)) <= before:
            self._swap(others, new)
            if failing != before[:2] or failing[1]:
                self._short = [m for m in sorted({*self._short, *models}) if layout.need(m)]

    def _swap(self, others: int, devices: Sequence[PlannedDevice]) -> None:
        while len(self.layout.devices) > others:
            self.layout.remove(-1)
        for device in devices:
            self.layout.add(device)


def search(choices: Choices, others: Iterable[Layout]) -> Layout:
    """The best layout found, which is never worse than any of `others`."""
    starts = [best_fit(choices, grouped(choices, order), 1) for order in choices.orders()]
    best = start = min(*starts, *others, key=Layout.score)
    steps = budget = min(MOST_STEPS, max(FEWEST_STEPS, STEPS_EACH * len(choices.servable)))
    effort = _MOST_EFFORT
    while steps > 0 and effort > 0 and start.devices:
        attempt = _Search(start, seed=steps)
        if steps < budget:
            attempt.scramble()
        for _ in range(taken := min(steps, _STEPS_FOR_A_DEVICE * len(start.devices))):
            if attempt.layout.effort < effort:
                attempt.step()
        best = min(best, attempt.layout, key=Layout.score)
        steps, effort = steps - taken, effort - attempt.layout.effort
    return best
