"""What Slurm's `sacct -P` prints. A job becomes one worker for each of its nodes."""

import math
import re
from pathlib import Path

from mlsched.errors import BadInput
from mlsched.model import ids, values, wording
from mlsched.sim.readers.table import Row, Table
from mlsched.sim.trace import MAX_CORES, MAX_GPUS, Trace, TraceJob, Work, gang, lasting
from mlsched.spec.graph import MAX_TASKS

COLUMNS = ("JobID", "Submit")
RAW_COLUMNS = ("JobIDRaw", "Submit")
COMMAND = (
    "sacct -a -X -P -S START -o JobID,JobName,User,Submit,Start,End,ElapsedRaw,Timelimit,AllocTRES"
)
_NOT_YET = ("", "unknown", "none", "n/a")
_UNFINISHED = ("pending", "running", "suspended")


def _duration(text: str) -> float:
    """`[DAYS-][HOURS:]MINUTES:SECONDS`."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+(?:[.,]\d+)?)", text)):
        raise ValueError("expected a time such as 1-02:30:00")
    days, hours, minutes = (int(part or 0) for part in match.group(1, 2, 3))
    return ((days * 24 + hours) * 60 + minutes) * 60 + float(match[4].replace(",", "."))


def _count(text: str) -> int:
    """Slurm writes 2048 as 2K."""
    thousands = text.lower().endswith("k")
    return round(
        values.between(0, 1e9)(text[:-1] if thousands else text) * (1024 if thousands else 1)
    )


def _resources(text: str) -> dict[str, int]:
    """The totals in `cpu=8,gres/gpu=2,mem=32G,node=1`, or in the older `gpu:v100:2`."""
    found: dict[str, int] = {}
    typed_gpus = 0
    for part in re.split(r"[,;]", text.lower().replace(" ", "")):
        name, _, amount = part.rpartition("=" if "=" in part else ":")
        name = re.sub(r"^gres[/:]", "", name)
        if name == "mem":
            found[name] = values.size_mib(amount) if amount.strip("0kmgt") else 0
        elif name in ("cpu", "node", "gpu"):
            found[name] = _count(amount)
        elif name.startswith("gpu:"):
            typed_gpus += _count(amount)
    return {"gpu": typed_gpus, **found} if typed_gpus else found


def _request(row: Row) -> dict[str, int]:
    found: dict[str, int] = {}
    for name, columns in (
        ("cpu", ("AllocCPUS", "NCPUS", "ReqCPUS")),
        ("node", ("AllocNodes", "NNodes")),
    ):
        if column := next(filter(row.text, columns), None):
            found[name] = row.parse(column, _count)
    if column := next(filter(row.text, ("AllocGRES", "ReqGRES")), None):
        found["gpu"] = row.parse(column, _resources).get("gpu", 0) * found.get("node", 1)
    if column := next(filter(row.text, ("AllocTRES", "ReqTRES")), None):
        found |= row.parse(column, _resources)
    return found


def _run_seconds(row: Row, table: Table) -> float | None:
    """The job's run time, or None if it has not started or not ended."""
    if row.text("State").lower().startswith(_UNFINISHED) or any(
        table.has(column) and row.text(column).lower() in _NOT_YET for column in ("Start", "End")
    ):
        return None
    if row.text("ElapsedRaw"):
        return row.seconds("ElapsedRaw")
    if row.text("Elapsed") or not (table.has("Start") and table.has("End")):
        if not table.has("Elapsed"):
            raise row.fail(f"there is no Elapsed, nor Start and End; make it with: {COMMAND}")
        return row.parse("Elapsed", _duration)
    if (seconds := row.date("End") - row.date("Start")) < 0:
        raise row.fail("End is before Start; across a change of the clock, add ElapsedRaw")
    return seconds


def _job(row: Row, table: Table, job_id: str) -> TraceJob | None:
    """None for a job with no start or no end."""
    submitted_at, request = row.date("Submit"), _request(row)
    seconds = _run_seconds(row, table)
    if seconds is None or (not seconds and row.text("State").lower().startswith("cancelled")):
        return None
    nodes = max(1, request.get("node", 1))
    if request.get("gpu", 0) % nodes:  # unevenly spread, so a worker for each GPU
        nodes = request["gpu"]
    cores, gpus, mem_mib = (math.ceil(request.get(k, 0) / nodes) for k in ("cpu", "gpu", "mem"))
    if nodes > MAX_TASKS or cores > MAX_CORES or gpus > MAX_GPUS:
        raise row.fail(f"the limits are {MAX_TASKS} nodes, with {MAX_CORES} cores or GPUs each")
    limit = row.parse("Timelimit", _duration) if ":" in row.text("Timelimit") else None
    spec = gang(
        job_id,
        row.text("JobName").lower(),
        nodes,
        gpus=gpus,
        cpus=max(1, cores),
        mem_mib=mem_mib or None,
        time_seconds=limit if limit and limit <= values.MAX_SECONDS else None,
    )
    user = ids.tidy_name(row.text("User", "UID", "Account").lower() or "trace")
    return TraceJob(job_id, user, submitted_at, spec, Work(lasting(seconds)))


def read(table: Table, profiles: Path | None) -> Trace:
    """Years of accounting always hold some odd rows, so those are left out and named."""
    trace, incomplete, faults = Trace("Slurm", []), 0, list[BadInput]()
    table.unquoted_column, table.on_bad_row = "JobName", faults.append
    for row in table:
        try:
            if "." in (job_id := row.parse("JobID" if table.has("JobID") else "JobIDRaw", str)):
                continue  # a step of a job
            job = _job(row, table, job_id)
        except BadInput as error:
            faults.append(error)
        else:
            trace.jobs += filter(None, [job])
            incomplete += job is None
    if faults and not trace.jobs:
        raise faults[0]
    if faults:
        first = str(faults[0]).removeprefix(f"{table.path}: ")
        trace.notes.append(
            f"left out {wording.count(len(faults), 'unreadable row')}, as on {first}"
        )
    if incomplete:
        trace.notes.append(f"left out {wording.count(incomplete, 'job')} with no start or no end")
    if not any(map(table.has, ("AllocTRES", "ReqTRES", "AllocGRES", "ReqGRES"))):
        trace.notes.append("it has no AllocTRES column, so no job has a GPU")
    return trace
