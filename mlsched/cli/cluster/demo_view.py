"""The demo's live table. Without a terminal it prints a line for each event."""

import math
import time
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.table import Table

from mlsched.cli.terminal import say
from mlsched.model.job import Job, Reason, State

_BARS = "▁▂▃▄▅▆▇█"
_WIDTH = 20
_STYLES = {
    State.RUNNING: "green",
    State.STOPPING: "yellow",
    State.FAILED: "red",
    State.SUSPENDED: "yellow",
    State.QUEUED: "dim",
}


def sparkline(points: list[float]) -> str:
    """Draw the points on a log scale, so that a small loss can still be seen to fall."""
    count = min(_WIDTH, len(points))
    chosen = [points[i * (len(points) - 1) // max(1, count - 1)] for i in range(count)]
    logs = [math.log(max(point, 1e-9)) for point in chosen]
    low, high = min(logs, default=0), max(logs, default=0)
    return "".join(_BARS[round((value - low) / (high - low or 1) * 7)] for value in logs)


def _is_preempted(job: Job) -> bool:
    return (
        not job.state.finished and bool(job.attempts) and job.attempts[-1].stop is Reason.PREEMPTED
    )


def _describe(job: Job) -> str:
    if _is_preempted(job):
        return f"is preempted: its loss has flattened, and its priority is {job.priority.value:.2f}"
    if job.state is State.RUNNING:
        verb = "resumes" if len(job.attempts) > 1 else "starts"
        return f"{verb} at priority {job.priority.value:.2f}"
    if job.state is State.SUCCEEDED and job.reason:
        return f"stopped early at epoch {job.progress.step:g} ({job.reason})"
    return job.state.value if job.state.finished else ""


class LiveView:
    def __init__(self) -> None:
        console = Console(stderr=True)
        self._live = Live(console=console, auto_refresh=False) if console.is_terminal else None
        self._began = time.monotonic()
        self._told: dict[str, tuple[int, str]] = {}

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._tell(job)
        if self._live:
            self._live.update(_table(jobs), refresh=True)

    def _tell(self, job: Job) -> None:
        phase = "preempted" if _is_preempted(job) else job.state
        if self._told.get(job.id) != (len(job.attempts), phase) and (text := _describe(job)):
            self._told[job.id] = (len(job.attempts), phase)
            say(f"{time.monotonic() - self._began:5.1f}s  {job.spec.name} {text}")


def _table(jobs: list[Job]) -> Table:
    table = Table(
        "MODEL", "STATE", "NODE", "PRIORITY", "EPOCH", "METRIC", "CURVE", box=None, pad_edge=False
    )
    for job in jobs:
        curve = job.progress.training if job.progress.training.points else job.progress.validation
        table.add_row(
            job.spec.name,
            job.reason or job.state,
            job.attempt.tasks[0].allocation.node if job.attempt else "",
            "" if job.state.finished else f"{job.priority.value:.2f}",
            f"{job.progress.step or 0:g}/{job.spec.steps}",
            "" if curve.last is None else f"{job.spec.metric} {curve.last:.4f}",
            sparkline(curve.points),
            style=_STYLES.get(job.state),
        )
    return table
