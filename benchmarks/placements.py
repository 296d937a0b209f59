"""`ce`, `cs` and `sns` on the `uberun` workload, simulated. Prints Markdown."""

import argparse
from statistics import fmean, geometric_mean
from typing import NamedTuple

from comparison import print_table

from mlsched.sim.engine import simulate
from mlsched.sim.setup import prepare
from mlsched.sim.trace import Trace
from mlsched.sim.workloads import uberun


class Case(NamedTuple):
    hungry: float | None = None
    hunger: float = 1.0
    policy: str = "auto"
    profiled: bool = True
    jobs: int | None = None


CASES = {
    "The authors' mix": Case(),
    "100 jobs": Case(jobs=100),
    "Under `fifo`": Case(policy="fifo"),
    "No program profiled yet": Case(profiled=False),
    **{f"{share:.0%} hungry": Case(hungry=share) for share in (0.0, 0.25, 0.75, 1.0)},
    **{f"{hunger:g} times the hunger": Case(hunger=hunger) for hunger in (0.25, 0.5, 2.0)},
}


def measure(traces: list[Trace], policy: str, placement: str) -> tuple[list[float], float]:
    runs = [simulate(prepare(t, t.machines, policy, placement)).summary() for t in traces]
    return [run["throughput"] for run in runs], fmean(run["below_tolerance"] for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=len(CASES))
    options, rows = parser.parse_args(), []
    for name, (share, hunger, policy, warm, jobs) in list(CASES.items())[: options.cases]:
        seeds = range(options.first_seed, options.first_seed + 20)
        traces = [uberun.generate(jobs, seed, share, hunger) for seed in seeds]
        for trace in traces:
            trace.earlier = trace.earlier if warm else []
        (ce, _), (cs, cs_slow), (sns, slow) = (
            measure(traces, policy, placement) for placement in ("ce", "cs", "sns")
        )
        gains = [f"{geometric_mean(each) / geometric_mean(ce) - 1:+.1%}" for each in (cs, sns)]
        wins = sum(ours > max(others) for ours, *others in zip(sns, ce, cs, strict=True))
        rows.append([name, *gains, str(wins), f"{cs_slow:.1%}", f"{slow:.1%}"])
    header = ["Case", "`cs`", "`sns`", "Seeds that `sns` wins", "Too slow, `cs`", "Too slow, `sns`"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
