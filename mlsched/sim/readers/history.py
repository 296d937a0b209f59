"""A cluster's own past, as `history export` writes it: its settings, nodes and finished jobs."""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from mlsched.errors import BadInput
from mlsched.model import ids, values
from mlsched.model.family import Speed
from mlsched.model.settings import parse_settings
from mlsched.model.spec import Shape
from mlsched.model.wording import CSV_GUARD
from mlsched.scheduling.predict.speed import SPEEDS_KEPT, SpeedModel
from mlsched.sim.gpu_types import faster
from mlsched.sim.readers.table import Row, Table
from mlsched.sim.trace import (
    MAX_CORES,
    MAX_GPUS,
    MAX_NODES,
    Machine,
    StepTime,
    Trace,
    TraceJob,
    Work,
    gang,
    lasting,
)
from mlsched.spec.graph import MAX_TASKS
from mlsched.spec.options import gpu_types
from mlsched.spec.validation import validate

FORMAT = 1
COLUMNS = ("record", "id", "submitted_at", "run_seconds", "cpus", "gpus")
_SPEED_LIMITS = ((1, 0, 1, 1e-9), (MAX_TASKS, MAX_TASKS, MAX_TASKS, 1e12))
_Size = Annotated[int, msgspec.Meta(ge=0, le=values.MAX_MIB)]
_Ratio = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]
T = TypeVar("T")


def read(table: Table, profiles: Path | None) -> Trace:
    trace = Trace("history", [])
    names: set[str] = set()
    for row in table:
        record = row.parse("record", values.choice("format", "setting", "node", "job"))
        if record == "format" and row.whole("value") > FORMAT:
            raise row.fail("a newer mlsched wrote it; upgrade this one")
        if record == "setting":
            given: dict[str, object] = {row.text("id"): _text(row, "value")}
            with suppress(BadInput):  # a spreadsheet may have given a number another spelling
                given[row.text("id")] = f"{row.number('value'):f}"
            trace.settings |= parse_settings(given, f"{table.path}: line {row.line}")
        elif record == "node":
            trace.machines.append(machine := _machine(row))
            if machine.name in names or len(names) == MAX_NODES:
                raise row.fail(f"a node is there twice, or there are more than {MAX_NODES}")
            names.add(machine.name)
        elif record == "job":
            trace.jobs.append(_job(row))
    return trace


def _text(row: Row, column: str) -> str:
    return row.text(column).removeprefix(CSV_GUARD)


def _optional(row: Row, column: str, read: Callable[..., T], *limits: Any) -> T | None:
    return read(column, *limits) if row.text(column) else None


def _pairs(text: str) -> dict[str, str]:
    return values.pairs(json.loads(text))


def _series(text: str) -> list[float]:
    return [values.number(word.replace(",", ".")) for word in text.strip("[]").split()]


def _range(text: str) -> tuple[int, int]:
    return values.span(0, MAX_TASKS)(text.strip("[]").split())


def _speeds(text: str) -> tuple[Speed, ...]:
    numbers = _series(text)
    fours = [numbers[start : start + 4] for start in range(0, len(numbers), 4)]
    sound = (
        len(each) == 4
        and all(low <= n <= high for n, low, high in zip(each, *_SPEED_LIMITS, strict=True))
        for each in fours
    )
    if not (0 < len(fours) <= SPEEDS_KEPT and all(sound)):
        raise ValueError(f"expected workers, servers, nodes and seconds, up to {SPEEDS_KEPT} times")
    return tuple(Speed(int(w), int(s), int(n), None, seconds) for w, s, n, seconds in fours)


def _at_size(
    model: SpeedModel,
    speeds: tuple[Speed, ...],
    recorded: Shape,
    seconds: float,
    epochs: int,
    shape: Shape,
    nodes: Sequence[str],
) -> StepTime:
    """Scale the job's recorded time to another size, by its family's speeds."""
    nearest = min(speeds, key=lambda speed: math.dist(speed[:2], recorded[:2]))
    ratio = model.iteration_seconds(shape, len(set(nodes)))
    ratio /= model.iteration_seconds(recorded, nearest.nodes)
    return StepTime((seconds * ratio / epochs,) * epochs)


def _cards(text: str) -> tuple[tuple[str, int], ...]:
    return msgspec.json.decode(text, type=tuple[tuple[str, _Size], ...])


def _gpu_speeds(text: str) -> dict[str, float]:
    return msgspec.json.decode(text, type=dict[str, _Ratio])


def _machine(row: Row) -> Machine:
    cards = _optional(row, "cards", row.parse, _cards) or ()
    if cards and len(cards) != row.whole("gpus"):
        raise row.fail(f"gpus is {row.whole('gpus')}, and cards lists {len(cards)}")
    return Machine(
        row.parse("id", str).removeprefix(CSV_GUARD),
        row.whole("gpus", 0, MAX_GPUS),
        row.whole("cpus", 1, MAX_CORES),
        row.whole("mem_mib", 0, values.MAX_MIB),
        _optional(row, "gpu_mem_mib", row.whole, 0, values.MAX_MIB) or 0,
        tuple((_optional(row, "labels", row.parse, _pairs) or {}).items()),
        cards=cards,
    )


def _job(row: Row) -> TraceJob:
    name = row.parse("id", str).removeprefix(CSV_GUARD)
    spec = gang(
        name,
        _text(row, "family"),
        _optional(row, "workers", row.whole, 1, MAX_TASKS) or 1,
        servers=_optional(row, "servers", row.whole, 0, MAX_TASKS) or 0,
        gpus=row.whole("gpus"),
        cpus=_optional(row, "cpus", row.whole),
        gpu_mem_mib=_optional(row, "gpu_mem_mib", row.whole),
        gpu_types=_optional(
            row, "gpu_types", row.parse, lambda _: gpu_types(_text(row, "gpu_types"))
        )
        or (),
        mix_gpus=bool(_optional(row, "mix_gpus", row.parse, values.boolean)),
        least_card_mib=_optional(row, "least_card_mib", row.whole) or 0,
        mem_mib=_optional(row, "mem_mib", row.whole),
        time_seconds=_optional(row, "time_seconds", row.seconds),
        require=_optional(row, "labels", row.parse, _pairs) or {},
        preemptible=bool(_optional(row, "preemptible", row.parse, values.boolean)),
        resumes=_optional(row, "saves", row.parse, values.boolean) is not False,
        urgency=_optional(row, "urgency", row.whole, 1, 10) or 5,
        deadline_at=_optional(row, "deadline_at", row.moment),
        steps=_optional(row, "steps", row.whole, 1, 10**15),
        mode=_optional(row, "mode", row.parse, values.choice("min", "max")) or "min",
        worker_range=_optional(row, "worker_range", row.parse, _range),
        server_range=_optional(row, "server_range", row.parse, _range),
    )
    try:
        validate(spec)
    except BadInput as error:
        raise row.fail(str(error)) from None
    curve = _optional(row, "curve", row.parse, _series) or []
    last_step = _optional(row, "last_step", row.number, 0, 1e18) or len(curve)
    epochs = len(curve) or 1
    step_time = lasting(seconds := row.seconds("run_seconds"), epochs)
    if spec.is_resizable:
        speeds = row.parse("speeds", _speeds)
        step_time = partial(_at_size, SpeedModel(speeds), speeds, spec.shape, seconds, epochs)
    work = Work(
        step_time,
        steps_per_epoch=last_step / epochs,
        training=curve,
        startup_seconds=_optional(row, "startup_seconds", row.seconds) or 0.0,
        by_gpu_type={
            gpu_type: partial(faster, step_time, times)
            for gpu_type, times in (
                _optional(row, "gpu_speeds", row.parse, _gpu_speeds) or {}
            ).items()
        },
    )
    user = ids.tidy_name(_text(row, "user").lower() or "trace")
    return TraceJob(name, user, row.moment("submitted_at"), spec, work)
