"""Judge the stop rules on real curves, through `mlsched replay`, beside their peers.

Each task is judged by networks that were fitted without its source. The curves are found through
MLSCHED_REFERENCE_DATA.
"""

import argparse
import csv
import os
import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from replays import Logs, losses, networks, of_a_sweep, of_runs, oracle
from sweep_orders import play

from mlsched.learn.forecasts import real
from mlsched.learn.forecasts.examples import Player
from mlsched.learn.forecasts.generated import Recording, Values
from mlsched.learn.forecasts.real import Task
from mlsched.model.progress import Trace
from mlsched.scheduling.predict import halving, stopping, traces
from mlsched.scheduling.predict.outlook import outlook
from mlsched.scheduling.predict.plateaus import TOLERANCE
from mlsched.sim.workloads.curves import example_runs, measured_curves

Score = tuple[float, float]
#: The reference's draws, on which its peers were measured. Further ones follow them.
RUNS, SWEEPS, SWEEP_SIZE = 60, 20, 32
FURTHER_RUN_DRAWS, FURTHER_SWEEPS = range(1, 5), range(SWEEPS, SWEEPS + 80)
#: For the plot, as multiples of the rules' own risks.
RISKS = (0.25, 0.5, 1, 2)


def drawn(task: Task, seed: int, count: int) -> list[int]:
    return random.Random(seed).sample(range(len(task.runs)), min(count, len(task.runs)))


def mean(scores: Iterable[Score]) -> Score:
    saved, unharmed = np.mean(list(scores), axis=0)
    return saved, unharmed


def patience(curve: Values, epochs: int) -> int:
    tired = (n for n in range(1, len(curve)) if n - 1 - curve[:n].argmin() >= epochs)
    return next(tired, len(curve))


def by_rule(rule: Callable[[Values], int]) -> Callable[[Logs], Score]:
    def judge(logs: Logs) -> Score:
        runs = drawn(logs.task, 0, RUNS)
        return of_runs(logs.task, runs, [rule(losses(logs.task, run)) for run in runs])

    return judge


def converged(logs: Logs, seed: int = 0, risk: float = 1) -> Score:
    runs, own = drawn(logs.task, seed, RUNS), stopping.risk
    with patch.object(stopping, "risk", lambda run: risk * own(run)):
        return of_runs(logs.task, runs, logs.stops(runs, "--stop=converged"))


def alone(logs: Logs) -> Score:
    runs = drawn(logs.task, 0, RUNS)
    return of_runs(logs.task, runs, [logs.stops([run], "--stop=converged")[0] for run in runs])


def halved(logs: Logs, seeds: Iterable[int] = range(SWEEPS), risk: float = 1) -> Score:
    options = ("--stop=halving", f"--steps={len(logs.task.runs[0])}")
    sweeps = (drawn(logs.task, seed, SWEEP_SIZE) for seed in seeds)
    with patch.object(halving, "RISK", risk * halving.RISK):
        return mean(of_a_sweep(logs.task, runs, logs.stops(runs, *options)) for runs in sweeps)


def played(at_once: int, may_wait: bool = False) -> Callable[[Logs], Score]:
    def judge(logs: Logs) -> Score:
        task, sweeps = logs.task, (drawn(logs.task, s, SWEEP_SIZE) for s in range(2 * SWEEPS))
        return mean(of_a_sweep(task, runs, play(task, runs, at_once, may_wait)) for runs in sweeps)

    return judge


SINGLE: dict[str, Callable[[Logs], Score]] = {
    "Oracle": by_rule(oracle),
    "`converged`": converged,
    "Further draws": lambda logs: mean(converged(logs, seed) for seed in FURTHER_RUN_DRAWS),
    "Each run alone": alone,
    "Patience 10": by_rule(lambda curve: patience(curve, 10)),
    "Patience 20": by_rule(lambda curve: patience(curve, 20)),
}
SWEPT: dict[str, Callable[[Logs], Score]] = {
    "`halving`": halved,
    "Further draws": lambda logs: halved(logs, FURTHER_SWEEPS),
    "One at a time": played(1),
    "With suspension": played(1, may_wait=True),
    "4 at a time": played(4),
    "All at once": played(SWEEP_SIZE),
}


class Judge:
    def __init__(self, tasks: Iterable[Task], fitted: Path | None) -> None:
        self.logs, self._fitted = [Logs(task) for task in tasks], fitted

    def each(self, judge: Callable[[Logs], Score]) -> list[Score]:
        scores = []
        for logs in self.logs:
            with networks(self._fitted and self._fitted / f"without-{logs.task.source}"):
                scores.append(judge(logs))
        return scores

    def table(self, columns: dict[str, Callable[[Logs], Score]]) -> dict[str, Score]:
        scores = {name: self.each(judge) for name, judge in columns.items()}
        print("\n| Saved, within 1% |", " | ".join(columns), "|\n|" + "---|" * (len(columns) + 1))
        for logs, *row in zip(self.logs, *scores.values(), strict=True):
            print(f"| {logs.task.name} |", *(f"{a:.0%}, {b:.0%} |" for a, b in row))
        means = {name: mean(each) for name, each in scores.items()}
        print("| **Mean** |", *(f"{a:.1%}, {b:.1%} |" for a, b in means.values()), flush=True)
        return means


def calibration(judge: Judge) -> None:
    """At five stages of each run, beside earlier whole runs: what was forecast, and what came."""
    rows, seconds = [], []

    def collect(logs: Logs) -> Score:
        earlier: tuple[Trace, ...] = ()
        for run in drawn(logs.task, 0, RUNS):
            curve = losses(logs.task, run)
            trend = None if logs.task.metric.startswith("val_") else curve
            player = Player(Recording(curve, None, trend), has_total=True, rates="hidden")
            for share in 0.25, 0.4, 0.55, 0.7, 0.85:
                now, began = player.at(max(4, round(share * len(curve)))), time.process_time()
                ahead, gain = outlook(now, earlier), player.gain(now)
                seconds.append(time.process_time() - began)
                is_inside = ahead.gain(0.95) - 0.001 <= gain <= ahead.gain(0.05) + 0.001
                rows.append((ahead.chance(TOLERANCE), gain > TOLERANCE, is_inside))
            earlier = traces.kept((*earlier, player.at(len(curve)).trace(has_ended=True)))
        return 0, 0

    judge.each(collect)
    chances, gained, inside = np.array(rows).T
    print("\n| Forecast chance | Forecasts | Their mean | Gained over 1% |\n|---|---|---|---|")
    for low, high in (0, 0.02), (0.02, 0.1), (0.1, 0.3), (0.3, 0.7), (0.7, 0.9), (0.9, 1):
        part = (chances >= low) & (chances < high + (high == 1))
        cells = f"{part.sum()} | {chances[part].mean():.1%} | {gained[part].mean():.1%}"
        print(f"| {low:.0%} to {high:.0%} | {cells} |")
    print(f"\n{inside.mean():.1%} ended within their band of 90%, give or take 0.1% of the value")
    print(f"a forecast takes {1000 * np.median(seconds):.2f} ms of CPU time")


def other_tasks(data: Path) -> list[Task]:
    """Curves that no network has been fitted on."""
    runs: dict[tuple[str, str, str], list[Values]] = defaultdict(list)
    for run in example_runs():
        for metric, mode in ("val_acc", "max"), ("val_loss", "min"):
            runs[f"{run['family']} {metric}", metric, mode].append(np.array(run[metric]))
    for name, measured in measured_curves(data / "pollux").items():
        for each in (each for each in measured if len(each.metric) >= 10):
            runs[f"Pollux {name}", "val_metric", each.mode].append(np.array(each.metric))
    return [Task(name, "", metric, mode, each) for (name, metric, mode), each in runs.items()]


def given_up(judge: Judge) -> None:
    for label, beyond in ("its own best", 0.0), ("20% beyond its best", 0.2):
        reasons = []
        for logs in judge.logs:
            for run in range(len(logs.task.runs)):
                best = (best := losses(logs.task, run).min()) - beyond * abs(best)
                target = f"--target={best if logs.task.mode == 'min' else -best:.6e}"
                reasons.append(logs.replay([run], "--stop=target", target)[0]["reason"])
        print(
            f"target at {label}: {reasons.count('target_unreachable')} of {len(reasons)} given up"
        )


def peers_of_sweeps(path: Path) -> dict[str, Score]:
    """Optuna and syne-tune with their defaults, as measured with the data on the same sweeps."""
    scores = defaultdict(list)
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            score = 1 - float(row["steps_run"]), float(row["within_1_percent"])
            scores[row["method"]].append(score)
    return {name: mean(each) for name, each in scores.items() if "mlsched" not in name}


def plot(panels: dict[str, tuple[str, list[Score], dict[str, Score]]], path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, (title, (rule, ours, peers)) in zip(
        figure.subplots(1, 2), panels.items(), strict=True
    ):
        axes.plot([1 - near for _, near in ours], [saved for saved, _ in ours], ".-", color="C0")
        for name, (saved, near) in {rule: ours[RISKS.index(1)], **peers}.items():
            colour = "C0" if name == rule else "dimgrey"
            axes.plot(1 - near, saved, "o", color=colour)
            axes.annotate(
                name, (1 - near, saved), (6, -9), textcoords="offset points", color=colour
            )
        axes.set(title=title, xlabel="Harm: over 1% from the best", ylabel="Steps saved")
        axes.margins(0.2)
        axes.set_xlim(left=-0.01)
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
            axis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fitted", type=Path, help="the OUT of `python -m mlsched.learn.forecasts`")
    parser.add_argument("--plot", type=Path, help="where to write the plot of saving and harm")
    arguments = parser.parse_args()
    if not (data := os.environ.get("MLSCHED_REFERENCE_DATA")):
        sys.exit("set MLSCHED_REFERENCE_DATA to a folder with `curves` and `pollux`")
    tasks = real.tasks(Path(data, "curves"))
    even = [task for task in tasks if len(set(map(len, task.runs))) == 1]
    singles, sweeps = Judge(tasks, arguments.fitted), Judge(even, arguments.fitted)
    rules = singles.table(SINGLE)
    calibration(singles)
    sweeps.table(SWEPT)
    peers = peers_of_sweeps(Path(data, "curves", "reference-sweep.csv"))
    print(*(f"\n{name}: {a:.1%}, {b:.1%}" for name, (a, b) in peers.items()))
    others = Judge(other_tasks(Path(data)), None)
    others.table({name: judge for name, judge in SINGLE.items() if name != "Further draws"})
    given_up(others)
    if arguments.plot:
        ours = [mean(singles.each(partial(converged, risk=risk))) for risk in RISKS]
        swept = [mean(sweeps.each(partial(halved, risk=risk))) for risk in RISKS]
        rivals = {name: rules[name] for name in ("Oracle", "Patience 10", "Patience 20")}
        panels = {
            "One run": ("converged", ours, rivals),
            "A sweep of 32": ("halving", swept, peers),
        }
        plot(panels, arguments.plot)


if __name__ == "__main__":
    main()
