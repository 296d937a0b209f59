"""Jobs and nodes as plain data: the JSON of the command line, and what the client returns."""

import math
from collections.abc import Iterable
from typing import Any

from msgspec.structs import asdict

from mlsched.core import eviction
from mlsched.core.reasons import describe_wait, impossible
from mlsched.model import addresses, ids, wording
from mlsched.model.family import Family
from mlsched.model.job import Job, State, Task, Usage
from mlsched.model.node import GpuReading, Node, NodeState
from mlsched.model.plan import Wait
from mlsched.model.shares import Standing
from mlsched.predict import curves, phases
from mlsched.predict.forecast import MIN_POINTS, forecast, full_length
from mlsched.predict.speed import gain
from mlsched.store.records import Overview


def _wait(job: Job, cluster: Overview) -> Wait | None:
    return cluster.waits.get(job.lane or "") if job.state is State.QUEUED else None


def _waiting(job: Job, cluster: Overview) -> str | None:
    if job.state is not State.QUEUED:
        return None
    if not cluster.scheduler_running:
        return "the scheduler is not running"
    if job.held:
        return "held until `mlsched release`"
    if job.spec.expands:
        return job.message
    if job.awaits:
        return f"after {', '.join(job.awaits[:10])}"
    if job.not_before:
        soon = wording.duration(job.not_before - cluster.now)
        return f"retry {job.retries_used} of {job.spec.retries} in {soon}, after: {job.message}"
    if not job.lane and job.spec.element and (limit := job.spec.element.limit):
        return f"its array runs at most {limit} at once"
    wait = _wait(job, cluster)
    return describe_wait(job.id, wait) if wait else "not looked at yet"


def _usage(task: Task, node: Node | None) -> dict[str, Any] | None:
    live = node.reading.tasks.get(task.key) if node else None
    usage: Usage | None = task.outcome.usage if task.outcome else live
    return asdict(usage) | {"gpu_mem_mib": sum(usage.gpu_mem_mib.values())} if usage else None


def _task(task: Task, cluster: Overview) -> dict[str, Any]:
    node, site = cluster.nodes.get(task.allocation.node), task.site
    return {
        "node": task.allocation.node,
        "cpus": list(task.cpus),
        "gpus": list(task.gpus),
        "pid": site and site.pid,
        "workdir": site and site.workdir,
        "checkpoint_dir": site and site.checkpoint_dir,
        "mem_enforcement": site and site.mem_enforcement,
        "usage": _usage(task, node),
    }


def _cache(tasks: list[Task], cluster: Overview) -> dict[str, Any] | None:
    """What the job has booked, over all its nodes."""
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


def service_url(job: Job, cluster: Overview) -> str | None:
    """None while it does not answer."""
    if not (job.spec.service and job.attempt and job.attempt.wants):
        return None
    host, node = job.spec.service.host, cluster.nodes.get(job.attempt.tasks[0].allocation.node)
    if node and host in addresses.EVERYWHERE:
        host = node.spec.address or node.spec.host
    return f"http://{addresses.with_port(host, job.port)}"


def _service(job: Job, cluster: Overview) -> dict[str, Any] | None:
    if not (asked := job.spec.service) or asked.hosting:
        return None
    return {
        "url": service_url(job, cluster),
        "slo_seconds": asked.slo_seconds,
        "engines": len(job.attempt.tasks[0].allocation.cpu_slots) if job.attempt else 0,
        "wanted": job.attempt.wants if job.attempt else 0,
        "least": job.spec.cpus,
        "most": asked.max_cpus,
        "batch_size": asked.tuning.batch,
        "threshold": asked.tuning.threshold,
    }


def job_view(job: Job, cluster: Overview) -> dict[str, Any]:
    spec, curve = job.spec, job.progress.decisive
    tasks = job.attempts[-1].tasks if job.attempts and job.state is not State.QUEUED else []
    nodes = (cluster.nodes.get(task.allocation.node) for task in tasks if task.outcome is None)
    return {
        "id": job.id,
        "name": spec.name,
        "user": job.user,
        "state": job.state.value,
        "reason": job.reason and job.reason.value,
        "message": job.message,
        "exit_code": job.exit_code,
        "priority": job.priority.value,
        "urgency": spec.urgency,
        "deadline_at": spec.deadline_at,
        "held": job.held and not job.state.finished,
        "attempts": len(job.attempts),
        "submitted_at": job.submitted_at,
        "started_at": job.started_at,
        "finished_at": job.finished_at,
        "run_seconds": round(job.run_seconds(cluster.now), 3),
        "waiting": _waiting(job, cluster),
        "unreachable": any(node is None or node.state is not NodeState.UP for node in nodes),
        "command": spec.fill(spec.command),
        "cwd": spec.cwd,
        "workers": spec.workers,
        "servers": spec.servers,
        "batch": spec.batch,
        "metric": spec.metric,
        "step": job.progress.step,
        "value": curve.last,
        "best": curve.best,
        "array": spec.element
        and {
            "id": ids.array_of(job.id),
            "index": spec.element.index,
            "parameters": spec.element.parameters,
        },
        "cache": _cache(tasks, cluster),
        "service": _service(job, cluster),
        "tasks": [_task(task, cluster) for task in tasks],
    }


def label(job: Job) -> str:
    """Its name, with those of its sweep's values that the name does not show."""
    given = job.spec.element.parameters.items() if job.spec.element else ()
    name = job.spec.name
    return " ".join(
        [name, *(f"{key}={value}" for key, value in given if f"{key}={value}" not in name)]
    )


def by_interest(jobs: Iterable[Job]) -> list[Job]:
    """Those that run, then those that wait, then the rest from the latest to finish."""

    def place(job: Job) -> tuple[object, ...]:
        if job.state.finished:
            return 2, -(job.finished_at or math.inf), job.serial
        return (
            (1, job.held, not job.lane, job.serial)
            if job.state is State.QUEUED
            else (0, job.serial)
        )

    return sorted(jobs, key=place)


def job_note(view: dict[str, Any]) -> str:
    """The one thing that a list of jobs says about it, beside its state."""
    if view["unreachable"]:
        return "its node is unreachable"
    if view["state"] == "failed" and view["message"] and view["reason"] == "dependency_failed":
        return str(view["message"])
    if view["state"] == "failed" and view["message"] and len(view["tasks"]) > 1:
        return str(view["message"])
    if view["reason"] == "exit_code":
        return f"exit code {view['exit_code']}"
    if view["service"] and view["state"] == "running":
        return str(view["service"]["url"] or "loading its model")
    return str(view["waiting"] or (view["reason"] != view["state"] and view["reason"]) or "")


def history_view(job: Job) -> list[dict[str, Any]]:
    return [
        {
            "nodes": [task.allocation.node for task in attempt.tasks],
            "workers": attempt.workers,
            "started_at": attempt.started_at,
            "finished_at": attempt.finished_at,
            "reason": attempt.cause and attempt.cause.reason,
            "exit_code": attempt.cause and attempt.cause.exit_code,
        }
        for attempt in job.attempts
    ]


def _forecast(job: Job) -> dict[str, Any] | None:
    """At its last step, or without `--steps` at twice its present one."""
    points = curves.as_loss(job.progress.decisive, job.spec.mode)
    if len(points) < MIN_POINTS or job.state.finished or job.spec.service:
        return None
    length = full_length(job, len(points)) or 2 * len(points)
    ahead = forecast(points, length)
    return {
        "phase": phases.phase(points).value,
        "step": round((job.progress.step or 0) * length / len(points)),
        "value": ahead.value if job.spec.mode == "min" else -ahead.value,
        "deviation": ahead.doubt,
    }


def _size(job: Job, family: Family) -> dict[str, Any] | None:
    """For each number of workers, the best speed seen, over that with the fewest."""
    if not (job.attempt and job.spec.worker_range and job.spec.is_resizable):
        return None
    rates: dict[int, float] = {}
    for speed in sorted(family.speeds, key=lambda speed: speed.workers):
        rate = gain(job, speed.batch) / speed.seconds
        rates[speed.workers] = max(rate, rates.get(speed.workers, 0.0))
    return {
        "workers": job.spec.workers,
        "least": job.spec.worker_range[0],
        "most": job.spec.worker_range[1],
        "speedups": {str(n): round(rate / rates[min(rates)], 2) for n, rate in rates.items()},
    }


def why_view(job: Job, cluster: Overview, family: Family) -> dict[str, Any]:
    wait, waiting = _wait(job, cluster), _waiting(job, cluster)
    nodes = [node.spec for node in cluster.nodes.values()]
    if waiting and nodes and (never := impossible(job.spec, job.user, nodes, cluster.roster)):
        waiting = f"no node can run it: {never}"
    return {
        "id": job.id,
        "state": job.state.value,
        "waiting": waiting,
        "obstacles": {kind.value: count for kind, count in wait.obstacles.items()} if wait else {},
        "expected_start": wait.expected_start if wait and wait.job == job.id else job.not_before,
        "policy": cluster.settings.policy,
        "model": cluster.model
        if job.state is State.QUEUED or not job.attempts
        else job.attempts[-1].model,
        "priority": job.priority.value,
        "terms": job.priority.terms,
        "factors": job.priority.factors,
        "lead_seconds": round(cluster.standings.users.get(job.user, Standing()).lead, 1),
        "forecast": _forecast(job),
        "size": _size(job, family),
        "preemptible": job.spec.preemptible and not eviction.loses_work(job),
        "restarts_from_zero": eviction.loses_work(job),
        "protected_until": eviction.protected_until(job, cluster.settings),
    }


def term_sources(factors: dict[str, Any]) -> dict[str, str]:
    """What each term of `auto` and `mlf-h` was computed from."""
    if "gain" not in factors:
        return {}
    slack, remaining = factors.get("slack_seconds"), factors.get("remaining_seconds")
    return {
        "learning": "urgency {urgency:g} x gain {gain:g} / iteration {iteration:g}".format(
            **factors
        ),
        "deadline": "none ahead" if slack is None else f"{wording.duration(slack)} to spare",
        "remaining": "length unknown"
        if remaining is None
        else f"about {wording.duration(remaining)} to go",
        "waiting": f"{wording.duration(factors['waited_seconds'])} in the queue",
        "graph": "from the tasks that depend on its first one",
    }


def _condition(node: Node, now: float) -> tuple[str, str | None]:
    if node.state is NodeState.UP and (trouble := node.trouble(now)):
        return "faulty", trouble
    return (
        "drained" if node.drained and node.state is NodeState.UP else node.state.value,
        node.drained,
    )


def node_view(node: Node, now: float) -> dict[str, Any]:
    spec, reading = node.spec, node.reading
    (state, reason), devices, booked = _condition(node, now), [], asdict(node.booked)
    booked["bandwidth_gb_s"] = booked.pop("bandwidth") / 1000
    for gpu in {gpu.uuid: gpu for gpu in spec.gpus}.values():
        measured = reading.gpus.get(gpu.uuid, GpuReading())
        devices.append(
            {
                "index": gpu.index,
                "uuid": gpu.uuid,
                "name": gpu.name,
                "mem_mib": sum(slot.mem_mib for slot in spec.gpus if slot.uuid == gpu.uuid),
                "used_mib": measured.used_mib,
                "percent": measured.percent,
                "foreign": [asdict(process) for process in measured.foreign],
                "error": measured.error,
            }
        )
    return {
        "name": spec.name,
        "state": state,
        "reason": reason,
        "host": spec.host,
        "cpus": len(spec.cpus),
        "gpus": len(spec.gpus),
        "mem_mib": spec.mem_mib,
        "booked": booked,
        "cpu_percent": reading.cpu_percent,
        "core_percent": {str(core): percent for core, percent in reading.cores.items()},
        "mem_used_mib": reading.mem_used_mib,
        "net_percent": reading.net_percent,
        "overloaded": list(reading.contended),
        "cores": sorted({slot.cpu for slot in spec.cpus}),
        "devices": devices,
        "caches": [
            {"id": c.id, "mib": c.mib, "ways": c.bookable, "bandwidth_gb_s": c.bandwidth / 1000}
            for c in spec.caches
        ],
        "owner": spec.owner,
        "labels": spec.labels,
        "oversubscribed": spec.oversubscribed,
        "seen_at": node.seen_at,
    }
