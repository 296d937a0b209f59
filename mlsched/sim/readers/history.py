"""A cluster's own past, as `history export` writes it: its settings, nodes and finished jobs."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from mlsched.errors import BadInput
from mlsched.model import ids, values
from mlsched.model.graph import MAX_TASKS
from mlsched.model.settings import parse_settings
from mlsched.model.spec import validate
from mlsched.sim.readers.clusters import MAX_CORES, MAX_GPUS, MAX_NODES
from mlsched.sim.readers.table import Row, Table
from mlsched.sim.trace import Machine, Trace, TraceJob, Work, gang, lasting

FORMAT = 1
COLUMNS = ("record", "id", "submitted_at", "run_seconds", "cpus", "gpus")
#: Written before a text that a spreadsheet would take for a formula.
GUARD = "'"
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
    return row.text(column).removeprefix(GUARD)


def _optional(row: Row, column: str, read: Callable[..., T], *limits: Any) -> T | None:
    return read(column, *limits) if row.text(column) else None


def _pairs(text: str) -> dict[str, str]:
    return values.pairs(json.loads(text))


def _series(text: str) -> list[float]:
    return [values.number(word.replace(",", ".")) for word in text.strip("[]").split()]


def _machine(row: Row) -> Machine:
    return Machine(
        row.parse("id", str).removeprefix(GUARD),
        row.whole("gpus", 0, MAX_GPUS),
        row.whole("cpus", 1, MAX_CORES),
        row.whole("mem_mib", 0, values.MAX_MIB),
        _optional(row, "gpu_mem_mib", row.whole, 0, values.MAX_MIB) or 0,
        tuple((_optional(row, "labels", row.parse, _pairs) or {}).items()),
    )


def _job(row: Row) -> TraceJob:
    name = row.parse("id", str).removeprefix(GUARD)
    spec = gang(
        name,
        _text(row, "family"),
        _optional(row, "workers", row.whole, 1, MAX_TASKS) or 1,
        servers=_optional(row, "servers", row.whole, 0, MAX_TASKS) or 0,
        gpus=row.whole("gpus"),
        cpus=_optional(row, "cpus", row.whole),
        gpu_mem_mib=_optional(row, "gpu_mem_mib", row.whole),
        mem_mib=_optional(row, "mem_mib", row.whole),
        time_seconds=_optional(row, "time_seconds", row.seconds),
        require=_optional(row, "labels", row.parse, _pairs) or {},
        preemptible=bool(_optional(row, "preemptible", row.parse, values.boolean)),
        urgency=_optional(row, "urgency", row.whole, 1, 10) or 5,
        deadline_at=_optional(row, "deadline_at", row.moment),
        steps=_optional(row, "steps", row.whole, 1, 10**15),
        mode=_optional(row, "mode", row.parse, values.choice("min", "max")) or "min",
    )
    try:
        validate(spec)
    except BadInput as error:
        raise row.fail(str(error)) from None
    curve = _optional(row, "curve", row.parse, _series) or []
    last_step = _optional(row, "last_step", row.number, 0, 1e18) or len(curve)
    epochs = len(curve) or 1
    work = Work(
        lasting(row.seconds("run_seconds"), epochs),
        steps_per_epoch=last_step / epochs,
        training=curve,
        startup_seconds=_optional(row, "startup_seconds", row.seconds) or 0.0,
    )
    user = ids.tidy_name(_text(row, "user").lower() or "trace")
    return TraceJob(name, user, row.moment("submitted_at"), spec, work)
