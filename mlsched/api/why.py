"""Why a job waits, and what its priority is made of, as plain data."""

from typing import Any

from mlsched.api.forecasts import forecast_view
from mlsched.api.nodes import gpu_types
from mlsched.api.views import stop_withheld, wait_of, waiting_for
from mlsched.model import wording
from mlsched.model.family import Family
from mlsched.model.job import Job, State
from mlsched.model.overview import Overview
from mlsched.model.shares import FairShareUsage
from mlsched.scheduling.lifecycle import eviction
from mlsched.scheduling.predict import doubts
from mlsched.scheduling.predict.gpu_speeds import estimates
from mlsched.scheduling.predict.speed import gain
from mlsched.scheduling.reasons import impossible
from mlsched.scheduling.resources import suspended
from mlsched.scheduling.resources.node_info import NodeInfo


def _size(job: Job, family: Family) -> dict[str, Any] | None:
    """Return an elastic job's range of workers, and the best speedup seen with each number."""
    if not (job.attempt and job.spec.worker_range and job.spec.is_resizable):
        return None
    rates: dict[int, float] = {}
    on_its_type = (each for each in family.speeds if each.gpu_type in (job.attempt.gpu_type, ""))
    for speed in sorted(on_its_type, key=lambda speed: speed.workers):
        rate = gain(job, speed.batch) / speed.seconds
        rates[speed.workers] = max(rate, rates.get(speed.workers, 0.0))
    return {
        "workers": job.spec.workers,
        "least": job.spec.worker_range[0],
        "most": job.spec.worker_range[1],
        "speedups": {str(n): round(rate / rates[min(rates)], 2) for n, rate in rates.items()},
    }


def _gpu_speeds(job: Job, family: Family, cluster: Overview) -> list[dict[str, Any]]:
    """The job's speed on each type of GPU that it may use, against the slowest."""
    found = estimates(job, family, gpu_types(cluster)) if job.spec.gpus else {}
    if len(found) < 2 or not any(each.is_measured for each in found.values()):
        return []
    slowest = min(each.speed for each in found.values())
    return [
        {"gpu_type": name, "speedup": round(each.speed / slowest, 2), "measured": each.is_measured}
        for name, each in found.items()
    ]


def _giving_way(job: Job, cluster: Overview) -> dict[str, Any]:
    """Whether, how and from when the job may be preempted."""
    now, until, by = cluster.now, eviction.protected_until(job, cluster.settings), None
    is_running = job.state is State.RUNNING
    problem = is_running and (eviction.unsuspendable(job) or eviction.recent_refusal(job, now))
    if job.spec.preemptible and is_running:
        if eviction.would_be_suspended(job, now):
            node_infos = {name: NodeInfo(n, cluster.roster) for name, n in cluster.nodes.items()}
            copy_seconds = suspended.copy_seconds(job, node_infos)
            by, until = "suspension", eviction.suspendable_from(job, cluster.settings, copy_seconds)
        elif until is not None and eviction.has_little_to_lose(job, now):
            by = "restart"
    return {
        "preemptible": bool(by) if is_running else job.spec.preemptible,
        "gives_way_by": by,
        "unsuspendable": problem or None,
        "protected_until": until,
    }


def why_view(job: Job, cluster: Overview, family: Family) -> dict[str, Any]:
    wait, waiting = wait_of(job, cluster), waiting_for(job, cluster)
    nodes = [node.spec for node in cluster.nodes.values()]
    if (
        waiting
        and nodes
        and not job.attempt
        and (
            never := impossible(
                job.spec, job.user, nodes, cluster.roster, cluster.settings.gpu_weights
            )
        )
    ):
        waiting = f"no node can run it: {never}"
    has_started = job.attempts and job.state is not State.QUEUED
    return {
        "id": job.id,
        "state": job.state.value,
        "waiting": waiting,
        "obstacles": {kind.value: count for kind, count in wait.obstacles.items()} if wait else {},
        "expected_start": wait.expected_start if wait and wait.job == job.id else job.not_before,
        "policy": cluster.settings.policy,
        "model": job.attempts[-1].model if has_started else cluster.model,
        "priority": job.priority.value,
        "terms": job.priority.terms,
        "factors": job.priority.factors,
        "lead_seconds": round(cluster.fair_shares.users.get(job.user, FairShareUsage()).excess, 1),
        "forecast": forecast_view(job, family),
        "stop_withheld": stop_withheld(job),
        "doubt": doubts.describe(job),
        "size": _size(job, family),
        "gpu_speeds": _gpu_speeds(job, family, cluster),
        **_giving_way(job, cluster),
        "restarts_from_zero": eviction.loses_work(job),
    }


def term_sources(factors: dict[str, Any]) -> dict[str, str]:
    """What each term of `auto` and `mlf-h` was computed from."""
    if "gain" not in factors:
        return {}
    slack, remaining = factors.get("slack_seconds"), factors.get("remaining_seconds")
    length = "length unknown" if remaining is None else f"about {wording.duration(remaining)} to go"
    if (predicted := factors.get("predicted_seconds")) not in (None, remaining):
        length += f"; counted as {wording.duration(predicted)}"
    return {
        "learning": "urgency {urgency:g} x gain {gain:g} / iteration {iteration:g}".format(
            **factors
        ),
        "deadline": "none ahead" if slack is None else f"{wording.duration(slack)} to spare",
        "remaining": length,
        "waiting": f"{wording.duration(factors['waited_seconds'])} in the queue",
        "graph": "from the tasks that depend on its first one",
    }
