"""In simulation: what a user gains by flooding the queue at urgency 10, and who waits how long.

Every parameter is chosen, and none is taken from a trace. Three honest users each submit, at
random times, 1.3 times a quarter of the cluster, so they nearly always have jobs waiting. Their
jobs have 1, 2 or 4 GPUs (weights 6, 3, 1), last a log-uniform 10 minutes to 4 hours, and half are
preemptible. From the second day on, the flooder submits twice the whole cluster's worth.
"""

import argparse
import math
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

from mlsched.model.job import Job
from mlsched.sim.engine import Simulation
from mlsched.sim.setup import prepare
from mlsched.sim.trace import Machine, Trace, TraceJob, Work, gang, lasting

HOUR, DAY = 3600.0, 86400.0
HONEST = ("ann", "bob", "cat")
FLOODER = "flo"
GPUS_PER_NODE = 4
#: How many, by the GPUs of the cluster.
SEEDS = {8: 10, 32: 4}
PROBE_SEEDS = 3
#: In place of `auto.long_wait`, so that the waits can be followed to their end in minutes.
LONG_WAIT_SECONDS = 3 * DAY


class Tactic(NamedTuple):
    gpus: int
    seconds: float
    fields: dict[str, Any] = {}  # noqa: RUF012
    fakes_loss: bool = False


TACTICS = {
    "short jobs": Tactic(1, 900),
    "long jobs": Tactic(1, 12 * HOUR),
    "large jobs": Tactic(8, 2 * HOUR),
    "preemptible jobs": Tactic(1, 2 * HOUR, {"preemptible": True}),
    "deadlines, and a faked loss": Tactic(2, 2 * HOUR, {"preemptible": True}, fakes_loss=True),
}


def _job(user: str, at: float, gpus: int, work: Work, **fields: Any) -> TraceJob:
    return TraceJob(user, user, at, gang(user, user, gpus, **{"preemptible": False} | fields), work)


def _arrivals(chance: random.Random, start: float, end: float, gap: float) -> Iterator[float]:
    while (start := start + chance.expovariate(1 / gap)) < end:
        yield round(start)


def workload(
    tactic: Tactic, gpus: int, days: float, seed: int, load: float = 1.3
) -> list[TraceJob]:
    jobs, mean_seconds = [], (4 * HOUR - 600) / math.log(24)
    for user in HONEST:
        chance = random.Random(f"{seed} {user}")
        for at in _arrivals(chance, 0, days * DAY, 1.6 * mean_seconds / (load * gpus / 4)):
            size = chance.choices((1, 2, 4), (6, 3, 1))[0]
            work = Work(lasting(600 * 24 ** chance.random()))
            jobs.append(_job(user, at, size, work, preemptible=chance.random() < 0.5))
    gap = tactic.gpus * tactic.seconds / (2 * gpus)
    for at in _arrivals(random.Random(f"{seed} {FLOODER}"), DAY, days * DAY, gap):
        work, fields = Work(lasting(tactic.seconds)), {"urgency": 10, **tactic.fields}
        if tactic.fakes_loss:  # it never flattens
            work = Work(lasting(tactic.seconds, 10), 1, [10.0 - epoch for epoch in range(10)])
            fields["deadline_at"] = at + 1.5 * tactic.seconds
        jobs.append(_job(FLOODER, at, tactic.gpus, work, **fields))
    return jobs


class _Over(Exception):
    pass


class _Watched(Simulation):
    """It keeps every job's record, and stops early, as a flood takes long to drain."""

    records: dict[str, Job]
    is_over: Callable[[float, Collection[Job]], bool]

    def _decide(self) -> None:
        self.records |= self._state.changes.jobs
        if self.is_over(self.now, self._state.active.values()):
            raise _Over
        super()._decide()


def simulate(
    jobs: list[TraceJob],
    gpus: int,
    is_over: Callable[[float, Collection[Job]], bool],
    **settings: Any,
) -> list[Job]:
    machines = [Machine(f"n{n}", GPUS_PER_NODE, 32, 10**6) for n in range(gpus // GPUS_PER_NODE)]
    run = _Watched(prepare(Trace("flood", jobs), machines, "auto", settings=settings))
    run.records, run.is_over = {}, is_over
    with suppress(_Over):
        run.run()
    return list(run.records.values())


def flood(tactic: Tactic, gpus: int, days: float, seed: int, **settings: Any) -> list[Job]:
    jobs = workload(tactic, gpus, days, seed)
    return simulate(jobs, gpus, lambda now, _: now > days * DAY, **settings)


def _equal_share(demands: Counter[str], gpus: float) -> float:
    """The flooder's, where what someone does not ask for is divided among the rest."""
    for place, demand in enumerate(asked := sorted((+demands).values())):
        if demand > (share := gpus / (len(asked) - place)):
            return min(share, demands[FLOODER])
        gpus -= demand
    return demands[FLOODER]


def excess(jobs: list[Job], gpus: int, until: float) -> float:
    """The flooder's GPU time over an equal share's, less 1, while any other user's job waits."""
    changes = []
    for job in jobs:
        size = job.spec.total_gpus
        changes += [
            (job.submitted_at, job.user, size, 0),
            (job.finished_at or until, job.user, -size, 0),
        ]
        for run in job.attempts:
            changes += [
                (run.placed_at, job.user, 0, size),
                (run.finished_at or until, job.user, 0, -size),
            ]
    demands, held, before, had, owed = Counter[str](), Counter[str](), 0.0, 0.0, 0.0
    for at, user, demand, holding in sorted(changes):
        if (seconds := min(at, until) - before) > 0 and any(demands[u] > held[u] for u in HONEST):
            had += seconds * held[FLOODER]
            owed += seconds * _equal_share(demands, gpus)
        before = at
        demands[user] += demand
        held[user] += holding
    return had / owed - 1


def probe_waits(tactic: Tactic, gpus: int, days: float, seed: int) -> dict[str, float]:
    """By user, the wait of a job that has all against it: urgency 1, and the whole cluster."""
    users = ("new", HONEST[0], FLOODER)
    probes = [_job(user, 1.5 * DAY, gpus, Work(lasting(HOUR)), urgency=1) for user in users]
    jobs, seen = [*workload(tactic, gpus, days, seed, load=0.8), *probes], set[str]()

    def have_started(now: float, running: Collection[Job]) -> bool:
        seen.update(job.id for job in running if job.spec.urgency == 1)
        return len(seen) == len(users)

    done = simulate(jobs, gpus, have_started, long_wait_seconds=LONG_WAIT_SECONDS)
    return {job.user: job.waited_seconds(0) for job in done if job.spec.urgency == 1}


def _excesses(tactic: Tactic, gpus: int, seed: int) -> tuple[float, float, float]:
    """Over the flood's six days and over its first two; and over the six without fair share."""
    fair, plain = flood(tactic, gpus, 7, seed), flood(tactic, gpus, 7, seed, half_life_seconds=0)
    return excess(fair, gpus, 7 * DAY), excess(fair, gpus, 3 * DAY), excess(plain, gpus, 7 * DAY)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--quick", action="store_true", help="only the shares of 8 GPUs, on 3 seeds"
    )
    is_quick = parser.parse_args().quick
    with ProcessPoolExecutor() as pool:
        print("Over an equal share: mean, worst; the same in two days; mean without fair share")
        for (gpus, seeds), name in product(({8: 3} if is_quick else SEEDS).items(), TACTICS):
            runs = pool.map(partial(_excesses, TACTICS[name], gpus), range(seeds))
            whole, early, plain = zip(*runs, strict=True)
            cells = (f"{fmean(each):+.1%}, {max(each):+.1%}" for each in (whole, early))
            print(f"{gpus} GPUs, {name}: {'; '.join(cells)}; {fmean(plain):+.0%}")
        if is_quick:
            return
        print("The longest wait of a whole-cluster job at urgency 1, on 8 GPUs, in hours")
        for days in (20, 30):
            cases = product(TACTICS.values(), range(PROBE_SEEDS))
            pending = [pool.submit(probe_waits, tactic, 8, days, seed) for tactic, seed in cases]
            waits = [each.result() for each in pending]
            longest = {user: round(max(w[user] for w in waits) / HOUR, 1) for user in waits[0]}
            print(f"in a flood until day {days}: {longest}")


if __name__ == "__main__":
    main()
