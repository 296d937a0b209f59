"""What a user asks for. It names its environment and snapshot, which are stored apart."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple

from msgspec import Struct, json
from msgspec.structs import replace

from mlsched.errors import BadInput
from mlsched.model import arrays, metrics, mpirun, values
from mlsched.model.graph import MAX_TASKS
from mlsched.model.options import OPTIONS, parse_options
from mlsched.model.patterns import lazy
from mlsched.model.service import Service
from mlsched.model.shares import Amount

MAX_COMMAND_CHARACTERS = 256 * 1024
#: The whole spec, encoded.
MAX_SPEC_BYTES = 1024 * 1024
#: The specs of all the jobs of an array.
MAX_ARRAY_BYTES = 32 * 1024 * 1024
_SCRIPT = lazy(r"\S+\.(py|sh|bash|r|jl|lua|ipynb)", re.IGNORECASE)


class Snapshot(Struct, frozen=True):
    blob: str
    #: Where in the tree the command runs.
    subfolder: str


class Shape(NamedTuple):
    """What the scheduler may choose for an elastic job."""

    workers: int
    servers: int = 0
    batch: int | None = None


class TaskSpec(Struct, frozen=True, omit_defaults=True):
    """One task in a job's graph. Others are named by their index."""

    #: Its share of the model's parameters.
    size: float = 1.0
    #: The tasks that work on what it produces. They come later in the list.
    children: tuple[int, ...] = ()
    #: Megabytes exchanged in each step. A pair of tasks appears under both.
    traffic_mb: dict[int, float] = {}
    name: str = ""
    #: In place of the job's.
    command: tuple[str, ...] = ()


class BatchScript(Struct, frozen=True, omit_defaults=True):
    """How a Slurm script is to run. Its text may hold secrets, so it goes with the environment."""

    tasks: int = 1
    cpus_per_task: int | None = None
    gpus_per_task: int | None = None
    #: Patterns of file names.
    output: str | None = None
    error: str | None = None
    append: bool = False


class JobSpec(Struct, frozen=True, omit_defaults=True):
    command: tuple[str, ...]
    name: str
    family: str
    cwd: str
    environment_blob: str = ""
    tree: Snapshot | None = None
    node_env: bool = False
    cpus: int | None = None
    gpus: int = 0
    gpu_mem_mib: int | None = None
    mem_mib: int | None = None
    time_seconds: float | None = None
    require: dict[str, str] = {}
    preemptible: bool = False
    grace_seconds: float | None = None
    retries: int = 0
    key: str | None = None
    urgency: int = 5
    deadline_at: float | None = None
    steps: int | None = None
    metric: str = "loss"
    mode: Literal["min", "max"] = "min"
    metric_regex: str | None = None
    stop: Literal["never", "converged", "target", "halving"] = "never"
    target: float | None = None
    min_steps: int = 0
    under_load: Literal["converged", "target"] | None = None
    #: Its tasks, which start together: workers, each with the resources above, and after them
    #: parameter servers, which take no GPU.
    workers: int = 1
    servers: int = 0
    batch: int | None = None
    #: What it allows those three to be. While it runs, they say what it has been given.
    worker_range: tuple[int, int] | None = None
    server_range: tuple[int, int] | None = None
    batch_range: tuple[int, int] | None = None
    graph: tuple[TaskSpec, ...] = ()
    launcher: Literal["mpi", "spark"] | None = None
    tolerance: float | None = None
    #: The jobs that must end first: by succeeding, unless `conditions` says otherwise.
    after: tuple[str, ...] = ()
    conditions: dict[str, Literal["any", "failure"]] = {}
    hold: bool = False
    #: A submission may have the first, and each job that comes of it then has the second.
    expands: arrays.Array | None = None
    element: arrays.Element | None = None
    script: BatchScript | None = None
    #: If it is to have a terminal: `ROWS COLUMNS`.
    pty: str | None = None
    #: Kept out of the public record.
    webhook: str | None = None
    #: Whether it is known beforehand to keep its work when it is preempted.
    resumes: bool = False
    service: Service | None = None

    @property
    def task_count(self) -> int:
        return self.workers + self.servers

    @property
    def total_gpus(self) -> int:
        return self.workers * self.gpus

    @property
    def amount(self) -> Amount:
        """The least that it takes at its present size."""
        return Amount(self.total_gpus, self.task_count * (self.cpus or 1), 1)

    @property
    def job_count(self) -> int:
        return len(self.expands.indices) if self.expands else 1

    def fill(self, words: Iterable[str]) -> list[str]:
        """With a sweep's values in the blanks."""
        return list(map(self.element.fill, words) if self.element else words)

    def unmet(self, earlier: str, succeeded: bool) -> str | None:
        """Why it can never run, now that a job which it comes after has ended so."""
        condition = self.conditions.get(earlier)
        if condition == "any" or succeeded == (condition is None):
            return None
        return f"{earlier} did not {'fail' if succeeded else 'succeed'}"

    @property
    def shape(self) -> Shape:
        return Shape(self.workers, self.servers, self.batch)

    @property
    def ranges(self) -> tuple[tuple[int, int] | None, ...]:
        return self.worker_range, self.server_range, self.batch_range

    @property
    def least(self) -> Shape:
        return Shape(
            self.worker_range[0] if self.worker_range else self.workers,
            self.server_range[0] if self.server_range else self.servers,
            self.batch_range[0] if self.batch_range else self.batch,
        )

    @property
    def is_resizable(self) -> bool:
        return any(span and span[0] < span[1] for span in (self.worker_range, self.server_range))

    @property
    def is_restartable(self) -> bool:
        return self.preemptible or self.is_resizable

    @property
    def is_elastic(self) -> bool:
        return self.batch_range is not None or (self.worker_range is not None and self.is_resizable)

    def allows(self, shape: Shape) -> bool:
        return all(
            span[0] <= (new or 0) <= span[1] if span else new == old
            for new, old, span in zip(shape, self.shape, self.ranges, strict=True)
        )

    def shaped(self, shape: Shape) -> "JobSpec":
        return replace(self, workers=shape.workers, servers=shape.servers, batch=shape.batch)

    def gpus_of(self, task: int) -> int:
        return self.gpus if task < self.workers else 0

    @property
    def blobs(self) -> list[str]:
        return [self.environment_blob, *([self.tree.blob] if self.tree else [])]


_FIELDS = {
    name: field
    for name, option in OPTIONS.items()
    if (field := option.field or name) in JobSpec.__struct_fields__
}


def parse_command(command: object) -> tuple[str, ...]:
    """Read a list of arguments, or a line of text as a shell would."""
    if isinstance(command, str):
        needs_shell = re.search(r"[|&;<>()$`*?~#\n]|^\s*\w+=", command.strip())
        try:
            command = ["/bin/sh", "-c", command] if needs_shell else shlex.split(command)
        except ValueError as error:
            raise BadInput(f"command: {str(error).lower()}") from None
    if not isinstance(command, list | tuple) or not command or command[0] == "":
        raise BadInput("no command to run; give one, as in: mlsched submit -- python train.py")
    argument = values.text(MAX_COMMAND_CHARACTERS)
    try:
        words = tuple("" if word == "" else argument(word) for word in command)
    except ValueError as error:
        raise BadInput(f"command: {error} in each argument") from None
    if sum(len(word) + 1 for word in words) > MAX_COMMAND_CHARACTERS:
        raise BadInput(f"command: the limit is {MAX_COMMAND_CHARACTERS} characters")
    return words


def _script(command: Sequence[str]) -> str:
    """The part of a command that says which program this is."""
    for before, word in zip(("", *command), command, strict=False):
        if before == "-m" or _SCRIPT.fullmatch(word):
            return word[-200:]
    return command[0][-200:]


def _timestamp(moment: datetime) -> float:
    # The first and last years of the calendar cannot be converted from local time.
    return 0.0 if moment.year < 1971 else moment.replace(year=min(moment.year, 9996)).timestamp()


def deadline_at(deadline: float | datetime, now: float) -> float:
    if (at := _timestamp(deadline) if isinstance(deadline, datetime) else now + deadline) <= now:
        raise BadInput(f"--deadline {deadline}: that time has passed")
    return at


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
    fields |= {field: options[name] for name, field in _FIELDS.items() if name in options}
    fields["cwd"] = cwd
    fields.setdefault("name", script.rpartition("/")[2] or script)
    fields.setdefault("family", script)
    fields.setdefault("mode", metrics.natural_mode(fields.get("metric", "loss")) or "min")
    if "gpu_mem" in options:
        fields.setdefault("gpus", 1)
    if (deadline := options.get("deadline")) is not None:
        fields["deadline_at"] = deadline_at(deadline, now)
    if tasks:
        fields |= _graph_fields(tasks, options)
    elif options.keys() & {"servers", "batch", "launcher"}:
        fields.setdefault("worker_range", ((mpi and mpi.ranks) or 1,) * 2)
    spec = JobSpec(command=words, **fields)
    spec = spec.shaped(spec.least)
    validate(spec)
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


def validate(spec: JobSpec) -> None:
    """Raise BadInput unless the spec makes sense. The scheduler trusts no client to have."""
    parse_command(spec.command)
    parse_options({name: getattr(spec, field) for name, field in _FIELDS.items()})
    if spec.deadline_at is not None and not 0 < spec.deadline_at < 1e12:
        raise BadInput("--deadline is out of range")
    if not all(re.fullmatch(r"\w{0,64}", digest) for digest in spec.blobs):
        raise BadInput("the environment or the snapshot has an invalid name")
    if spec.stop == "target" and spec.target is None:
        raise BadInput("--stop target needs --target VALUE")
    if spec.under_load == "target" and spec.target is None:
        raise BadInput("--under-load target needs --target VALUE")
    _validate_tasks(spec)
    _validate_array(spec)
    again = spec.preemptible or spec.retries
    if spec.pty and (spec.expands or spec.worker_range or spec.script or spec.service or again):
        raise BadInput(
            "--pty is for one run of one command: not for arrays, --workers, batch scripts, "
            "--preemptible or --retries"
        )
    if spec.script and not 1 <= spec.script.tasks <= 100_000:
        raise BadInput("a batch script has from 1 to 100000 tasks")
    if spec.script and (spec.launcher or spec.graph or spec.servers or spec.is_elastic):
        raise BadInput("a batch script cannot go with --launcher, --servers, `tasks` or ranges")
    if spec.launcher:
        _validate_launcher(spec)
    if spec.service and (spec.worker_range or spec.task_count > 1 or spec.preemptible):
        raise BadInput("a service is one task, and is not preemptible")
    if spec.gpu_mem_mib and not spec.gpus:
        raise BadInput("--gpu-mem books memory on a GPU, so it cannot go with --gpus 0")
    if spec.steps and spec.min_steps > spec.steps:
        raise BadInput(f"--min-steps {spec.min_steps} is more than --steps {spec.steps}")
    if spec.tree and (
        spec.tree.subfolder.startswith("/") or ".." in spec.tree.subfolder.split("/")
    ):
        raise BadInput("the snapshot's folder lies outside the snapshot")


def _validate_array(spec: JobSpec) -> None:
    if spec.element or (spec.expands and spec.service):
        raise BadInput("neither a service nor one job of an array can be submitted so")
    if (
        spec.stop == "halving"
        and not 1 <= spec.job_count * bool(spec.expands) <= arrays.MAX_HALVED_JOBS
    ):
        raise BadInput(
            f"--stop halving compares the jobs of a --sweep or --array of up to "
            f"{arrays.MAX_HALVED_JOBS}"
        )
    if spec.stop == "halving" and not (spec.steps or spec.min_steps):
        raise BadInput("--stop halving needs --steps TOTAL, or --min-steps for its first rung")
    if not spec.expands:
        return
    try:
        arrays.validate(spec.expands)
    except ValueError as error:
        raise BadInput(f"--array: {error}") from None
    each = len(json.encode(replace(spec, expands=None))) + len(json.encode(spec.expands.names))
    if spec.job_count * each > MAX_ARRAY_BYTES:
        raise BadInput(
            f"the commands and options of the array's jobs together pass the limit of "
            f"{MAX_ARRAY_BYTES >> 20}M; put the command in a script"
        )


def _validate_launcher(spec: JobSpec) -> None:
    if spec.graph or spec.servers or spec.server_range or not spec.worker_range:
        raise BadInput("--launcher goes with --workers, and not with --servers or `tasks`")
    ranks = mpirun.parse(spec.command).ranks if spec.launcher == "mpi" else None
    if ranks and (ranks, ranks) != spec.worker_range:
        raise BadInput(f"the command asks for {ranks} ranks, so give --workers {ranks} or neither")


def _validate_tasks(spec: JobSpec) -> None:
    count = spec.task_count
    if spec.workers < 1 or spec.servers < 0 or count > MAX_TASKS:
        raise BadInput(f"a job has from 1 to {MAX_TASKS} tasks")
    if sum(span[1] for span in spec.ranges[:2] if span) > MAX_TASKS or not spec.allows(spec.shape):
        raise BadInput(f"a job has from 1 to {MAX_TASKS} tasks, within its own ranges")
    if spec.is_resizable and (spec.graph or spec.gpu_mem_mib):
        raise BadInput("a range of workers or servers cannot go with `tasks` or --gpu-mem")
    if spec.graph and len(spec.graph) != count:
        raise BadInput(f"the graph has {len(spec.graph)} tasks, and the job {count}")
    for index, task in enumerate(spec.graph):
        if task.command:
            parse_command(task.command)
        if not (
            0 <= task.size <= 1
            and all(index < child < count for child in task.children)
            and all(0 <= peer < count and 0 <= mb < 1e9 for peer, mb in task.traffic_mb.items())
        ):
            raise BadInput(f"task {index} of the graph has a bad size, child or peer")
