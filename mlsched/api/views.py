"""Jobs as plain data: the JSON of the command line, and what the client returns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from mlsched.model import ids, wording
from mlsched.model.job import Job, Reason, State, Task, Usage
from mlsched.model.node import Node, NodeState
from mlsched.model.overview import Overview
from mlsched.model.plan import Obstacle, Wait
from mlsched.registry import DRIVER_VIEWS
from mlsched.scheduling.predict import doubts, remaining
from mlsched.scheduling.reasons import describe_wait
from mlsched.store.summaries import JobSummary as JobSummary
from mlsched.store.summaries import Listing as Listing


def wait_of(job: Job, cluster: Overview) -> Wait | None:
    return cluster.waits.get(job.job_class or "") if job.state.is_waiting else None


def waiting_for(job: Job, cluster: Overview) -> str | None:
    if not job.state.is_waiting:
        is_waking = job.state is State.STARTING and job.attempts[-1].suspension
        problems = (
            (task.notes.suspension_problem for task in job.attempts[-1].tasks) if is_waking else ()
        )
        return next((f"cannot go on yet: {problem}" for problem in problems if problem), None)
    if not cluster.scheduler_running:
        return "the scheduler is not running"
    if job.is_set_aside:
        return "set aside as doubtful, until the rest of its sweep has had a turn"
    if job.is_dormant:
        return f"suspended while idle, until its owner returns or runs `mlsched release {job.id}`"
    if job.held:
        return f"{'paused' if job.attempt else 'held'} until `mlsched release`"
    if job.spec.expands:
        return job.message
    if job.awaits:
        return f"after {', '.join(job.awaits[:10])}"
    if job.not_before:
        soon = wording.duration(job.not_before - cluster.now)
        if not job.attempts or job.attempts[-1].stop is Reason.REQUEUED:
            return f"may begin in {soon}"
        return f"retry {job.retries_used} of {job.spec.retries} in {soon}, after: {job.message}"
    if not job.job_class and job.spec.element and (limit := job.spec.element.limit):
        return f"its array runs at most {limit} at once"
    wait = wait_of(job, cluster)
    if job.attempt and not (wait and (wait.replaces or wait.over_quota)):
        nodes = ", ".join(dict.fromkeys(task.allocation.node for task in job.attempt.tasks))
        if wait and Obstacle.FOREIGN_GPU in wait.obstacles:
            return f"its GPUs on {nodes} are faulty, or in use outside the queue"
        return f"waiting to get its {'GPUs' if job.spec.gpus else 'cores'} back on {nodes}"
    return describe_wait(job.id, wait) if wait else "not looked at yet"


def _usage(task: Task, node: Node | None) -> dict[str, Any] | None:
    live = node.reading.tasks.get(task.key) if node else None
    usage: Usage | None = task.outcome.usage if task.outcome else live
    if not usage:
        return None
    shown = {name: getattr(usage, name) for name in ("cpu_seconds", "cpu_percent", "mem_mib")}
    return shown | {"gpu_mem_mib": sum(usage.gpu_mem_mib.values())}


def _task(task: Task, cluster: Overview) -> dict[str, Any]:
    node, site = cluster.nodes.get(task.allocation.node), task.site
    is_suspended = task.allocation.resumes_as and not (task.allocation.cpu_slots or task.outcome)
    return {
        "node": task.allocation.node,
        "cpus": [] if is_suspended else list(task.cpus),
        "gpus": [] if is_suspended else list(task.gpus),
        "pid": site and site.pid,
        "workdir": site and site.workdir,
        "checkpoint_dir": site and site.checkpoint_dir,
        "mem_enforcement": site and site.mem_enforcement,
        "usage": _usage(task, node),
    }


def _cache(tasks: list[Task], cluster: Overview) -> dict[str, Any] | None:
    """Return the cache ways and bandwidth that the job has booked, over all its nodes."""
    if not (shares := [share for task in tasks for share in task.allocation.caches]):
        return None
    nodes = (cluster.nodes.get(task.allocation.node) for task in tasks)
    enforced = all(n and n.spec.partitions and not n.reading.partition_problem for n in nodes)
    return {
        "ways": sum(share.ways for share in shares),
        "bandwidth_gb_s": sum(share.bandwidth for share in shares) / 1000,
        "alone": all(share.alone for share in shares),
        "profiling": bool(tasks[0].allocation.trial) and tasks[0].outcome is None,
        "enforcement": "enforced" if enforced else "booked, not enforced",
    }


class DriverView(ABC):
    """What lists and `show` say about the jobs of one driver."""

    @staticmethod
    @abstractmethod
    def fields(job: Job, cluster: Overview) -> dict[str, Any] | None:
        """Return the fields that appear in the job's JSON, under the driver's name."""

    @staticmethod
    @abstractmethod
    def note(fields: dict[str, Any]) -> str:
        """Return the NOTE column for a running job."""

    @staticmethod
    @abstractmethod
    def rows(fields: dict[str, Any]) -> Iterable[tuple[str, object]]:
        """Return the rows that `mlsched show` adds."""


def _driver_fields(job: Job, cluster: Overview) -> dict[str, Any]:
    return {
        name: DRIVER_VIEWS[name].fields(job, cluster) if job.spec.driver == name else None
        for name in DRIVER_VIEWS
    }


def driver_rows(view: dict[str, Any]) -> list[tuple[str, object]]:
    return [
        row for name in DRIVER_VIEWS if view[name] for row in DRIVER_VIEWS[name].rows(view[name])
    ]


def _first(*numbers: float | None) -> float | None:
    return next((number for number in numbers if number is not None), None)


def _idle_since(job: Job) -> float | None:
    is_shown = job.state is State.RUNNING or job.is_dormant
    return job.attempt.idle_since if job.attempt and is_shown else None


def latest_value(job: Job) -> float | None:
    return None if job.progress.shown.non_finite_run else job.progress.shown.last


def share_done(job: Job) -> float | None:
    is_complete = job.state is State.SUCCEEDED and job.reason is None
    return 1.0 if is_complete else remaining.share_done(job)


def stop_withheld(job: Job) -> str | None:
    """Explain why the job's stop rule does not act, or did not before the job ended."""
    if not (job.spec.has_rule and job.attempts) or job.reason:
        return None
    if doubt := doubts.describe(job):
        return f"no stop rule acts: {doubt}"
    if not (verdict := job.attempts[-1].withheld) or job.attempts[-1].is_frozen:
        return None
    if verdict is Reason.HALVED:  # it is waking, in order to stop
        return None
    found = "reached its target" if verdict is Reason.TARGET else "converged"
    return f"{found}, and not stopped: nothing shows that it saves"


def job_view(job: Job, cluster: Overview) -> dict[str, Any]:
    spec, curve = job.spec, job.progress.shown
    tasks = job.attempts[-1].tasks if job.attempts and job.state is not State.QUEUED else []
    nodes = (cluster.nodes.get(task.allocation.node) for task in tasks if task.outcome is None)
    return {
        "id": job.id,
        "slurm_id": job.slurm_id,
        "name": spec.name,
        "user": job.user,
        "state": job.state.value,
        "reason": job.reason and job.reason.value,
        "message": job.message,
        "exit_code": job.exit_code,
        "priority": job.priority.value,
        "urgency": spec.urgency,
        "deadline_at": spec.deadline_at,
        "begin_at": spec.begin_at,
        "time_seconds": spec.time_seconds,
        "held": job.held and not (job.state.finished or job.is_set_aside),
        "attempts": len(job.attempts),
        "submitted_at": job.submitted_at,
        "started_at": job.started_at,
        "finished_at": job.finished_at,
        "run_seconds": round(job.run_seconds(cluster.now), 3),
        "suspensions": job.suspensions,
        "idle_seconds": round(cluster.now - since, 1) if (since := _idle_since(job)) else None,
        "waiting": waiting_for(job, cluster),
        "unreachable": any(node is None or node.state is not NodeState.UP for node in nodes),
        "command": spec.fill(spec.command),
        "cwd": spec.cwd,
        "image": spec.image,
        "snapshot": spec.tree and {"commit": spec.tree.commit, "has_edits": spec.tree.has_edits},
        "workers": spec.workers,
        "servers": spec.servers,
        "batch": spec.batch,
        "gpu_type": (job.attempts[-1].gpu_type or None) if tasks else None,
        "metric": spec.metric,
        "step": job.progress.step,
        "value": latest_value(job),
        "value_name": None if curve.value is None else curve.name or spec.metric,
        "value_step": None if curve.value is None else _first(curve.step, job.progress.step),
        "best": job.progress.best,
        "progress": share_done(job),
        "remaining_seconds": None if job.state.finished else remaining.seconds_at_own_speed(job),
        "stop_withheld": stop_withheld(job),
        "saved_seconds": job.saved_seconds,
        "array": spec.element
        and {
            "id": ids.array_of(job.id),
            "index": spec.element.index,
            "parameters": spec.element.parameters,
        },
        "cache": _cache(tasks, cluster),
        **_driver_fields(job, cluster),
        "tasks": [_task(task, cluster) for task in tasks],
    }


def label(job: Job) -> str:
    """Return the job's name, with any sweep values that the name does not already show."""
    given = job.spec.element.parameters.items() if job.spec.element else ()
    name = job.spec.name
    return " ".join(
        [name, *(f"{key}={value}" for key, value in given if f"{key}={value}" not in name)]
    )


def by_interest(jobs: Iterable[Job]) -> list[Job]:
    """Sort jobs for a list: running, then queued, then finished with the latest first."""

    def place(job: Job) -> tuple[object, ...]:
        if job.state.finished:
            return 2, -(job.finished_at or math.inf), job.serial
        return (
            (1, job.held, not job.job_class, job.serial)
            if job.state is State.QUEUED
            else (0, job.serial)
        )

    return sorted(jobs, key=place)


def job_note(view: dict[str, Any]) -> str:
    """Return the NOTE column: the one thing that a list says about a job beside its state."""
    if view["unreachable"]:
        return "its node is unreachable"
    if view["state"] == "failed" and view["message"] and view["reason"] == "dependency_failed":
        return str(view["message"])
    if view["state"] == "failed" and view["message"] and len(view["tasks"]) > 1:
        return str(view["message"])
    if view["reason"] == "exit_code":
        return f"exit code {view['exit_code']}"
    for name in DRIVER_VIEWS:
        if view[name] and view["state"] == "running":
            return DRIVER_VIEWS[name].note(view[name])
    if view["idle_seconds"] and view["state"] == "running":
        return f"idle for {wording.duration(view['idle_seconds'])}"
    reason = view["reason"] != view["state"] and view["reason"]
    return str(view["waiting"] or reason or view["stop_withheld"] or "")


def value_text(view: dict[str, Any]) -> str | None:
    """Return text such as `val_loss 0.42`. A name without a number means NaN."""
    number = "NaN" if view["value"] is None else f"{view['value']:.4g}"
    return f"{view['value_name']} {number}" if view["value_name"] else None


def progress_text(view: dict[str, Any]) -> str | None:
    if view["progress"] is None or (view["state"] == "succeeded" and not view["reason"]):
        return None
    left = view["remaining_seconds"]
    return f"{int(100 * view['progress'])}%" + (f", {wording.duration(left)} left" if left else "")


def history_view(job: Job) -> list[dict[str, Any]]:
    return [
        {
            "nodes": [task.allocation.node for task in attempt.tasks],
            "workers": attempt.workers,
            "gpu_type": attempt.gpu_type or None,
            "started_at": attempt.started_at,
            "finished_at": attempt.finished_at,
            "reason": attempt.cause and attempt.cause.reason,
            "exit_code": attempt.cause and attempt.cause.exit_code,
        }
        for attempt in job.attempts
    ]
