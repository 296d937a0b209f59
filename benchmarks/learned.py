"""The learned policies against their rivals, on seeds that no training uses. Prints Markdown.

DL2's measured speeds are found through MLSCHED_REFERENCE_DATA.
"""

import argparse
import os
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from comparison import print_table

from mlsched.learn import weights
from mlsched.learn.policies.agent import Agent, Choice
from mlsched.learn.policies.base import with_agent
from mlsched.learn.policies.sizing_state import SizingState
from mlsched.model.spec import Shape
from mlsched.sim.engine import simulate
from mlsched.sim.machines import choose_machines
from mlsched.sim.setup import prepare
from mlsched.sim.trace import Trace, packed
from mlsched.sim.workloads import dl2, mlfs

SEEDS = range(10)
#: Student's t for 95% and nine degrees of freedom.
T = 2.262
IMITATION, BOUND = "imitation", "bound"


class Case(NamedTuple):
    kind: str
    cluster: str
    jobs: int
    rivals: tuple[str, ...]
    others: tuple[str, ...] = ()
    measured: bool = False


SIZERS = ("drf", "tetris", "optimus")
CASES = {
    "mlfs": Case("mlf-rl", "20x4", 620, ("mlf-h",), (IMITATION, "mlfs", "auto")),
    "mlfs-large": Case("mlf-rl", "80x4", 2480, ("mlf-h",)),
    **{
        name + "-measured" * measured: case._replace(measured=measured)
        for name, case in {
            "testbed": Case("dl2", "13x2", 30, SIZERS, (IMITATION, "auto")),
            "testbed-large": Case("dl2", "52x2", 120, SIZERS),
            "dl2": Case("dl2", "500x2", 200, SIZERS, (IMITATION, "auto", BOUND)),
        }.items()
        for measured in (False, True)
    },
}


class Counted(Agent):
    def __init__(self, model: Agent) -> None:
        self._model, self.actions = model, 0

    def choose(self, choice: Choice) -> int:
        self.actions += 1
        return self._model.choose(choice)

    def allocate(self, state: SizingState) -> None:
        before = sum(map(len, state.paths))
        self._model.allocate(state)
        self.actions += 1 + sum(map(len, state.paths)) - before


def bound(trace: Trace) -> float:
    """The mean JCT if each job ran from its arrival at its fastest size, on the best nodes."""
    shapes = [Shape(w, s) for w in range(1, 17) for s in range(1, 17)]
    fastest = {}
    for job in {job.spec.family: job for job in trace.jobs}.values():
        layouts = (
            (s, packed(job.spec.shaped(s), n)) for s in shapes for n in (2, 4 - 2 * job.spec.gpus)
        )
        fastest[job.spec.family] = min(
            sum(job.work.step_time(*each).epoch_seconds) for each in layouts
        )
    return fmean(fastest[job.spec.family] for job in trace.jobs)


def run(case: Case, policy: str, seed: int, imitation: Agent | None) -> dict[str, Any]:
    profiles = Path(os.environ["MLSCHED_REFERENCE_DATA"], "dl2") if case.measured else None
    trace = (dl2 if case.kind == "dl2" else mlfs).generate(case.jobs, seed, profiles)
    if policy == BOUND:
        return {"avg_jct": bound(trace)}
    model = imitation if policy == IMITATION else None
    name = case.kind if model else policy
    agent = Counted(model or weights.shipped(case.kind))
    result = simulate(
        prepare(trace, choose_machines(trace, case.cluster), name, instance=with_agent(name, agent))
    )
    return result.summary() | {"action_ms": agent.actions and sum(result.pass_ms) / agent.actions}


def imitate(kind: str) -> Agent:
    """What `policy train` starts reinforcement from."""
    from mlsched.learn.episodes import EpisodeSource
    from mlsched.learn.training import Training, usual_teacher

    data = os.environ.get("MLSCHED_REFERENCE_DATA")
    source = (
        EpisodeSource("dl2", profiles=Path(data, "dl2") if data else None)
        if kind == "dl2"
        else EpisodeSource("mlfs")
    )
    with closing(Training(kind, source, usual_teacher(kind), 0)) as training:
        training.run()
    return training.first


def row(policy: str, runs: list[dict[str, Any]], best: list[dict[str, Any]]) -> list[str]:
    changes = [one["avg_jct"] / other["avg_jct"] - 1 for one, other in zip(runs, best, strict=True)]
    means = {
        key: fmean(r.get(key) or 0 for r in runs)
        for key in ("avg_jct", "deadline_ratio", "action_ms")
    }
    return [
        policy.title() if policy in (IMITATION, BOUND) else f"`{policy}`",
        f"{means['avg_jct'] / 3600:.2f}",
        f"{fmean(changes):+.1%} ± {T * stdev(changes) / len(changes) ** 0.5:.1%}",
        f"{means['deadline_ratio']:.1%}" if means["deadline_ratio"] else "",
        f"{means['action_ms']:.2f}" if means["action_ms"] else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}")
    imitations: dict[str, Agent] = {}
    for name in parser.parse_args().cases:
        case, began = CASES[name], time.monotonic()
        if case.measured and not os.environ.get("MLSCHED_REFERENCE_DATA"):
            print(f"{name} is skipped: MLSCHED_REFERENCE_DATA is not set\n")
            continue
        if IMITATION in case.others and case.kind not in imitations:
            imitations[case.kind] = imitate(case.kind)
        with ProcessPoolExecutor() as pool:
            pending = {
                policy: [
                    pool.submit(run, case, policy, s, imitations.get(case.kind)) for s in SEEDS
                ]
                for policy in (*case.rivals, case.kind, *case.others)
            }
            runs = {policy: [each.result() for each in seeds] for policy, seeds in pending.items()}
        best = min(case.rivals, key=lambda rival: fmean(r["avg_jct"] for r in runs[rival]))
        print(f"{name}: {case.jobs} jobs on {case.cluster}, in {time.monotonic() - began:.0f} s\n")
        header = ["Policy", "JCT, h", f"Against `{best}`", "On time", "ms an action"]
        print_table(header, [row(policy, each, runs[best]) for policy, each in runs.items()])


if __name__ == "__main__":
    main()
