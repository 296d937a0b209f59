"""The real scheduler and Redis, with default settings, under stand-in nodes."""

import argparse
import multiprocessing
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import accumulate
from multiprocessing.sharedctypes import Synchronized
from operator import sub
from statistics import median

import psutil
import scale_load
import scale_nodes
from harness import cli, cluster, daemons
from msgspec.structs import replace
from scale_load import Submission
from scale_probe import Probe

from mlsched.errors import Unreachable
from mlsched.local import control
from mlsched.local.finding import find_url
from mlsched.local.home import Home
from mlsched.model import events
from mlsched.model.environment import Environment
from mlsched.model.job import Outcome
from mlsched.model.node import NodeSpec
from mlsched.model.settings import Settings
from mlsched.model.stats import BOUNDS_SECONDS, SchedulerStats
from mlsched.store import keys, records, requests
from mlsched.store.connection import Connection
from mlsched.store.node import NodeStore

#: Of each kind. With 10,000 running, that makes a job last 17 minutes on average.
EVENTS_PER_SECOND = 10
#: About as many as the stand-ins can make, beside the scheduler on two cores.
MOST_REPORTS_PER_SECOND = 22_000
_BLOBS = {"environment": Environment({f"VARIABLE_{i}": "x" * 50 for i in range(60)}, {}).encode()}


class Rig:
    def __init__(self, nodes: Sequence[NodeSpec], reports_per_task: "Synchronized[float]") -> None:
        self.connection = Connection(find_url(None))
        self.nodes, self.reports_per_task = nodes, reports_per_task

    def submit(self, submission: Submission) -> None:
        user, spec = submission
        spec = replace(spec, environment_blob="environment")
        requests.submit(self.connection, user, spec, _BLOBS, Settings())

    def is_read(self, stream: str) -> bool:
        return not self.connection.call("XLEN", stream)

    def stats(self) -> SchedulerStats:
        return records.stats(self.connection)

    def counts(self) -> tuple[int, int]:
        """Running and queued."""
        running = self.stats().running
        return running, self.connection.call("SCARD", keys.UNFINISHED) - running

    def steps(self) -> dict[str, float]:
        """How many reports the scheduler's record of each running job has taken in."""
        wanted = (
            NodeStore(self.connection, node.name).desired_state().wanted for node in self.nodes
        )
        job_ids = list({key.rsplit(".", 2)[0] for tasks in wanted for key in tasks})
        return {j.id: j.progress.step or 0 for j in records.load_jobs(self.connection, job_ids)}


@contextmanager
def rig(nodes: Sequence[NodeSpec], policy: str) -> Iterator[Rig]:
    with cluster("--nodes=0", f"--set=policy={policy}"):
        rate = multiprocessing.Value("d", 0.0)
        stand_ins = multiprocessing.Process(
            target=scale_nodes.run, args=(find_url(None), nodes, rate)
        )
        stand_ins.start()
        ready = Rig(nodes, rate)
        try:
            until(lambda: ready.connection.call("HLEN", keys.NODES) == len(nodes))
            yield ready
        finally:
            stand_ins.kill()
            stand_ins.join()
            control.stop(Home.find())


def until(condition: Callable[[], object], seconds: float = 300) -> None:
    give_up = time.monotonic() + seconds
    while True:
        with suppress(Unreachable):
            if condition():
                return
        if time.monotonic() > give_up:
            raise TimeoutError
        time.sleep(0.02)


def spread(seconds: Sequence[float]) -> str:
    ms = sorted(1000 * each for each in seconds)
    p99 = ms[int(0.99 * len(ms))]
    return f"p50 {median(ms):.1f} ms, p99 {p99:.1f}, at most {ms[-1]:.1f}, of {len(ms)}"


def _arrival(rig: Rig, probe: Probe, submission: Submission) -> float:
    stream = keys.user_events(submission[0])
    return probe.seconds(stream, partial(rig.submit, submission), partial(rig.is_read, stream))


def _completion(rig: Rig, probe: Probe, node: str) -> float | None:
    store = NodeStore(rig.connection, node)
    wanted = store.desired_state().wanted.values()
    if not (tasks := [t.key for t in wanted if t.started and t.spec.task_count == 1]):
        return None
    ended = events.TaskEnded(key := random.choice(tasks), 0, Outcome(0))
    return probe.seconds(
        keys.node_events(node),
        partial(store.publish, [ended]),
        lambda: not rig.connection.call("HEXISTS", keys.assigned(node), key),
    )


def watch(rig: Rig, seconds: float, arrivals: Iterator[Submission]) -> None:
    """Events come at random, whether or not earlier ones have been decided."""
    draws, processes = random.Random(0), daemons()
    names = [node.name for node in draws.sample(rig.nodes, len(rig.nodes))]
    timings: dict[str, list[Future[float | None]]] = {"arrival": [], "completion": []}
    rounds, peak, earlier = [], 0, rig.stats().decisions
    before = {role: sum(each.cpu_times()[:2]) for role, each in processes.items()}
    with closing(Probe(rig.connection.url)) as probe, ThreadPoolExecutor(32) as pool:
        began = sampled_at = time.monotonic()
        while time.monotonic() - began < seconds:
            time.sleep(draws.expovariate(2 * EVENTS_PER_SECOND))
            if draws.random() < 0.5:
                timings["arrival"].append(pool.submit(_arrival, rig, probe, next(arrivals)))
            else:
                node = names[len(timings["completion"]) % len(names)]
                timings["completion"].append(pool.submit(_completion, rig, probe, node))
            if time.monotonic() - sampled_at > 1:
                rounds.append(rig.stats().round_seconds)
                peak, sampled_at = max(peak, _resident(processes)), time.monotonic()
    for kind, futures in timings.items():
        if done := [s for future in futures if (s := future.result()) is not None]:
            print(f"  {kind}, from being stored to its decision being stored: {spread(done)}")
    within = list(accumulate(map(sub, rig.stats().decisions, earlier)))
    shares = (
        f"{n / within[-1]:.1%} in {1000 * s:g} ms"
        for n, s in zip(within, BOUNDS_SECONDS[:8], strict=False)
    )
    print(f"  from reading events to the decision being stored: {', '.join(shares)}")
    print(f"  periodic round: {spread(rounds)}")
    for role, each in processes.items():
        busy = (sum(each.cpu_times()[:2]) - before[role]) / seconds
        print(f"  {role}: {busy:.0%} of a core, {each.memory_info().rss >> 20} MiB")
    print(f"  together at most {peak >> 20} MiB;", "{} running, {} queued".format(*rig.counts()))


def _resident(processes: dict[str, psutil.Process]) -> int:
    return sum(each.memory_info().rss for each in processes.values())


def restart(rig: Rig, what: str, act: Callable[[], object], arrivals: Iterator[Submission]) -> None:
    began, submission = time.monotonic(), next(arrivals)
    act()
    until(lambda: rig.submit(submission) is None)  # type: ignore[func-returns-value]
    until(partial(rig.is_read, keys.user_events(submission[0])))
    print(f"{what}: an arrival is decided after {time.monotonic() - began:.1f} s")


def large(node_count: int, seconds: float, policy: str) -> None:
    with rig([scale_load.node(n) for n in range(node_count)], policy) as one:
        arrays = scale_load.submissions(0, scale_load.ARRAY_JOBS)
        for _ in range(3):  # between these, the queue fills the nodes
            while one.counts()[1] < 101 * node_count:
                one.submit(submission := next(arrays))
                until(partial(one.is_read, keys.user_events(submission[0])))
            time.sleep(seconds / 3)
        print(f"{node_count} stand-in nodes")
        arrivals = scale_load.submissions(1, 1)
        for command in ("submit", "--", "true"), ("status",):
            began = time.monotonic()
            cli(*command)
            print(f"  `{command[0]}` takes {time.monotonic() - began:.2f} s")
        print("without reports:")
        watch(one, seconds, arrivals)
        one.reports_per_task.value = min(22 * node_count, MOST_REPORTS_PER_SECOND) / one.counts()[0]
        time.sleep(seconds / 2)
        print("with reports:")
        began, before = time.monotonic(), one.steps()
        watch(one, seconds, arrivals)
        ended, after = time.monotonic(), one.steps()
        taken = sum(step - before.get(job, 0) for job, step in after.items())
        print(f"  {taken / (ended - began):.0f} reports a second reached the jobs' records")
        restart(one, "scheduler killed", daemons()["scheduler"].kill, arrivals)
        time.sleep(seconds / 2)
        restart(one, "Redis and the scheduler restarted", partial(cli, "restart"), arrivals)


def mlfs(seconds: float, policy: str) -> None:
    nodes = [scale_load.node(n, gpus) for n, gpus in enumerate(scale_load.MLFS_GPUS)]
    with rig(nodes, policy) as one:
        jobs = list(scale_load.mlfs_submissions(time.time()))
        for submission in jobs:
            one.submit(submission)
        one.reports_per_task.value = 0.2
        time.sleep(seconds)
        print(f"{len(nodes)} stand-in nodes and {len(jobs)} jobs under {policy}:")
        rounds = []
        for _ in range(int(seconds)):
            time.sleep(1)
            rounds.append(one.stats().round_seconds)
        print(f"  periodic round: {spread(rounds)}")
        print("  {} running, {} queued".format(*one.counts()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["100", "1000", "mlfs"], help="nodes, or mlfs")
    parser.add_argument("--seconds", type=float, default=60, help="for each phase")
    parser.add_argument("--policy", default="auto")
    arguments = parser.parse_args()
    sys.setswitchinterval(0.0005)  # or the probe could read the clock 5 ms late, behind a sender
    for size in arguments.sizes:
        if size == "mlfs":
            mlfs(arguments.seconds, arguments.policy)
        else:
            large(int(size), arguments.seconds, arguments.policy)


if __name__ == "__main__":
    main()
