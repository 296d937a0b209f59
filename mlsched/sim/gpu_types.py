"""A job's true speed on each type of GPU: measured where its trace has it, and else a guess."""

import math
from collections.abc import Collection, Sequence
from functools import lru_cache, partial

from mlsched.model import cards
from mlsched.model.spec import Shape
from mlsched.sim.trace import Machine, StepTime, StepTimeOf, Trace, Work


def same_type(wanted: str, known: Collection[str]) -> str | None:
    """The known name that means the same type, as `T4` and `Tesla T4` do."""
    alike = (name for name in known if cards.matches(wanted, name) or cards.matches(name, wanted))
    return wanted if wanted in known else next(alike, None)


@lru_cache(1024)
def _nearest(gpu_type: str, measured: tuple[str, ...]) -> tuple[str, float]:
    """The measured type to go by, and how many times as fast this one is taken to be."""
    if name := same_type(gpu_type, measured):
        return name, 1.0
    card, others = cards.look_up(gpu_type), {name: cards.look_up(name) for name in measured}
    ratios = {name: card.power / other.power for name, other in others.items() if other.gib}
    if not (card.gib and ratios):
        return measured[0], 1.0
    return min(ratios.items(), key=lambda each: abs(math.log(each[1])))


def faster(step_time: StepTimeOf, times: float, shape: Shape, nodes: Sequence[str]) -> StepTime:
    found = step_time(shape, nodes)
    return found._replace(
        epoch_seconds=[seconds / times for seconds in found.epoch_seconds],
        iteration_seconds=found.iteration_seconds and found.iteration_seconds / times,
    )


def step_time_on(work: Work, gpu_type: str) -> StepTimeOf:
    if not (work.by_gpu_type and gpu_type):
        return work.step_time
    name, times = _nearest(gpu_type, tuple(work.by_gpu_type))
    return work.by_gpu_type[name] if times == 1 else partial(faster, work.by_gpu_type[name], times)


def names(machines: Sequence[Machine]) -> list[str]:
    kinds = dict.fromkeys(machine.cards for machine in machines)
    return list(dict.fromkeys(name for kind in kinds for name, _ in kind))


def assumptions(trace: Trace, machines: Sequence[Machine]) -> list[str]:
    """What the simulation takes for granted about these machines' types."""
    if not (types := names(machines)):
        asks = any(job.spec.gpu_types for job in trace.jobs)
        return ["the cluster's GPUs have no types, so the jobs' wishes are ignored"] * asks
    measured = [tuple(job.work.by_gpu_type) for job in trace.jobs if job.work.by_gpu_type]
    if not measured:
        return ["the trace has no speeds by type, so all GPUs are equally fast"] * (len(types) > 1)
    notes = []
    for name in types:
        if lacking := [each for each in measured if not same_type(name, each)]:
            other, times = _nearest(name, lacking[0])
            notes.append(
                f"{len(lacking)} of the jobs have no measured speed on {name}, so it is guessed "
                f"from the card, such as {times:.2g} times the speed on {other}"
            )
    return notes
