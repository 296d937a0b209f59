"""Gavel's traces (Narayanan et al., OSDI 2020): steps of a job type, at its speed on each GPU."""

import json
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from mlsched.errors import BadInput
from mlsched.model import wording
from mlsched.model.spec import Shape
from mlsched.sim.readers import cells
from mlsched.sim.readers.table import Table, between, fold, head, read_text
from mlsched.sim.trace import StepTime, Trace, TraceJob, Work, gang
from mlsched.spec.graph import MAX_TASKS

SPEEDS_FILE = "simulation_throughputs.json"
#: The file has no header. These are its fields.
COLUMNS = ("job_type", "command", "steps_flag", "needs_data", "total_steps", "arrival_time", "gpus")
#: A job reports its step this many times.
REPORTS = 50

#: The first is for a cluster whose GPUs have no types.
_GPU_TYPES = ("v100", "p100", "k80")

#: Steps per second, by job type and GPU count.
_Speeds = dict[str, dict[int, float]]


def _is_number(text: str, separator: str) -> bool:
    try:
        cells.number(text.strip(), cells.Style(separator))
    except ValueError:
        return False
    return True


def find(path: Path, text: str) -> Table | None:
    if table := Table.find(path, text, (COLUMNS[0], *COLUMNS[4:])):
        return table
    for line, separator, content in head(text):
        # Two numbers of the three will do, so that a bad first row is named and not skipped.
        numbers = sum(_is_number(cell, separator) for cell in content[4:7])
        if numbers >= 2 and content[2].strip().startswith("-"):
            return Table(path, text, separator, [*COLUMNS, *[""] * (len(content) - 7)], line - 1)
    return None


def _read_speeds(path: Path) -> dict[str, _Speeds]:
    """By type of GPU. With `_unconsolidated` after it, those across several nodes."""
    tables: dict[str, _Speeds] = {}
    try:
        content = json.loads(read_text(path))
        for kind in (name + ending for name in _GPU_TYPES for ending in ("", "_unconsolidated")):
            table = tables.setdefault(kind, {})
            for key, partners in (
                content[kind] if "v100" in kind else content.get(kind, {})
            ).items():
                match = re.fullmatch(r"\('(.*)', (\d+)\)", key)
                if match and 0 < (speed := float(partners["null"])) < 1e12:
                    table.setdefault(fold(match[1]), {})[max(1, int(match[2]))] = speed
    except BadInput:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BadInput(f"{path}: not Gavel's table of speeds ({error!r})") from None
    return tables


def _speed(measured: dict[int, float], gpus: int) -> float:
    """Interpolate between the measured GPU counts, and scale in proportion beyond them."""
    counts = sorted(measured)
    (speed,) = between(counts, gpus, lambda index: [measured[counts[index]]])
    return speed * gpus / min(max(gpus, counts[0]), counts[-1])


def _step_time(
    steps: int,
    together: dict[int, float],
    apart: dict[int, float],
    shape: Shape,
    nodes: Sequence[str],
) -> StepTime:
    speed = _speed(apart if len(set(nodes)) > 1 else together, shape.workers)
    return StepTime((steps / speed / REPORTS,) * REPORTS)


def read(table: Table, profiles: Path | None) -> Trace:
    path = profiles or table.path.parent
    path = path / SPEEDS_FILE if path.is_dir() else path
    if not path.exists():
        raise BadInput(f"a Gavel trace needs {SPEEDS_FILE}; give its folder with --profiles")
    speeds = _read_speeds(path)
    together = speeds[_GPU_TYPES[0]]
    trace, scaled = Trace("Gavel", []), 0
    for row in table:
        steps, gpus = row.whole("total_steps", 1), row.whole("gpus", 1, MAX_TASKS)
        if (kind := fold(row.text("job_type"))) not in together:
            raise row.fail(f"{path.name} has no job type {wording.excerpt(row.text('job_type'))}")
        most = max(together[kind])
        scaled += gpus > most
        by_gpu_type = {
            gpu: partial(
                _step_time, steps, own, own | speeds[f"{gpu}_unconsolidated"].get(kind, {})
            )
            for gpu in _GPU_TYPES
            if (own := speeds[gpu].get(kind))
        }
        cannot_run = any(speeds[gpu] and gpu not in by_gpu_type for gpu in _GPU_TYPES)
        name, span = str(len(trace.jobs)), (1, most) if gpus <= most > 1 else None
        spec = gang(
            name,
            kind,
            gpus,
            steps=steps,
            worker_range=span,
            gpu_types=tuple(by_gpu_type) * cannot_run,
        )
        work = Work(by_gpu_type[_GPU_TYPES[0]], steps / REPORTS, by_gpu_type=by_gpu_type)
        trace.jobs.append(TraceJob(name, "trace", row.moment("arrival_time"), spec, work))
    if scaled:
        trace.notes.append(
            f"{wording.count(scaled, 'job')} had no speed for their GPU count, "
            "and got the nearest count's in proportion"
        )
    return trace
