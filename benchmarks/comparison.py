"""MLFS's comparison and ablations, simulated on the `mlfs` workload. Prints Markdown tables."""

import argparse
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from msgspec.structs import replace

from mlsched.registry import POLICIES
from mlsched.sim.engine import simulate
from mlsched.sim.setup import prepare
from mlsched.sim.workloads import mlfs

LOADS = (155, 310, 620, 1240, 1860)
SEEDS = range(5)
#: The paper decides once a minute. The cost of a start is Pollux's.
ROUND_SECONDS, RESTART_SECONDS = 60, 30
URGENT = 8
#: The others differ only in how they size elastic jobs, or have a benchmark of their own.
COMPARED = [
    name
    for name, policy in POLICIES.items()
    if name == "auto" or not (policy.sizes or POLICIES[name].model_kind)
]


class Variant(NamedTuple):
    policy: str
    load_control: bool = False
    settings: tuple[tuple[str, object], ...] = ()
    ignores_urgency: bool = False


ABLATIONS: dict[str, dict[str, Any]] = {
    "As it is": {},
    "With load control": {"load_control": True},
    "No migration": {"settings": (("migration", False),)},
    "No traffic in placement": {"settings": (("traffic_weight", 0.0),)},
    "No urgency": {"ignores_urgency": True},
    "No deadline term": {"settings": (("deadline_weight", 0.0),)},
}
Summary = dict[str, Any]


def run(variant: Variant, jobs: int, seed: int, profiles: Path | None) -> Summary:
    trace = mlfs.generate(jobs, seed, profiles)
    urgent = {job.name for job in trace.jobs if job.spec.urgency >= URGENT}
    if variant.ignores_urgency:
        trace.jobs = [job._replace(spec=replace(job.spec, urgency=5)) for job in trace.jobs]
    setup = prepare(
        trace,
        trace.machines,
        variant.policy,
        settings=dict(variant.settings),
        round_seconds=ROUND_SECONDS,
        restart_seconds=RESTART_SECONDS,
        load_control=variant.load_control,
    )
    result = simulate(setup)
    on_time = fmean(bool(job.deadline_met) for job in result.jobs if job.name in urgent)
    return result.summary() | {"urgent_on_time": on_time}


def print_table(header: Sequence[object], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def compare(mean: Callable[[Variant, int], Summary], policies: list[str], loads: list[int]) -> None:
    for load_control in (False, True):
        print("With load control\n" if load_control else "The same work\n")
        rows = []
        for policy in policies:
            means = [mean(Variant(policy, load_control), load) for load in loads]
            last = means[-1]
            rows.append(
                [
                    f"`{policy}`",
                    *(f"{m['avg_jct'] / 3600:.2f}, {m['deadline_ratio']:.1%}" for m in means),
                    f"{last['accuracy_ratio']:.1%}",
                    f"{last['avg_accuracy']:.4f}",
                    f"{last['bandwidth_gb'] / 1e6:.1f}",
                    f"{last['decision_ms']:.2f}",
                ]
            )
        print_table(["Policy", *loads, "Accurate", "Accuracy", "Traffic, PB", "Round, ms"], rows)


def ablate(mean: Callable[[Variant, int], Summary], policies: list[str], load: int) -> None:
    rows = []
    for policy in (each for each in ("mlf-h", "auto") if each in policies):
        for name, change in ABLATIONS.items():
            if policy == "mlf-h" or "traffic" not in name:
                m = mean(Variant(policy, **change), load)
                ratios = (f"{m[key]:.1%}" for key in ("deadline_ratio", "urgent_on_time"))
                traffic = f"{m['bandwidth_gb'] / 1e6:.1f}"
                rows.append([f"`{policy}`", name, f"{m['avg_jct'] / 3600:.1f}", *ratios, traffic])
    print_table(["Policy", "Variant", "JCT, h", "On time", "Urgent on time", "Traffic, PB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profiles", type=Path, help="Pollux's curves in place of the examples'")
    parser.add_argument("--policies", nargs="+", default=COMPARED)
    parser.add_argument("--loads", nargs="+", type=int, default=list(LOADS))
    parser.add_argument("--no-ablations", action="store_true")
    options = parser.parse_args()
    known: dict[tuple[Variant, int], Summary] = {}
    with ProcessPoolExecutor() as pool:

        def mean(variant: Variant, load: int) -> Summary:
            if (variant, load) not in known:
                pending = [pool.submit(run, variant, load, s, options.profiles) for s in SEEDS]
                runs = [each.result() for each in pending]
                numbers = (key for key, value in runs[0].items() if isinstance(value, int | float))
                known[variant, load] = {key: fmean(each[key] for each in runs) for key in numbers}
            return known[variant, load]

        compare(mean, options.policies, options.loads)
        if not options.no_ablations:
            ablate(mean, options.policies, options.loads[-1])


if __name__ == "__main__":
    main()
