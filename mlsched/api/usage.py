"""What each user has used, holds and may hold."""

from collections import defaultdict
from typing import Any

from msgspec.structs import asdict

from mlsched.api.session import Session
from mlsched.model.job import Job
from mlsched.model.overview import Overview
from mlsched.model.shares import DAY_SECONDS, Amount, FairShareUsage, Quota
from mlsched.scheduling.resources.accounts import allocated
from mlsched.store import use

FIELDS = (
    *("user", "gpu_hours", "core_hours", "running", "queued", "gpus", "cpus", "lead_seconds"),
    *("quota_gpus", "quota_cpus", "quota_jobs", "saved_gpu_hours", "saved_core_hours"),
    *("idle_gpu_hours", "gpu_use", "gpu_mem_use", "cpu_use", "mem_use"),
)
#: What the nodes measure the use of.
METERED = ("gpu", "gpu_mem", "cpu", "mem")
_HOURS = {
    "gpus": "gpu_hours",
    "cpus": "core_hours",
    "saved_gpus": "saved_gpu_hours",
    "saved_cpus": "saved_core_hours",
    "idle_gpus": "idle_gpu_hours",
}


def usage_views(
    session: Session, cluster: Overview, unfinished: list[Job], since: float = 0.0
) -> list[dict[str, Any]]:
    """Return a row for each user. Hours count from the start of the UTC day of `since`."""
    running = [(job, job.attempt) for job in unfinished if job.attempt and job.holds_devices]
    so_far = use.total(
        (job.user, allocated(job), attempt.rebooked_at or attempt.placed_at, cluster.now)
        for job, attempt in running
    )
    seconds = [*use.read(session.connection).items(), *so_far.items()]
    users = {user for (_, user, _), _ in seconds} | {job.user for job in unfinished}
    views = {user: _blank(user, cluster) for user in sorted({*users, *cluster.roster.quotas})}
    sums = defaultdict[tuple[str, str], float](float)
    for (day, user, kind), amount in seconds:
        if day >= since // DAY_SECONDS:
            sums[user, kind] += amount
    for user, view in views.items():
        view |= {field: sums[user, kind] / 3600 for kind, field in _HOURS.items()}
        for kind in METERED:
            booked = sums[user, f"{kind}_booked"]
            view[f"{kind}_use"] = round(sums[user, f"{kind}_used"] / booked, 3) if booked else None
    for job in unfinished:
        view, held = views[job.user], allocated(job) if job.holds_devices else Amount()
        view["queued"] += job.state.is_waiting
        for field, amount in zip(("gpus", "cpus", "running"), held, strict=True):
            view[field] = round(view[field] + amount, 6)
    return list(views.values())


def _blank(user: str, cluster: Overview) -> dict[str, Any]:
    quota = cluster.roster.quotas.get(user, Quota())
    excess = round(cluster.fair_shares.users.get(user, FairShareUsage()).excess, 1)
    limits = {f"quota_{name}": limit for name, limit in asdict(quota).items()}
    return dict.fromkeys(FIELDS, 0) | {"user": user, "lead_seconds": excess} | limits
