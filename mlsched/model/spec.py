"""What a user asks for in a job. The environment and the snapshot are stored separately."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from mlsched.model import arrays, ids
from mlsched.model.messages import Signal
from mlsched.model.shares import Amount

#: The whole spec, encoded.
MAX_SPEC_BYTES = 1024 * 1024
#: The file in a snapshot that holds its diff from its commit. It stays beside the outputs.
DIFF_FILE = "mlsched-snapshot.diff"
#: How a dependency must turn out, if not by succeeding. With `same_index`, each job of an array
#: waits for the success of its counterpart in the other array.
Condition = Literal["any", "failure", "start", "same_index"]
MOST_COUNTERPARTS = 10
#: With more jobs in `--after`, the variables that name their folders would be too long.
MOST_EARLIER = 100


class Snapshot(Struct, frozen=True):
    blob: str
    #: Where in the tree the command runs.
    subfolder: str
    #: The folder that was frozen.
    origin: str = ""
    #: In a repository: its commit, and whether the tree differs from that.
    commit: str | None = None
    has_edits: bool = False


class Outputs(Struct, frozen=True, omit_defaults=True):
    """Where a job of `--after` leaves its files."""

    #: The name of its folder in a node's storage. An array's has `*` for the index.
    folder: str
    #: Where it runs: with a snapshot, within that; or else a full path.
    workdir: str
    #: For a snapshot's outputs, the storage that has them, if the job has ended.
    storage: str | None = None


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
    #: Whether the script says how many tasks it has. Slurm sets SLURM_NTASKS only then.
    counts_tasks: bool = True
    input: str | None = None
    #: The command that submitted it. `srun` and `salloc` stay attached, and send what is to run.
    origin: Literal["submit", "sbatch", "srun", "salloc"] = "submit"
    #: The signal that warns of the time limit, and how many seconds earlier.
    warning: tuple[Signal, float] | None = None
    may_requeue: bool = True
    #: Slurm's options that are only passed on or displayed, by their long names.
    given: dict[str, str] = {}

    @property
    def is_attached(self) -> bool:
        return self.origin in ("srun", "salloc")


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
    #: Its GPUs are of one of these types, or with `mix_gpus` of any of them.
    gpu_types: tuple[str, ...] = ()
    mix_gpus: bool = False
    #: The memory that its cards must have, as its earlier attempts have shown.
    least_card_mib: int = 0
    #: In a copy for trying placements: the one type to try, by its full name.
    on_gpu_type: str | None = None
    mem_mib: int | None = None
    time_seconds: float | None = None
    idle_timeout_seconds: float | None = None
    require: dict[str, str] = {}
    #: A node must have one of the `NodeSpec.tags` in each group. `!TAG` is the lack of one.
    selector: tuple[tuple[str, ...], ...] = ()
    #: Whether each worker needs a node of its own, and whether it takes all that the node has.
    apart: bool = False
    exclusive: bool = False
    begin_at: float | None = None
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
    stop_unsaved: bool = False
    #: A job's tasks start together. Workers come first, each with the resources above, and then
    #: parameter servers, which take no GPU.
    workers: int = 1
    servers: int = 0
    batch: int | None = None
    #: The ranges allowed for the three fields above, which hold the actual size while it runs.
    worker_range: tuple[int, int] | None = None
    server_range: tuple[int, int] | None = None
    batch_range: tuple[int, int] | None = None
    #: The only numbers of `worker_range` that will do, once the job has said so.
    worker_counts: tuple[int, ...] = ()
    graph: tuple[TaskSpec, ...] = ()
    launcher: str | None = None
    #: The container image, and the folders that it sees beside the job's own.
    image: str | None = None
    mounts: tuple[str, ...] = ()
    tolerance: float | None = None
    #: The jobs that must end first: by succeeding, unless `conditions` says otherwise.
    after: tuple[str, ...] = ()
    conditions: dict[str, Condition] = {}
    #: Whether one of them is enough.
    after_any: bool = False
    #: The jobs of `after`, plus the dependencies that had already ended at submission.
    follows: tuple[str, ...] = ()
    earlier: tuple[Outputs, ...] = ()
    hold: bool = False
    #: `expands` is set on an array's submission, and `element` on each job made from it.
    expands: arrays.Array | None = None
    element: arrays.Element | None = None
    script: BatchScript | None = None
    #: The terminal's size, as `ROWS COLUMNS`, if the job has a terminal.
    pty: str | None = None
    #: Whether its client sends the first task's standard input.
    takes_input: bool = False
    #: Kept out of the public record.
    webhook: str | None = None
    #: Whether it is known beforehand to keep its work when it is preempted.
    resumes: bool = False
    #: The driver that an extension has chosen for it, and that driver's own settings as JSON.
    #: The scheduler passes them on unread. Its owner may change them while it runs.
    driver: str | None = None
    config: dict[str, str] = {}
    #: Whether it runs until it is cancelled, while callers wait for its answers. Such a job goes
    #: before others, is restarted on the same machine, and may ask for up to `max_cpus` cores.
    persistent: bool = False
    #: For a persistent job that only passes traffic on: it starts at once, on a core of others.
    books_nothing: bool = False
    max_cpus: int | None = None
    #: For a rerun, the original job or array.
    repeats: str | None = None
    #: The job or array whose folder this job resumes in. In a submission, `storages` says by
    #: `INDEX.TASK` which storage holds that folder.
    resumes_from: str | None = None
    storages: dict[str, str] = {}

    @property
    def driver_name(self) -> str:
        implied = "container" if self.image else "script" if self.script else "plain"
        return self.driver or self.launcher or implied

    @property
    def node_revision(self) -> int:
        """The least `NodeSpec.revision` that runs it as asked."""
        script = self.script
        is_new = bool(script and (script.origin != "submit" or script.warning or script.input))
        is_new |= any(each in ("start", "same_index") for each in self.conditions.values())
        return int(bool(self.image or self.pty or self.takes_input or is_new))

    @property
    def node_needs(self) -> tuple[object, ...]:
        """Everything but amounts that makes it choose among nodes. Empty if nothing does."""
        needs = (self.selector, self.node_revision, self.exclusive, self.apart)
        of_gpus = (self.gpu_types, self.mix_gpus, self.least_card_mib)
        groups = (each for each in (needs, of_gpus) if any(each))
        return (*sorted(self.require.items()), *(need for each in groups for need in each))

    @property
    def card_mib(self) -> int:
        """The least memory of a card that can run it."""
        return max(self.gpu_mem_mib or 0, self.least_card_mib)

    @property
    def is_attached(self) -> bool:
        """Whether it runs only together with the `srun` or `salloc` that submitted it."""
        return bool(self.script and self.script.is_attached)

    @property
    def may_requeue(self) -> bool:
        """Whether its owner may have it stopped and started again."""
        if self.pty or self.persistent:
            return False
        script = self.script
        return script.may_requeue and not script.is_attached if script else self.may_run_again

    @property
    def task_count(self) -> int:
        return self.workers + self.servers

    @property
    def total_gpus(self) -> int:
        return self.workers * self.gpus

    @property
    def devices(self) -> int:
        """Its GPUs, or else its cores."""
        return self.total_gpus or self.task_count * (self.cpus or 1)

    @property
    def amount(self) -> Amount:
        """The minimum resources that the job takes at its present size."""
        return Amount(self.total_gpus, self.task_count * (self.cpus or 1), 1)

    @property
    def job_count(self) -> int:
        return len(self.expands.indices) if self.expands else 1

    @property
    def counterparts(self) -> list[str]:
        """For an array's submission: the jobs of other arrays that its own may each wait for."""
        others = [each for each in self.after if self.conditions.get(each) == "same_index"]
        indices = self.expands.indices[: arrays.MAX_JOBS] if self.expands else ()
        return [ids.element_id(each, i) for each in others[:MOST_COUNTERPARTS] for i in indices]

    def fill(self, words: Iterable[str]) -> list[str]:
        """Replace the `{NAME}` placeholders in `words` with this job's sweep values."""
        return list(map(self.element.fill, words) if self.element else words)

    def unmet(self, earlier: str, succeeded: bool) -> str | None:
        """Why the job can never run, given how its dependency `earlier` ended; None if it can."""
        condition = self.conditions.get(earlier)
        if condition in ("any", "start") or succeeded == (condition != "failure"):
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
    def has_rule(self) -> bool:
        return self.stop != "never" or self.under_load is not None

    @property
    def is_restartable(self) -> bool:
        return self.preemptible or self.is_resizable

    @property
    def may_run_again(self) -> bool:
        return self.is_restartable or bool(self.retries)

    @property
    def is_elastic(self) -> bool:
        return self.batch_range is not None or (self.worker_range is not None and self.is_resizable)

    def allows(self, shape: Shape) -> bool:
        return all(
            span[0] <= (new or 0) <= span[1] if span else new == old
            for new, old, span in zip(shape, self.shape, self.ranges, strict=True)
        )

    def takes_workers(self, count: int) -> bool:
        return not self.worker_counts or count in self.worker_counts

    def folder_of(self, job_id: str) -> str:
        """The name of the job's folder, which is an earlier job's if it resumes that."""
        array = ids.array_of(job_id)
        return (self.resumes_from or array) + job_id.removeprefix(array)

    def shaped(self, shape: Shape) -> "JobSpec":
        return replace(self, workers=shape.workers, servers=shape.servers, batch=shape.batch)

    def gpus_of(self, task: int) -> int:
        return self.gpus if task < self.workers else 0

    @property
    def blobs(self) -> list[str]:
        return [self.environment_blob, *([self.tree.blob] if self.tree else [])]
