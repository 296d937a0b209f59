"""From a command and its options to a spec."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from mlsched.errors import BadInput
from mlsched.model import metrics
from mlsched.model.spec import JobSpec, TaskSpec
from mlsched.spec import moments, mpirun
from mlsched.spec.validation import FIELDS, parse_command, validate

_SCRIPT = re.compile(r"\S+\.(py|sh|bash|r|jl|lua|ipynb)", re.IGNORECASE)
#: Clocks differ, and typing takes a while.
_JUST_PASSED_SECONDS = 300


def _script(command: Sequence[str]) -> str:
    """The part of a command that says which program this is."""
    for before, word in zip(("", *command), command, strict=False):
        if before == "-m" or _SCRIPT.fullmatch(word):
            return word[-200:]
    return command[0][-200:]


def deadline_at(deadline: float | datetime, now: float) -> float:
    if (at := moments.timestamp(deadline, now)) <= now:
        raise BadInput(f"--deadline {deadline}: that time has passed")
    return at


def times_of(options: Mapping[str, Any], now: float) -> dict[str, float | None]:
    """The spec fields for `--begin` and `--deadline`, if those are given."""
    times: dict[str, float | None] = {}
    if (deadline := options.get("deadline")) is not None:
        times["deadline_at"] = deadline_at(deadline, now)
    if (begin := options.get("begin")) is not None:
        if (at := moments.timestamp(begin, now)) < now - _JUST_PASSED_SECONDS:
            raise BadInput(f"--begin {begin}: that time has passed")
        times["begin_at"] = at if at > now else None
    return times


def build_spec(
    command: object, options: Mapping[str, Any], cwd: str, now: float, **fields: Any
) -> JobSpec:
    """Make a checked spec from parsed options, and from `fields` that no option stands for."""
    tasks = options.get("tasks", ())
    if tasks and not command and all(task["command"] for task in tasks):
        command = tasks[0]["command"]
    words = parse_command(command)
    mpi = mpirun.parse(words) if options.get("launcher") == "mpi" else None
    script = _script(mpi.program if mpi else words)
    fields |= {field: options[name] for name, field in FIELDS.items() if name in options}
    fields["cwd"] = cwd
    fields.setdefault("name", script.rpartition("/")[2] or script)
    fields.setdefault("family", script)
    fields |= _implied(fields, options, now)
    if tasks:
        fields |= _graph_fields(tasks, options)
    elif options.keys() & {"servers", "batch", "launcher"}:
        fields.setdefault("worker_range", ((mpi and mpi.ranks) or 1,) * 2)
    spec = JobSpec(command=words, **fields)
    spec = spec.shaped(spec.least)
    validate(spec)
    return spec


def _implied(fields: Mapping[str, Any], options: Mapping[str, Any], now: float) -> dict[str, Any]:
    """The spec fields that options imply without naming them."""
    metric = fields.get("metric", "loss")
    mode = fields.get("mode") or metrics.natural_mode(metric)
    if not mode and (fields.get("stop", "never") != "never" or fields.get("under_load")):
        raise BadInput(f"is a higher or lower {metric} better? A stop rule needs --mode max or min")
    implied: dict[str, Any] = {"mode": mode or "min"}
    if options.keys() & {"gpu_mem", "gpu_type"}:
        implied["gpus"] = fields.get("gpus", 1)
    return implied | times_of(options, now)


def amend_spec(spec: JobSpec, options: Mapping[str, Any], now: float) -> JobSpec:
    """Apply changed options to a spec, for a rerun."""
    fields = {field: options[name] for name, field in FIELDS.items() if name in options}
    fields.pop("cwd", None)
    kept: dict[str, Any] = {"metric": spec.metric, "stop": spec.stop, "under_load": spec.under_load}
    # A `min` that was only the default for an unknown name must not decide a new stop rule.
    was_settled = spec.has_rule or spec.mode == "max" or metrics.natural_mode(spec.metric)
    if was_settled and "metric" not in options:
        kept["mode"] = spec.mode
    if spec.gpus:
        kept["gpus"] = spec.gpus
    if options.get("gpus") == 0 and "gpu_mem" not in options:
        fields["gpu_mem_mib"] = None
    if options.get("gpus") == 0 and "gpu_type" not in options:
        fields["gpu_types"] = ()
    if options.keys() & {"servers", "batch"} and not spec.worker_range:
        fields.setdefault("worker_range", (1, 1))
    if spec.script:
        overridden = {f"{name}_per_task": None for name in ("cpus", "gpus") if name in options}
        fields["script"] = replace(spec.script, **overridden)
    spec = replace(spec, **fields | _implied(kept | fields, options, now))
    validate(spec := spec.shaped(spec.least))
    return spec


def _graph_fields(tasks: list[dict[str, Any]], options: Mapping[str, Any]) -> dict[str, Any]:
    if "workers" in options or "servers" in options:
        raise BadInput("`tasks` lists every task, so it cannot go with --workers or --servers")
    traffic = [dict(task["sends"]) for task in tasks]
    for index, task in enumerate(tasks):
        for peer, mb in task["sends"].items():
            traffic[peer][index] = mb
    graph = tuple(
        TaskSpec(
            t["size"],
            tuple(t["sends"]),
            mb,
            t["name"],
            parse_command(t["command"]) if t["command"] else (),
        )
        for t, mb in zip(tasks, traffic, strict=True)
    )
    workers = sum(not task["server"] for task in tasks)
    return {"graph": graph, "worker_range": (workers, workers), "servers": len(tasks) - workers}
