"""The options of a job. The flag, the file key, the keyword and the docs all follow from here."""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Annotated, Any, Literal, NamedTuple, Protocol, TypedDict

from mlsched.errors import BadInput
from mlsched.model import arrays, values, wording
from mlsched.registry import LAUNCHERS
from mlsched.spec import moments
from mlsched.spec.arrays import parse_axes, parse_selection
from mlsched.spec.graph import MAX_TASKS, parse_tasks
from mlsched.spec.notifications import parse_target

REPEATED = ("env", "require", "after", "sweep", "mount", "gpu_type")
_SECRET = ("env", "webhook")
#: A host, a path, a tag and a digest.
_IMAGE = (
    r"(?a)(\w[\w.-]*(:[0-9]+)?/)?[a-z0-9][a-z0-9._/-]{0,254}"
    r"(:\w[\w.-]{0,127})?(@sha256:[0-9a-f]{64})?"
)


class Option(NamedTuple):
    parse: Callable[[object], object]
    #: How the value is shown in help; None for a switch.
    metavar: str | None
    help: str
    #: The field of the spec that holds it, where the name differs.
    field: str | None = None


class _Path(Protocol):
    def __fspath__(self) -> str: ...


def _metric_regex(value: object) -> str:
    pattern = values.text(1000)(value)
    try:
        groups = re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression ({error})") from None
    if groups.groups <= len(groups.groupindex.keys() & {"step", "epoch"}):
        raise ValueError(r"expected a group around the value, as in 'error=(\S+)'")
    return pattern


def _metric(value: object) -> str:
    if (name := values.text(64)(value)).lower() in ("step", "time", "epoch", "attempt"):
        raise ValueError("that name is taken by a column of the curve")
    return name


def _environment(value: object) -> dict[str, str]:
    variables = values.pairs(value)
    if "CUDA_VISIBLE_DEVICES" in variables:
        raise ValueError("CUDA_VISIBLE_DEVICES is set by the scheduler; ask with --gpus")
    return variables


def _job_ids(value: object) -> tuple[str, ...]:
    given = value if isinstance(value, list | tuple) else [value]
    words = [word for each in given for word in values.text(10_000)(each).split(",")]
    if len(words) > 1000:
        raise ValueError("expected at most 1000 ids")
    return tuple(dict.fromkeys(values.text(100)(word.strip()) for word in words))


def _image(value: object) -> str:
    name = values.text(4096)(value).strip().removeprefix("docker://")
    if name.endswith(".sif") or (len(name) < 600 and re.fullmatch(_IMAGE, name)):
        return name
    raise ValueError("expected an image's name, such as pytorch/pytorch:latest, or a .sif file")


def _mounts(value: object) -> tuple[str, ...]:
    given = value if isinstance(value, list | tuple) else [value]
    if len(given) > 100:
        raise ValueError("expected at most 100 folders")
    paths = tuple(values.text(4096)(path).rstrip("/") for path in given)
    if not all(re.fullmatch(r"/[^:\n]+", path) for path in paths):
        raise ValueError("expected a folder's full path; it has the same path in the container")
    return paths


def gpu_types(value: object) -> tuple[str, ...]:
    given = value if isinstance(value, list | tuple) else [value]
    names = [name.strip() for each in given for name in values.text(2000)(each).split(",")]
    if len(names) > 20 or not all(
        len(name) <= 100 and re.search(r"[^\W_]", name) for name in names
    ):
        raise ValueError("expected up to 20 parts of GPUs' names, as in a100,h100")
    return tuple(dict.fromkeys(names))


_Span = int | str | tuple[int, int]
_Duration = str | float | timedelta
_Pairs = Mapping[str, object] | Sequence[str]
_steps = values.whole(1, 10**15)


class JobOptions(TypedDict, total=False):
    """The keywords of `Client.submit`."""

    name: Annotated[str, Option(values.text(200), "NAME", "label in lists (default: the script)")]
    cpus: Annotated[
        int,
        Option(
            values.whole(1, 100_000), "N", "cores (default 1, or with GPUs their share of the node)"
        ),
    ]
    gpus: Annotated[int, Option(values.whole(0, 100_000), "N", "GPUs (default 0)")]
    gpu_mem: Annotated[
        str | int,
        Option(values.size_mib, "SIZE", "share GPUs, booking this much on each", "gpu_mem_mib"),
    ]
    gpu_type: Annotated[
        str | Sequence[str],
        Option(gpu_types, "A,B", "only GPUs of one of these types, as in a100,h100", "gpu_types"),
    ]
    mix_gpus: Annotated[
        bool, Option(values.boolean, None, "its GPUs may be of several types at once")
    ]
    mem: Annotated[str | int, Option(values.size_mib, "SIZE", "memory limit", "mem_mib")]
    time: Annotated[
        _Duration,
        Option(values.positive_seconds, "DURATION", "time limit of each attempt", "time_seconds"),
    ]
    idle_timeout: Annotated[
        _Duration,
        Option(
            values.positive_seconds,
            "DURATION",
            "once it has been idle this long, suspend it for waiting jobs, or else end it",
            "idle_timeout_seconds",
        ),
    ]
    begin: Annotated[
        _Duration | datetime,
        Option(moments.upcoming, "WHEN", "not before then, as in 2h, 18:00 or 'tomorrow 9am'"),
    ]
    env: Annotated[_Pairs, Option(_environment, "K=V", "set a variable; may be repeated")]
    cwd: Annotated[
        str | _Path, Option(values.text(4096), "DIR", "folder to run in (default: the current one)")
    ]
    require: Annotated[
        _Pairs, Option(values.pairs, "LABEL=V", "only nodes with this label; may be repeated")
    ]
    workers: Annotated[
        _Span,
        Option(
            values.span(1, MAX_TASKS),
            "N|MIN:MAX",
            "run the command once for each, with the resources above; a range allows resizing",
            "worker_range",
        ),
    ]
    servers: Annotated[
        _Span,
        Option(
            values.span(0, MAX_TASKS),
            "N|MIN:MAX",
            "parameter servers: further tasks, without GPUs",
            "server_range",
        ),
    ]
    batch: Annotated[
        _Span,
        Option(
            values.span(1, 10**9),
            "MIN:MAX",
            "let the scheduler choose the global batch size",
            "batch_range",
        ),
    ]
    tasks: Annotated[
        str | Sequence[Mapping[str, object]],
        Option(parse_tasks, "JSON", "a graph of tasks, usually given in a job file"),
    ]
    launcher: Annotated[
        str,
        Option(
            values.choice(*LAUNCHERS),
            "|".join(LAUNCHERS),
            "make the workers MPI ranks, or a Spark cluster for the command",
        ),
    ]
    image: Annotated[
        str | _Path, Option(_image, "REF", "run it in this container image, or .sif file")
    ]
    mount: Annotated[
        str | _Path | Sequence[str | _Path],
        Option(_mounts, "DIR", "show this folder in the container; may be repeated", "mounts"),
    ]
    tolerance: Annotated[
        float,
        Option(
            values.between(0.1, 1),
            "SHARE",
            "under placement sns, the share of its speed alone that it must keep (default 0.9)",
        ),
    ]
    after: Annotated[
        str | int | Sequence[str | int],
        Option(_job_ids, "ID", "start only once that job has succeeded; may be repeated"),
    ]
    hold: Annotated[bool, Option(values.boolean, None, "do not start it until it is released")]
    array: Annotated[
        str | Sequence[int],
        Option(
            parse_selection,
            "0-99[%N]",
            "one job for each index, at most N running; with --sweep, %N alone will do",
        ),
    ]
    sweep: Annotated[
        str | _Pairs,
        Option(
            parse_axes,
            "NAME=a,b,c",
            "one job for each value, which fills {NAME}; repeat it for a grid",
        ),
    ]
    samples: Annotated[
        int,
        Option(values.whole(1, arrays.MAX_JOBS), "N", "draw N points of the sweep at random"),
    ]
    sweep_seed: Annotated[
        int, Option(values.whole(0, 2**53), "N", "draw the same points as with this seed before")
    ]
    webhook: Annotated[
        str, Option(parse_target, "URL", "tell this URL, chat or e-mail address when it ends")
    ]
    snapshot: Annotated[bool, Option(values.boolean, None, "freeze and ship the working tree")]
    node_env: Annotated[
        bool, Option(values.boolean, None, "use the node's environment in place of yours")
    ]
    preemptible: Annotated[
        bool,
        Option(values.boolean, None, "may be suspended, or stopped and run again, for other jobs"),
    ]
    grace: Annotated[
        _Duration,
        Option(values.seconds, "DURATION", "time to save when asked to stop", "grace_seconds"),
    ]
    retries: Annotated[
        int, Option(values.whole(0, 100), "N", "run it again up to N times if it fails (default 0)")
    ]
    key: Annotated[
        str, Option(values.text(500), "TEXT", "submitting a key again returns the first job")
    ]
    family: Annotated[
        str,
        Option(
            values.text(200), "NAME", "which of your earlier jobs predict it (default: same script)"
        ),
    ]
    urgency: Annotated[int, Option(values.whole(1, 10), "1..10", "how much it matters (default 5)")]
    deadline: Annotated[
        _Duration | datetime,
        Option(moments.deadline, "WHEN", "wanted by then: a duration from now, or a time"),
    ]
    steps: Annotated[int, Option(_steps, "TOTAL", "steps of a full run, for the time remaining")]
    metric: Annotated[str, Option(_metric, "NAME", "the value to watch (default loss)")]
    mode: Annotated[
        Literal["min", "max"],
        Option(values.choice("min", "max"), "min|max", "which way is better (default: by name)"),
    ]
    metric_regex: Annotated[
        str, Option(_metric_regex, "REGEX", "find the metric in the output with this pattern")
    ]
    stop: Annotated[
        Literal["never", "converged", "target", "halving"],
        Option(
            values.choice("never", "converged", "target", "halving"),
            "never|converged|target|halving",
            "when it may be stopped early (default never)",
        ),
    ]
    under_load: Annotated[
        Literal["converged", "target"],
        Option(
            values.choice("converged", "target"),
            "converged|target",
            "a stop rule that applies only while the cluster is overloaded",
        ),
    ]
    stop_unsaved: Annotated[
        bool,
        Option(values.boolean, None, "let a stop rule end it although nothing shows that it saves"),
    ]
    target: Annotated[float, Option(values.number, "VALUE", "the value for a target rule")]
    min_steps: Annotated[
        int, Option(values.whole(0, 10**15), "N", "no early stop before this step")
    ]


OPTIONS: dict[str, Option] = {
    name: hint.__metadata__[0] for name, hint in JobOptions.__annotations__.items()
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_options(given: Mapping[str, object]) -> dict[str, Any]:
    """Check and convert options from any source. None stands for "not given"."""
    parsed = {}
    for name, value in given.items():
        if name not in OPTIONS:
            raise BadInput(
                f"unknown option {wording.excerpt(name)}; {values.suggest(name, OPTIONS)}"
            )
        if value is None:
            continue
        try:
            parsed[name] = OPTIONS[name].parse(value)
        except ValueError as error:
            lone = value[0] if isinstance(value, list) and len(value) == 1 else value
            shown = "" if name in _SECRET else f" {wording.excerpt(lone)}"
            raise BadInput(f"{flag(name)}{shown}: {error}") from None
    return parsed


def merge_options(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """The later options win. Variables and labels from both are kept."""
    merged = {**earlier, **later}
    for name in ("env", "require"):
        if name in earlier and name in later:
            both = (parse_options({name: each[name]})[name] for each in (earlier, later))
            merged[name] = {key: value for pairs in both for key, value in pairs.items()}
    return merged
