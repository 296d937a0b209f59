"""Where a job's curve is heading, and what a stop rule would have saved, as plain data."""

import math
from typing import Any

from mlsched.model.family import Family
from mlsched.model.job import Job
from mlsched.scheduling.predict import hindsight, phases, remaining, stopping, traces
from mlsched.scheduling.predict.forecast import MIN_POINTS, forecast
from mlsched.scheduling.predict.outlook import outlook
from mlsched.scheduling.predict.plateaus import TOLERANCE


def forecast_view(job: Job, family: Family) -> dict[str, Any] | None:
    """Forecast the metric's trend at `step`, and the best value that the whole run will reach."""
    run = traces.judged_run(job, family)
    if not run or len(run.points) < MIN_POINTS or job.state.finished or job.spec.persistent:
        return None
    points, sign = run.points, 1 if job.spec.mode == "min" else -1
    trend = forecast(points, len(points) / (run.share or 0.5))
    ahead = outlook(run, traces.comparable(family, run))
    limit = 0.0 if min(points) > 0 else run.limit or -math.inf
    least, best, most = (
        sign * max(limit, run.best - ahead.gain(chance) * run.scale) for chance in (0.95, 0.5, 0.05)
    )
    return {
        "phase": phases.phase(points).value,
        "step": round(
            max(0.0, run.origin) + run.total if run.total else 2 * (job.progress.step or 0)
        ),
        "value": sign * trend.value,
        "deviation": trend.doubt,
        "best": best,
        "low": min(least, most),
        "high": max(least, most),
        "gain_chance": ahead.chance(TOLERANCE),
        "risk": stopping.risk(run),
        "is_open_ended": not run.total,
        "caution": (caution := stopping.caution(job, run, family)) and caution.value,
    }


def forecast_text(job: Job, ahead: dict[str, Any]) -> list[str]:
    """The forecast in sentences, for `why` and the dashboard."""
    end = "its end" if ahead["is_open_ended"] else f"step {ahead['step']}"
    lines = [
        f"best {job.progress.decisive.name or job.spec.metric} by {end}: {ahead['best']:.4g}, "
        f"and 9 times in 10 from {ahead['low']:.4g} to {ahead['high']:.4g}",
        f"chance of gaining over 1%: {_percent(ahead['gain_chance'])}",
    ]
    if "converged" in (job.spec.stop, job.spec.under_load):
        lines[-1] += f"; it counts as converged below {_percent(ahead['risk'])}"
    if ahead["caution"] and ahead["gain_chance"] < 0.5:
        lines.append(f"but it may yet leap, so no rule stops it now: {ahead['caution']}")
    return lines


def _percent(chance: float) -> str:
    if not 0.001 <= chance <= 0.99:
        return "over 99%" if chance > 0.99 else "under 0.1%"
    return f"{100 * chance:.2g}%"


def hindsight_view(job: Job, family: Family, now: float) -> dict[str, Any] | None:
    """Where `--stop converged` would have ended a job that has no rule, and what that had saved."""
    if job.spec.has_rule or job.spec.persistent or not hindsight.can_replay(job):
        return None
    if not (found := hindsight.stop_of(job, family)):
        return {"step": None, "best": job.progress.best, "saved_seconds": 0.0}
    step, best = found
    later = ((job.progress.step or 0) - step) * (job.progress.seconds_per_step or 0)
    saved = (
        min(later, job.run_seconds(now))
        if job.state.finished
        else later + (remaining.seconds_at_own_speed(job) or 0)
    )
    return {"step": round(step), "best": best, "saved_seconds": round(saved, 3)}
