"""Real jobs on four nodes, while every role is killed and frozen at random, and a node cut off."""

import argparse
import faulthandler
import json
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil
from chaos_node import FarNode
from harness import cli, cluster

from mlsched import BadInput, Client, Job, MlschedError, Unreachable
from mlsched.local.locks import is_locked

NODE_CORES = 2
#: Short, so that a freeze of seconds is enough for a node to be given up.
SETTINGS = (
    "--set=node_timeout=4s",
    "--set=requeue_after=5s",
    "--set=min_run=0.3s",
    "--set=grace=1s",
    "--set=gang_timeout=4s",
)
UP = ("--nodes=3", f"--cpus={NODE_CORES}", "--gpus=1", *SETTINGS)
ROLES = ("redis", "scheduler", "standby", "node", "forker", "supervisor", "manager", "link")
JOB = str(Path(__file__).with_name("chaos_job.py"))


class Faults:
    """It signals only the processes of the cluster that this benchmark started."""

    def __init__(self, home: Path, rng: random.Random, longest_freeze: float) -> None:
        self._home, self._rng, self._longest_freeze = home, rng, longest_freeze
        self._standby: subprocess.Popen[bytes] | None = None
        self._far = FarNode(home, NODE_CORES)
        self._thaws: list[threading.Timer] = []
        self._turns: list[tuple[str, str]] = []
        self.done: Counter[str] = Counter()
        self.extra_jobs = 0

    def _candidates(self, role: str) -> list[psutil.Process]:
        state = json.loads((self._home / "running.json").read_text())
        if role == "manager":
            return [psutil.Process(state["pid"])]
        if role == "link":
            return [psutil.Process(self._far.link().pid)]
        if role == "standby":
            return [psutil.Process(self._standby.pid)] if self._standby else []
        kind = "node" if role in ("forker", "supervisor") else role
        found = [
            psutil.Process(c["pid"]) for c in state["children"] if c["role"] == kind and c["pid"]
        ]
        for _ in range({"forker": 1, "supervisor": 2}.get(role, 0)):
            found = [child for parent in found for child in parent.children()]
        return [each for each in found if role != "supervisor" or each.children()]

    def _await_candidates(self, role: str) -> list[psutil.Process]:
        """A supervisor exists only while a job runs, so one more job may be needed."""
        for tries in range(500):
            if found := self._candidates(role):
                return found
            self.extra_jobs += role == "supervisor" and tries == 0
            time.sleep(0.01)
        return []

    def strike(self) -> None:
        """Each kind of fault comes up equally often, in random order."""
        if self._standby is None or self._standby.poll() is not None:
            command = [sys.executable, "-m", "mlsched", "scheduler", *SETTINGS]
            self._standby = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        self._far.link()
        if not self._turns:
            self._turns = [(role, how) for role in ROLES for how in ("kill", "freeze")]
            self._rng.shuffle(self._turns)
        role, how = self._turns.pop()
        try:
            victim = self._rng.choice(self._await_candidates(role))
            if how == "freeze":
                self._freeze(victim)
            elif role == "manager":
                self._kill_manager(victim)
            else:
                victim.kill()
                if role == "link":  # it stays cut until the next fault
                    victim.wait()
        except (IndexError, psutil.NoSuchProcess):
            self._turns.insert(0, (role, how))
        else:
            self.done[f"{how} {role}"] += 1

    def _freeze(self, victim: psutil.Process) -> None:
        def thaw() -> None:
            with suppress(psutil.NoSuchProcess):
                victim.send_signal(signal.SIGCONT)

        victim.send_signal(signal.SIGSTOP)
        self._thaws.append(threading.Timer(self._rng.uniform(0.2, self._longest_freeze), thaw))
        self._thaws[-1].start()

    def _kill_manager(self, manager: psutil.Process) -> None:
        """All daemons die at once, as in a crash of the head machine."""
        self.settle()
        for process in [manager, *manager.children()]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        while is_locked(self._home / "keeper.lock"):
            time.sleep(0.02)
        cli("up", "--detach", *UP)

    def settle(self) -> None:
        while self._thaws:
            self._thaws.pop().join()

    def close(self) -> None:
        self.settle()
        if self._standby:
            self._standby.terminate()
            self._standby.wait()
        self._far.link()

    def stop_far_node(self) -> None:
        self._far.stop()


def make_options(rng: random.Random) -> dict[str, Any]:
    permissions: list[dict[str, Any]] = [{}, {}, {"retries": 2}, {"preemptible": True}]
    permission = rng.choice(permissions)
    size = {"cpus": rng.choice([1, 1, 1, 2]), "gpus": rng.choice([0, 0, 1])}
    shapes: list[dict[str, Any]] = [{}, {}, {}, {}, {"workers": 2}, {"workers": "1:3"}]
    return {**permission, **size, **rng.choice(shapes), "urgency": rng.choice([3, 5, 9])}


def submit(folder: Path, name: str, options: dict[str, Any], seconds: float) -> str:
    """Tries until it is acknowledged. The key makes that safe."""
    command = [sys.executable, "-S", "-I", JOB, folder, name, options["cpus"], NODE_CORES, seconds]
    while True:
        with suppress(Unreachable), Client() as client:
            return client.submit(
                list(map(str, command)), name=name, key=name, cwd=folder, **options
            ).id
        time.sleep(0.2)


def pause_for(job_id: str, seconds: float) -> None:
    """Suspend a job by hand, and release it whatever has become of the cluster meanwhile."""
    with suppress(MlschedError), Client() as client:
        while client.job(job_id).state == "queued":
            time.sleep(0.3)
        client.job(job_id).pause()
    time.sleep(seconds)
    while True:
        with suppress(Unreachable), Client() as client:
            with suppress(BadInput):  # it has finished
                client.job(job_id).release()
            return
        time.sleep(0.5)


def finished_jobs(seconds: float) -> list[Job]:
    give_up = time.monotonic() + seconds
    while True:
        with suppress(MlschedError), Client() as client:
            jobs, nodes = client.jobs(all=True), client.nodes()
            idle = all(job.finished_at for job in jobs) and not any(
                n["booked"]["tasks"] for n in nodes
            )
            if idle or time.monotonic() > give_up:
                return jobs
        time.sleep(0.5)


def judge(
    folder: Path,
    plans: dict[str, dict[str, Any]],
    ids: dict[str, str],
    jobs: list[Job],
    supervisor_kills: int,
) -> dict[str, Any]:
    lines = [line.split() for line in (folder / "evidence").read_text().splitlines()]
    seen = Counter((name, what) for name, what, _ in lines)
    last_end = {name: float(at) for name, what, at in lines if what == "end"}
    sizes = defaultdict(set)
    for name, what, _ in lines:
        if what.startswith("size="):
            sizes[name].add(what)
    records = {job.id: job for job in jobs}

    def accounted_for(name: str) -> bool:
        """It did its work, or died with its supervisor, or used up its retries on lost nodes."""
        job = records.get(ids[name])
        if job is None or job.name != name:
            return False
        if job.state == "succeeded":
            return name in last_end
        if "workers" in plans[name] and job.reason == "launch_failed":
            return True  # a node froze between saying that it was ready and starting its rank
        return job.reason == "supervisor_lost" or (job.reason == "node_lost" and job.attempts > 2)

    def allowed_starts(name: str) -> float:
        restartable = plans[name].get("preemptible") or plans[name].get("workers") == "1:3"
        return float("inf") if restartable else 1 + plans[name].get("retries", 0)

    once = [
        job
        for job in jobs
        if job.state == "succeeded"
        and job.attempts == 1
        and job.name in last_end
        and "workers" not in plans[job.name]
    ]
    errors = sorted(abs((job.finished_at or 0) - last_end[job.name]) for job in once)
    return {
        "acknowledged": len(ids),
        "outcomes": dict(Counter(job.reason or job.state for job in jobs)),
        "started_again_with_permission": sum(seen[name, "start"] > 1 for name in ids),
        "suspended": sum(job.suspensions > 0 for job in jobs),
        "woken": sum(seen[name, "woken"] > 0 for name in ids),
        "gangs": sum("workers" in plan for plan in plans.values()),
        "resized": sum(len(counts) > 1 for counts in sizes.values()),
        "end_time_error_seconds": {
            "p50": round(errors[len(errors) // 2], 3),
            "p99": round(errors[len(errors) * 99 // 100], 3),
        },
        "violations": {
            "lost": sum(not accounted_for(name) for name in ids),
            "supervisors_lost_unprovoked": max(
                0, sum(job.reason == "supervisor_lost" for job in jobs) - supervisor_kills
            ),
            "queued_twice": max(0, len(jobs) - len(ids)),
            "started_twice_without_permission": sum(
                seen[n, f"start{rank}"] > allowed_starts(n) for n in ids for rank in ("", 1, 2)
            ),
            "overbooked": sum(what == "overbooked" for _, what, _ in lines),
            "overlapping_writers": sum(what == "overlap" for _, what, _ in lines),
            "processes_left": sum(
                str(folder) in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])
            ),
        },
    }


def run(job_count: int, fault_count: int, seed: int, longest_freeze: float) -> dict[str, Any]:
    rng, began = random.Random(seed), time.monotonic()
    plans: dict[str, dict[str, Any]] = {}
    workload = random.Random(seed + 1)
    with cluster(*UP) as folder, ExitStack() as stack:
        faults = Faults(folder / "home", rng, longest_freeze)
        stack.callback(faults.stop_far_node)
        ids: dict[str, str] = {}
        pauses: list[threading.Thread] = []

        def feed() -> None:
            """In step with the faults, so that there is work to disturb until the last of them."""
            while faults.done.total() < fault_count or len(plans) < job_count:
                due = min(job_count, 10 + job_count * faults.done.total() // fault_count)
                if len(plans) >= due + faults.extra_jobs:
                    time.sleep(0.05)
                    continue
                options = make_options(workload)
                # Long enough to be suspended, by hand or for another job.
                is_long = "workers" not in options and workload.random() < 0.25
                plans[name := f"job{len(plans)}{'-long' * is_long}"] = options
                longest = 12 if options.get("workers") == "1:3" else 6 if is_long else 1.2
                seconds = round(workload.uniform(0.05, longest), 2)
                ids[name] = submit(folder, name, plans[name], seconds)
                if is_long and workload.random() < 0.6:
                    terms = (ids[name], workload.uniform(0.2, longest_freeze))
                    pauses.append(threading.Thread(target=pause_for, args=terms, daemon=True))
                    pauses[-1].start()

        feeder = threading.Thread(target=feed, daemon=True)
        feeder.start()
        try:
            while faults.done.total() < fault_count:
                time.sleep(rng.uniform(0.2, 3))
                faults.strike()
        finally:
            faults.close()
        feeder.join()
        verdict = judge(
            folder, plans, ids, finished_jobs(60 + job_count), faults.done["kill supervisor"]
        )
    return {
        **verdict,
        "faults": dict(sorted(faults.done.items())),
        "seconds": round(time.monotonic() - began),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=160)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--longest-freeze", type=float, default=12, metavar="SECONDS")
    arguments = parser.parse_args()
    faulthandler.dump_traceback_later(120 + 8 * arguments.faults)  # shows where a run hangs
    result = run(arguments.jobs, arguments.faults, arguments.seed, arguments.longest_freeze)
    print(json.dumps(result, indent=2))
    return int(any(result["violations"].values()))


if __name__ == "__main__":
    sys.exit(main())
