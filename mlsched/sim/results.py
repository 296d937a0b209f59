"""What a simulation measures."""

import csv
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from typing import Any, NamedTuple, TextIO

from mlsched.model.cache import DEFAULT_TOLERANCE
from mlsched.model.job import Job
from mlsched.model.wording import csv_cell
from mlsched.sim.execution import DIGITS, Execution
from mlsched.sim.setup import Setup


class Finished(NamedTuple):
    name: str
    gpus: int
    urgency: int
    submitted_at: float
    started_at: float
    finished_at: float
    jct: float
    wait: float
    preemptions: int
    #: The stop rule that ended the job, if one did.
    reason: str | None
    deadline_met: bool | None
    accuracy: float | None
    accuracy_met: bool | None
    traffic_gb: float
    #: Whether it ran slower than its tolerance allows, where contention for cache is modelled.
    too_slow: bool | None
    user: str
    #: From its submission to a usable model, and the GPU time that it took after that.
    usable_seconds: float | None
    flat_gpu_seconds: float | None
    #: The type of GPU on which it ended.
    gpu_type: str | None


class TimeSeries(NamedTuple):
    """Each value holds from its time to the next."""

    times: "array[float]"
    values: "array[float]"

    def add(self, now: float, value: float) -> None:
        if self.times and self.times[-1] == now:
            self.values[-1] = value
        elif not self.values or self.values[-1] != value:
            self.times.append(now)
            self.values.append(value)

    def area(self) -> float:
        spans = zip(self.times, self.times[1:], self.values, strict=False)
        return sum((end - begin) * value for begin, end, value in spans)


def percentile(values: Sequence[float], share: float) -> float:
    """A percentile, interpolated linearly. `share` is from 0 to 1."""
    ordered = sorted(values)
    low, rest = divmod(share * (len(ordered) - 1), 1)
    below, above = ordered[int(low)], ordered[min(int(low) + 1, len(ordered) - 1)]
    return below + rest * (above - below)


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


@dataclass
class Result:
    policy: str
    placement: str
    jobs: list[Finished]
    left_out: int
    #: The share of the GPUs that jobs hold; of the cores, if no job takes a GPU.
    use: TimeSeries
    queue: TimeSeries
    pass_ms: "array[float]"

    def summary(self) -> dict[str, Any]:
        jobs, jcts = self.jobs, [job.jct for job in self.jobs]
        makespan = max(j.finished_at for j in jobs) - min(j.submitted_at for j in jobs)
        too_slow = _mean([job.too_slow for job in jobs])
        return {
            "policy": self.policy,
            "placement": self.placement,
            "jobs": len(jobs),
            "avg_jct": fmean(jcts),
            "p99_jct": percentile(jcts, 0.99),
            "max_wait": max(job.wait for job in jobs),
            "makespan": round(makespan, DIGITS),
            "avg_wait": fmean(job.wait for job in jobs),
            "utilization": min(1.0, self.use.area() / makespan) if makespan else 0.0,
            "deadline_ratio": _mean([job.deadline_met for job in jobs]),
            "accuracy_ratio": _mean([job.accuracy_met for job in jobs]),
            "avg_accuracy": _mean([job.accuracy for job in jobs]),
            "bandwidth_gb": sum(job.traffic_gb for job in jobs),
            "throughput": 3600 / geometric_mean(jcts) if too_slow is not None else None,
            "below_tolerance": too_slow,
            "decision_ms": fmean(self.pass_ms),
            "preemptions": sum(job.preemptions for job in jobs),
            "stopped_early": sum(job.reason is not None for job in jobs),
            "left_out": self.left_out,
        }


class ResultRecorder:
    def __init__(self, setup: Setup) -> None:
        use, queue = TimeSeries(array("d"), array("d")), TimeSeries(array("d"), array("d"))
        self._result = Result(
            setup.settings.policy, setup.placement, [], len(setup.left_out), use, queue, array("d")
        )
        self._by_gpus = any(job.spec.gpus for job in setup.jobs)
        self._gpu_mem_mib = {n.name: n.gpus[0].mem_mib for n in setup.nodes if n.gpus}
        self._capacity = sum(len(n.gpus if self._by_gpus else n.cpus) for n in setup.nodes)
        self._held, self._restart_seconds = 0.0, setup.restart_seconds

    def note_pass(self, seconds: float) -> None:
        self._result.pass_ms.append(1000 * seconds)

    def note_queue(self, now: float, length: int) -> None:
        self._result.queue.add(now, length)

    def note_use(self, now: float, job: Job, sign: int) -> None:
        for task in job.attempts[-1].tasks:
            held = task.allocation
            size = self._gpu_mem_mib.get(held.node) if self._by_gpus else None
            share = held.gpu_mem_mib / size if held.gpu_mem_mib and size else 1
            self._held += sign * share * len(held.gpu_slots if self._by_gpus else held.cpu_slots)
        self._result.use.add(now, round(self._held / self._capacity, 9))

    def note_finish(self, job: Job, execution: Execution) -> int:
        """Record a finished job, and return how many have finished."""
        work, spec, end = execution.traced.work, job.spec, job.finished_at or 0.0
        required = work.required_accuracy
        least = (spec.tolerance or DEFAULT_TOLERANCE) * (1 - 1e-6)
        running = job.run_seconds(end) - len(job.attempts) * self._restart_seconds
        flat = execution.flat_seconds * spec.total_gpus
        finished = Finished(
            name=execution.traced.name,
            gpus=spec.total_gpus,
            urgency=spec.urgency,
            submitted_at=job.submitted_at,
            started_at=job.attempts[0].placed_at,
            finished_at=end,
            jct=round(end - job.submitted_at, DIGITS),
            wait=round(job.waited_seconds(end), DIGITS),
            preemptions=len(job.attempts) - 1 + job.suspensions,
            reason=job.reason and job.reason.value,
            deadline_met=None if spec.deadline_at is None else end <= spec.deadline_at,
            accuracy=execution.accuracy if work.accuracy else None,
            accuracy_met=None if required is None else execution.accuracy_by_deadline >= required,
            traffic_gb=execution.traffic_mb / 1000,
            too_slow=work.appetite and sum(execution.ideal.epoch_seconds) < least * running,
            user=job.user,
            usable_seconds=execution.usable_at and round(execution.usable_at - job.submitted_at, 3),
            flat_gpu_seconds=round(flat, 3) if work.accuracy else None,
            gpu_type=job.attempts[-1].gpu_type or None,
        )
        self._result.jobs.append(finished)
        return len(self._result.jobs)

    def result(self) -> Result:
        return self._result


def write_jobs(file: TextIO, results: Sequence[Result]) -> None:
    """Write CSV with a row for each job of each run."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(("policy", "placement", *Finished._fields))
    for result in results:
        for job in sorted(result.jobs, key=lambda job: job.submitted_at):
            writer.writerow(map(csv_cell, (result.policy, result.placement, *job)))
