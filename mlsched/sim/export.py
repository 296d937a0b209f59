"""Writing a cluster's past as a trace, which `readers/history.py` reads."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TextIO

from mlsched.model.family import Family
from mlsched.model.job import Job
from mlsched.model.node import DECLARED, NodeSpec
from mlsched.model.settings import KEYS, Settings
from mlsched.model.spec import Shape
from mlsched.model.wording import csv_cell
from mlsched.scheduling.lifecycle import eviction
from mlsched.scheduling.predict.gpu_speeds import estimates
from mlsched.scheduling.predict.speed import SpeedModel
from mlsched.scheduling.resources.gpu_types import GpuTypes, survey
from mlsched.sim.readers.history import FORMAT

_COLUMNS = (
    *("record", "id", "user", "name", "family", "state", "submitted_at", "started_at"),
    *("finished_at", "run_seconds", "startup_seconds", "workers", "servers", "cpus", "gpus"),
    *("gpu_mem_mib", "mem_mib", "time_seconds", "preemptible", "urgency", "deadline_at", "steps"),
    *("last_step", "mode", "labels", "value", "curve", "worker_range", "server_range", "speeds"),
    *("saves", "cards", "gpu_types", "mix_gpus", "least_card_mib", "gpu_speeds"),
)
#: The settings that bear on scheduling, by the start of their keys.
_SCHEDULING = (
    "placement",
    "migration",
    "turn",
    "reserve_after",
    "min_run",
    "mlf.",
    "auto.",
    "tiresias.",
)


def write_history(
    file: TextIO,
    jobs: Iterable[Job],
    nodes: Iterable[NodeSpec],
    settings: Settings,
    family: Callable[[Job], Family],
) -> None:
    writer = csv.DictWriter(file, _COLUMNS, lineterminator="\n")
    writer.writeheader()
    kinds = survey(nodes := list(nodes))
    for row in (
        *_settings(settings),
        *map(_node, nodes),
        *(_job(job, _gpu_speeds(job, family, kinds)) | _sizes(job, family) for job in jobs),
    ):
        writer.writerow({column: csv_cell(value) for column, value in row.items()})


def _settings(settings: Settings) -> Iterator[dict[str, object]]:
    yield {"record": "format", "value": FORMAT}
    for key, (field, _) in KEYS.items():
        if key.startswith(_SCHEDULING) and (value := getattr(settings, field)) is not None:
            shown = "/".join(f"{v:f}" for v in value) if isinstance(value, tuple) else value
            yield {"record": "setting", "id": key, "value": shown}


def _node(node: NodeSpec) -> dict[str, object]:
    cards = [(name, gpu.mem_mib) for name, gpu in zip(node.gpu_types, node.gpus, strict=True)]
    return {
        "record": "node",
        "id": node.name,
        "cpus": len(node.cpus),
        "gpus": len(node.gpus),
        "gpu_mem_mib": min((gpu.mem_mib for gpu in node.gpus), default=None),
        "mem_mib": node.mem_mib,
        "labels": json.dumps(node.labels) if node.labels else None,
        "cards": json.dumps(cards) if set(node.gpu_types) - {DECLARED} else None,
    }


def _gpu_speeds(job: Job, family: Callable[[Job], Family], kinds: GpuTypes) -> dict[str, float]:
    """Its measured speed on each type of GPU, against the type on which it ended."""
    last = job.attempts[-1].gpu_type if job.attempts else ""
    if last in ("", DECLARED):
        return {}
    found = estimates(job, family(job), kinds) if len(kinds) > 1 else {}
    if last not in found or not found[last].is_measured:
        return {last: 1.0}
    measured = {name: each.speed for name, each in found.items() if each.is_measured}
    return {last: 1.0} | {name: round(each / measured[last], 4) for name, each in measured.items()}


def _job(job: Job, gpu_speeds: dict[str, float]) -> dict[str, object]:
    spec, progress = job.spec, job.progress
    ends = [(a, a.finished_at or a.placed_at) for a in job.attempts]
    held = [end - a.placed_at - a.suspended_seconds(end) for a, end in ends]
    curve = progress.training.points or progress.validation.points
    # Each start costs what came before the first report, less the work that led to that report.
    to_first = min((a.startup_seconds for a in job.attempts if a.startup_seconds), default=0.0)
    startup = max(0.0, to_first - sum(held) / max(1, len(curve)))
    copied = ("name", "family", "workers", "servers", "cpus", "gpus", "gpu_mem_mib", "mem_mib")
    copied_too = ("time_seconds", "preemptible", "urgency", "deadline_at", "steps", "mode")
    return {
        "record": "job",
        **{name: getattr(spec, name) for name in (*copied, *copied_too)},
        "id": job.id,
        "user": job.user,
        "state": job.state.value,
        "submitted_at": job.submitted_at,
        "started_at": job.started_at,
        "finished_at": job.finished_at,
        # A job that was resized is replayed at its last size and on its last type of GPU.
        "run_seconds": sum(
            max(0.0, seconds - startup)
            * attempt.workers
            / spec.workers
            * gpu_speeds.get(attempt.gpu_type, 1.0)
            for seconds, attempt in zip(held, job.attempts, strict=True)
        ),
        "startup_seconds": startup,
        "last_step": None if progress.step is None else max(0.0, progress.step),
        "labels": json.dumps(spec.require) if spec.require else None,
        "curve": _series(curve),
        "saves": eviction.saves(job),
        "gpu_types": ",".join(spec.gpu_types) or None,
        "mix_gpus": spec.mix_gpus or None,
        "least_card_mib": spec.least_card_mib or None,
        "gpu_speeds": json.dumps(gpu_speeds) if gpu_speeds else None,
    }


def _sizes(job: Job, family: Callable[[Job], Family]) -> dict[str, object]:
    """The size ranges of a resizable job, and its family's speed at each size."""
    spec = job.spec
    if not (spec.is_resizable and (known := family(job).speeds)):
        return {}
    last = job.attempts[-1].gpu_type if job.attempts else ""
    speeds = tuple(each for each in known if each.gpu_type == last) or known
    # Use the job's final batch size, since a replay does not change it.
    model = SpeedModel(speeds)
    seconds = {
        s[:3]: model.iteration_seconds(Shape(*s[:2], spec.batch or speeds[-1].batch), s.nodes)
        for s in speeds
    }
    return {
        "worker_range": _series(spec.worker_range),
        "server_range": _series(spec.server_range),
        "speeds": _series([n for size, each in seconds.items() for n in (*size, each)]),
    }


def _series(numbers: Sequence[float] | None) -> str | None:
    return f"[{' '.join(f'{number:.5g}' for number in numbers)}]" if numbers else None
