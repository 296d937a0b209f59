"""What Slurm's options for a new job mean here. Each of Slurm's nodes becomes a worker."""

import os
import re
import socket
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from mlsched.api.request import Request, prepare
from mlsched.api.session import Session
from mlsched.errors import BadInput
from mlsched.model import values as plain
from mlsched.model.messages import Signal
from mlsched.model.node import NodeSpec
from mlsched.model.spec import BatchScript
from mlsched.scheduling.resources.fit import accepts
from mlsched.slurm import dependencies, flags, resources, selectors, values
from mlsched.slurm.options import Options, UsageError
from mlsched.spec.arrays import parse_selection
from mlsched.spec.options import merge_options

Origin = Literal["submit", "sbatch", "srun", "salloc"]
#: What a job keeps as it was given, for its variables, its steps and `squeue`.
_KEPT = (
    *("account", "qos", "partition", "constraint", "comment", "wckey", "dependency"),
    *("ntasks-per-node", "ntasks-per-gpu", "cpus-per-gpu", "mem-per-cpu", "mem-per-gpu", "gres"),
    *("gpus", "gpus-per-node", "gpu-bind", "distribution", "overcommit", "nodelist", "exclude"),
)
_WARNING_SECONDS = 60


class Translation(NamedTuple):
    options: dict[str, Any]
    #: Spec fields that have no option.
    fields: dict[str, Any]
    singleton: bool
    #: What is ignored or differs, for the user to read.
    notes: list[str]


def make_request(
    session: Session,
    origin: Origin,
    options: Options,
    command: Sequence[str],
    script_text: str | None,
    own_options: dict[str, Any],
) -> tuple[Request, list[str]]:
    """Returns the request, and notes. mlsched's own options override Slurm's."""
    cluster = session.overview(max_age_seconds=2)
    nodes = [
        n.spec for n in cluster.nodes.values() if accepts(n.spec, session.user, cluster.roster)
    ]
    found = translate(origin, options, command[0], nodes, cluster.now)
    overridden = {f"{name}_per_task": None for name in ("cpus", "gpus") if name in own_options}
    fields = found.fields | {"script": replace(found.fields["script"], **overridden)}
    fields["apart"] = fields["apart"] and "workers" not in own_options
    request = prepare(command, merge_options(found.options, own_options), script_text, **fields)
    if found.singleton:
        request = request._replace(spec=dependencies.after_namesakes(session, request.spec))
    return request, found.notes


def translate(
    origin: Origin, options: Options, program: str, nodes: Sequence[NodeSpec], now: float
) -> Translation:
    """`mlsched submit` takes scripts that were written for other clusters, and so forgives more."""
    notes = list(flags.review("sbatch" if origin == "submit" else origin, options))
    selector, unknown = selectors.select(options, nodes)
    gpu_type, untyped = selectors.gpu_type(options, nodes)
    for given, problem, part in (*unknown, *untyped):
        if origin != "submit":
            raise BadInput(f"{given.place}{given.text}: {problem}")
        notes.append(f"{given.place}ignored: {part or given.text}; {problem.rpartition('; ')[2]}")
    options = Options(
        each for each in options if not any(u.given == each and not u.part for u in unknown)
    )
    nodes = [node for node in nodes if node.matches(selector)]
    if gpu_type:
        nodes = [node.with_only([gpu_type]) for node in nodes]
    size = resources.choose(options, nodes)
    is_apart = origin != "submit" or not nodes or sum(map(size.fits, nodes)) >= size.nodes
    if size.nodes > 1 and not is_apart:
        notes.append(f"the cluster has no {size.nodes} such nodes, so workers share one")
    if (total := resources.gpu_count(options, "gpus")) and size.gpus * size.nodes > total:
        notes.append(f"{size.gpus * size.nodes} GPUs are booked, as all nodes get the same")
    try:
        after = options.get("dependency", dependencies.parse) or dependencies.Dependencies({})
    except UsageError as error:  # Slurm's controller finds these, so the exit status is another
        raise BadInput(str(error)) from None
    given_options = {
        "workers": size.nodes if size.nodes > 1 else None,
        "cpus": size.cpus,
        "gpus": size.gpus,
        "gpu_type": gpu_type if size.gpus else None,
        "mem": size.mem_mib,
        "name": options.get("job-name", _name) or _name(os.path.basename(program) or program),
        "time": options.get("time", values.seconds),
        "array": options.get("array", lambda text: parse_selection(text) and text),
        "hold": "hold" in options,
        "preemptible": "requeue" in options or (False if "no-requeue" in options else None),
        "urgency": options.get("nice", _urgency),
        "after": list(after.conditions) or None,
        **_environment(origin, options),
    }
    begin_at = options.get("begin", lambda text: values.moment(text, now, ahead=True))
    fields = {
        "script": _script(origin, options, size),
        "conditions": {job: each for job, each in after.conditions.items() if each},
        "after_any": after.is_any_enough,
        "selector": tuple(selector),
        "apart": is_apart and size.nodes > 1,
        "exclusive": "exclusive" in options,
        "begin_at": begin_at if begin_at and begin_at > now else None,
    }
    chosen = {name: value for name, value in given_options.items() if value is not None}
    return Translation(chosen, fields, after.singleton, notes)


def _name(text: str) -> str:
    return plain.text(200)(text[:200])


def _urgency(nice: str) -> int:
    """A step down for each digit, from Slurm's default of 100."""
    number = plain.whole(-(2**31), 2**31)(nice or 100)
    steps = min(4, max(1, len(str(abs(number))) - 1)) if number else 0
    return 5 - steps if number > 0 else 5 + steps


def _warning(text: str) -> tuple[Signal, float]:
    if not (match := re.fullmatch(r"(?:([BR]{1,2}):)?(\w+)(?:@([0-9]{1,5}))?", text, re.I)):
        raise ValueError("expected [B:]SIGNAL[@SECONDS]")
    number, is_batch = values.signal_number(match[2]), "B" in (match[1] or "").upper()
    return Signal(number, "script" if is_batch else "steps"), int(match[3] or _WARNING_SECONDS)


def _script(origin: Origin, options: Options, size: resources.Resources) -> BatchScript:
    def file(name: str) -> str | None:
        return options.get(name, plain.text(4096)) if origin != "srun" else None

    kept = (name for name in _KEPT if name in options)
    return BatchScript(
        size.tasks,
        options.get("cpus-per-task", values.count),
        size.gpus_per_task,
        file("output"),
        file("error"),
        options.get("open-mode", plain.choice("append", "truncate")) == "append",
        counts_tasks=any(f"ntasks{end}" in options for end in ("", "-per-node", "-per-gpu"))
        or ("gpus" in options and "gpus-per-task" in options),
        input=file("input"),
        origin=origin,
        warning=options.get("signal", _warning),
        may_requeue="no-requeue" not in options,
        given={name: options.get(name, _shown) or "" for name in kept},
    )


def _shown(text: str) -> str:
    return text and plain.text(1000)(text[:1000])


def _environment(origin: Origin, options: Options) -> dict[str, Any]:
    variables = {"SLURM_SUBMIT_HOST": socket.gethostname()}
    found: dict[str, Any] = {"env": variables}
    if folder := options.get("chdir", plain.text(4096)):
        found["cwd"], variables["SLURM_SUBMIT_DIR"] = folder, os.getcwd()
    if origin != "srun" and (export := options.get("export", values.export)):
        keeps_all, exported = export
        variables |= plain.pairs(exported) | {"SLURM_EXPORT_ENV": options.text("export")}
        variables.pop("CUDA_VISIBLE_DEVICES", None)
        found["node_env"] = None if keeps_all else True
    return found
