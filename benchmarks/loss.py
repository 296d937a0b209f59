"""What reading the loss does for `auto`, on the `mlfs` workload. Prints Markdown."""

from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from statistics import fmean, stdev
from unittest.mock import patch

from comparison import RESTART_SECONDS, ROUND_SECONDS, print_table

from mlsched.scheduling.policies import terms
from mlsched.sim.engine import simulate
from mlsched.sim.setup import prepare
from mlsched.sim.trace import set_preemptible
from mlsched.sim.workloads import mlfs

JOBS, SEEDS = 620, range(5)
#: Student's t for 95% and four degrees of freedom.
T = 2.776
#: Whether jobs are preemptible, whether priorities see the loss, and whether stop rules apply.
#: Each case is compared with the last one before it that sees no loss.
CASES = {
    "Default jobs, loss unread": (False, False, False),
    "Loss in the priority": (False, True, False),
    "And stop rules": (False, True, True),
    "Preemptible jobs, loss unread": (True, False, False),
    "Loss in the priority of those": (True, True, False),
    "And stop rules for those": (True, True, True),
}


def run(case: tuple[bool, bool, bool], seed: int) -> tuple[float, ...]:
    is_preemptible, reads_loss, stops = case
    set_preemptible(trace := mlfs.generate(JOBS, seed, None), is_preemptible)
    setup = prepare(
        trace,
        trace.machines,
        "auto",
        round_seconds=ROUND_SECONDS,
        restart_seconds=RESTART_SECONDS,
        load_control=stops,
    )
    with nullcontext() if reads_loss else patch.object(terms, "gain", lambda _: terms.UNKNOWN_GAIN):
        jobs = simulate(setup).jobs
    return (
        fmean(job.jct for job in jobs) / 3600,
        # A job that is stopped too early is counted until its end, and in the last column.
        fmean(job.usable_seconds or job.jct for job in jobs) / 3600,
        sum(job.flat_gpu_seconds or 0 for job in jobs) / 3600,
        fmean(job.usable_seconds is not None for job in jobs),
    )


def main() -> None:
    rows = []
    with ProcessPoolExecutor() as pool:
        pending = {name: [pool.submit(run, c, s) for s in SEEDS] for name, c in CASES.items()}
        for name, (_, reads_loss, _) in CASES.items():
            *columns, usable = zip(*(each.result() for each in pending[name]), strict=True)
            cells = [f"{fmean(column):,.{1 if fmean(column) < 1000 else 0}f}" for column in columns]
            if not reads_loss:
                unread = columns
            for index, pair in enumerate(zip(columns, unread, strict=True)) if reads_loss else ():
                changes = [ours / theirs - 1 for ours, theirs in zip(*pair, strict=True)]
                cells[index] += (
                    f" ({fmean(changes):+.0%} ± {T * stdev(changes) / len(SEEDS) ** 0.5:.0%})"
                )
            rows.append([name, *cells, f"{fmean(usable):.0%}"])
    header = ["", "JCT, h", "To a usable model, h", "GPU hours after that", "Usable"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
