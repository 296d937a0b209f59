"""Judge `--stop converged` on real curves, beside patience, MLFS's own rules and an oracle.

A run counts as unharmed if its best value until the stop is within 1% of its best of all.
Pollux's curves are found through MLSCHED_REFERENCE_DATA.
"""

import argparse
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import permutations
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

from mlsched.model.events import Sample
from mlsched.model.family import Family
from mlsched.model.job import Attempt, Job, Reason, State
from mlsched.model.spec import JobSpec
from mlsched.scheduling.predict import jumps, stopping
from mlsched.scheduling.predict.progress import absorb
from mlsched.sim.workloads.curves import example_runs, measured_curves


class Curve(NamedTuple):
    values: Sequence[float]
    mode: Literal["min", "max"]

    @property
    def losses(self) -> list[float]:
        return [value if self.mode == "min" else -value for value in self.values]


def replay(
    curve: Curve, rule: str, family: Family, declared: bool = True, target: float | None = None
) -> tuple[int, Reason | None, Job]:
    """The epochs that it runs under the scheduler's own rule."""
    steps = len(curve.values) if declared else None
    spec = JobSpec(("x",), "x", "x", "/", steps=steps, mode=curve.mode, target=target)
    job = Job("x-1", "x", 1, spec, 0.0, State.RUNNING, attempts=[Attempt(0.0, [])])
    for epoch, value in enumerate(curve.values, 1):
        absorb(job, job.attempts[0], samples := [Sample(epoch, epoch, None, value)])
        if reason := stopping.verdict(rule, job, samples, family):
            break
    return epoch, reason, job


def history_of(curve: Curve) -> Family:
    job = replay(curve, "never", Family())[2]
    return Family(jumps=(jumps.last_jump(job.spec, job.progress),))


def oracle(curve: Curve) -> int:
    best = min(curve.losses)
    return next(n for n, loss in enumerate(curve.losses, 1) if loss <= best + 0.01 * abs(best))


def patience(curve: Curve, epochs: int = 10) -> int:
    losses = curve.losses
    tired = (n for n in range(1, len(losses)) if n - 1 - losses.index(min(losses[:n])) >= epochs)
    return next(tired, len(losses))


def literal_mlfs(curve: Curve) -> int:
    """After the first rise, watch 37% of the rest and take the next best; or 6 rises in a row."""
    losses, watch_until, rises = curve.losses, None, 0
    for epoch in range(1, len(losses)):
        rises = rises + 1 if losses[epoch] > losses[epoch - 1] else 0
        if rises and watch_until is None:
            watch_until = epoch + 0.37 * (len(losses) - epoch)
        if rises > 5 or (
            watch_until and epoch > watch_until and losses[epoch] < min(losses[:epoch])
        ):
            return epoch + 1
    return len(losses)


def score(curves: list[Curve], stops: list[int]) -> str:
    pairs = list(zip(curves, stops, strict=True))
    saved = fmean(1 - stop / len(curve.values) for curve, stop in pairs)
    return f"{saved:.0%}, {fmean(stop >= oracle(curve) for curve, stop in pairs):.0%}"


def each(rule: Callable[[Curve], int]) -> Callable[[list[Curve]], list[int]]:
    return lambda curves: [rule(curve) for curve in curves]


def after_the_one_before(curves: list[Curve]) -> list[int]:
    return [replay(c, "converged", history_of(curves[n - 1]))[0] for n, c in enumerate(curves)]


RULES = {
    "Oracle": each(oracle),
    "`converged`": after_the_one_before,
    "No history": each(lambda curve: replay(curve, "converged", Family())[0]),
    "No history or `--steps`": each(lambda c: replay(c, "converged", Family(), False)[0]),
    "Patience 10": each(patience),
    "Patience 20": each(lambda curve: patience(curve, 20)),
    "MLFS, literally": each(literal_mlfs),
}


def load(examples: Path | None) -> dict[str, dict[str, list[Curve]]]:
    groups: dict[str, dict[str, list[Curve]]] = defaultdict(lambda: defaultdict(list))
    for run in example_runs(examples.read_text() if examples else None):
        groups["examples, accuracy"][str(run["family"])].append(Curve(run["val_acc"], "max"))
        groups["examples, validation loss"][str(run["family"])].append(
            Curve(run["val_loss"], "min")
        )
    if data := os.environ.get("MLSCHED_REFERENCE_DATA"):
        for name, runs in measured_curves(Path(data, "pollux")).items():
            groups["Pollux"][name] = [
                Curve(r.metric, "min" if r.mode == "min" else "max") for r in runs
            ]
    return groups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=Path, help="other curves from record_curves.py")
    groups = load(parser.parse_args().examples)
    print("| Curves | Runs |", " | ".join(RULES), "|\n|" + "---|" * (len(RULES) + 2))
    for group, families in groups.items():
        stops = {
            name: [rule(curves) for rule in RULES.values()] for name, curves in families.items()
        }
        for name, curves in families.items():
            print(f"| {name} | {len(curves)} |", *(f"{score(curves, s)} |" for s in stops[name]))
        together = [curve for curves in families.values() for curve in curves]
        joined = ([s for name in families for s in stops[name][n]] for n in range(len(RULES)))
        print(f"| **{group}** | {len(together)} |", *(f"{score(together, s)} |" for s in joined))
    every = [
        curve for families in groups.values() for curves in families.values() for curve in curves
    ]
    reached = [(min if c.mode == "min" else max)(c.values) for c in every]
    for label, shift in ("its own best", 0.0), ("20% beyond its best", 0.2):
        targets = [
            t + shift * abs(t) * (-1 if c.mode == "min" else 1)
            for c, t in zip(every, reached, strict=True)
        ]
        ends = [
            replay(c, "target", history_of(c), target=t)[1]
            for c, t in zip(every, targets, strict=True)
        ]
        print(
            f"target at {label}: {ends.count(Reason.TARGET_UNREACHABLE)} of {len(every)} given up"
        )
    if imagenet := groups["Pollux"].get("imagenet"):
        for declared in (True, False):
            pairs = permutations(imagenet, 2)
            first = min(replay(c, "converged", history_of(old), declared)[0] for c, old in pairs)
            alone = [replay(c, "converged", Family(), declared)[0] for c in imagenet]
            print(
                f"ImageNet, --steps {declared}: earliest stop {first} with history; {alone} without"
            )


if __name__ == "__main__":
    main()
