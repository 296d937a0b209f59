"""A job as Slurm describes one. Waiting jobs of one array may share a row."""

import os
import re
import time
from collections.abc import Iterable
from functools import cache

from mlsched.errors import BadInput
from mlsched.model import ids
from mlsched.model.job import Job, Reason, State, Task, Usage
from mlsched.model.node import MAIN_PARTITION
from mlsched.model.overview import Overview
from mlsched.model.spec import BatchScript
from mlsched.slurm import filenames, finding, hostlist
from mlsched.slurm.options import Options

#: Slurm's states, with their short forms.
STATES = dict(
    pair.split("=")
    for pair in [
        "PENDING=PD",
        "RUNNING=R",
        "SUSPENDED=S",
        "COMPLETING=CG",
        "COMPLETED=CD",
        "CANCELLED=CA",
        "FAILED=F",
        "TIMEOUT=TO",
        "NODE_FAIL=NF",
        "OUT_OF_MEMORY=OOM",
        "PREEMPTED=PR",
        "BOOT_FAIL=BF",
        "DEADLINE=DL",
        "CONFIGURING=CF",
        "RESIZING=RS",
        "RESV_DEL_HOLD=RD",
        "REQUEUED=RQ",
        "REQUEUE_FED=RF",
        "REQUEUE_HOLD=RH",
        "REVOKED=RV",
        "SIGNALING=SI",
        "SPECIAL_EXIT=SE",
        "STAGE_OUT=SO",
        "STOPPED=ST",
    ]
)
#: How long a finished job stays in `squeue` and `scontrol`, as Slurm's MinJobAge.
KEPT_SECONDS = 300
_STATE_OF = {
    State.QUEUED: "PENDING",
    State.STARTING: "RUNNING",
    State.RUNNING: "RUNNING",
    State.STOPPING: "COMPLETING",
    State.SUSPENDED: "SUSPENDED",
    State.SUCCEEDED: "COMPLETED",
    State.CANCELLED: "CANCELLED",
}
#: By the reason of a failure, Slurm's state and its reason.
_FAILURES: dict[Reason | None, tuple[str, str]] = {
    Reason.TIME_LIMIT: ("TIMEOUT", "TimeLimit"),
    Reason.OUT_OF_MEMORY: ("OUT_OF_MEMORY", "OutOfMemory"),
    Reason.NODE_LOST: ("NODE_FAIL", "NodeDown"),
    Reason.SUPERVISOR_LOST: ("NODE_FAIL", "NodeDown"),
    Reason.DEPENDENCY_FAILED: ("CANCELLED", "DependencyNeverSatisfied"),
    Reason.LAUNCH_FAILED: ("FAILED", "JobLaunchFailure"),
    Reason.REJECTED: ("FAILED", "BadConstraints"),
}
_PLAIN_FAILURE = ("FAILED", "NonZeroExitCode")
_NO_SCRIPT = BatchScript()


def states_named(options: Options, name: str) -> set[str]:
    named = {word.upper() for word in options.listed(name)}
    if unknown := named - {"ALL", *STATES, *STATES.values()}:
        raise BadInput(f"Invalid job state specified: {unknown.pop().lower()}")
    return {state for state, short in STATES.items() if named & {"ALL", state, short}}


@cache
def duration(seconds: float | None, *, is_padded: bool = False) -> str:
    if seconds is None:
        return "UNLIMITED"
    minutes, second = divmod(int(seconds), 60)
    (days, hour), minute = divmod(minutes // 60, 24), minutes % 60
    if days or is_padded:
        return f"{f'{days}-' if days else ''}{hour:02}:{minute:02}:{second:02}"
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def date(at: float | None, absent: str) -> str:
    form = os.environ.get("SLURM_TIME_FORMAT", "")
    return time.strftime(form if "%" in form else "%FT%T", time.localtime(at)) if at else absent


def size(mib: int) -> str:
    units = (("T", 1 << 20), ("G", 1 << 10), ("M", 1))
    return next(f"{mib // each}{unit}" for unit, each in units if mib % each == 0) if mib else "0"


class Row:
    __slots__ = ("cluster", "indices", "job", "partition", "script", "spec", "state")

    def __init__(self, job: Job, cluster: Overview) -> None:
        self.job, self.spec, self.cluster = job, job.spec, cluster
        self.script = job.spec.script or _NO_SCRIPT
        self.partition = self.script.given.get("partition") or MAIN_PARTITION
        self.state = _STATE_OF.get(job.state) or self._failure[0]
        if self.state == "COMPLETING" and not job.attempts[-1].stop:  # it is being suspended
            self.state = "RUNNING" if job.attempts[-1].is_frozen else self.state
        #: For the waiting jobs of an array that it stands for, their indices.
        self.indices: list[int] = []

    @property
    def _failure(self) -> tuple[str, str]:
        return _FAILURES.get(self.job.reason, _PLAIN_FAILURE)

    @property
    def numbers(self) -> tuple[int, int]:
        """The id of its array or itself, and its own."""
        whole, own = self.job.slurm_numbers
        return whole, whole if self.indices else own

    @property
    def index(self) -> str | None:
        if not (element := self.spec.element):
            return None
        limit = f"%{element.limit}" if element.limit else ""
        return hostlist.ranges(self.indices) + limit if self.indices else str(element.index)

    @property
    def id(self) -> str:
        if not self.spec.element:
            return str(self.job.slurm_id)
        return f"{self.numbers[0]}_{f'[{self.index}]' if self.indices else self.index}"

    @property
    def user(self) -> str:
        return finding.login_of(self.job.user, self.cluster)

    @property
    def reason(self) -> str:
        job = self.job
        if job.state is not State.QUEUED:
            return self._failure[1] if job.state is State.FAILED else "None"
        if job.held or job.awaits or job.not_before:
            return "JobHeldUser" if job.held else "Dependency" if job.awaits else "BeginTime"
        if not (wait := self.cluster.waits.get(job.job_class or "")):
            is_parked = not job.job_class and self.spec.element and self.spec.element.limit
            return "JobArrayTaskLimit" if is_parked else "None"
        if wait.over_quota or not wait.is_for_others:
            return "AssocGrpLimit" if wait.over_quota else "ReqNodeNotAvail"
        return "Resources" if wait.job == job.id else "Priority"

    @property
    def tasks(self) -> list[Task]:
        has_some = self.job.attempts and self.job.state is not State.QUEUED
        return self.job.attempts[-1].tasks if has_some else []

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(task.allocation.node for task in self.tasks))

    @property
    def node_list(self) -> str:
        return hostlist.compress(sorted(self.nodes, key=hostlist.natural_order))

    @property
    def node_count(self) -> int:
        return len(self.nodes) if self.job.attempts and self.nodes else self.spec.task_count

    @property
    def cpus(self) -> int:
        held = (task.allocation.resumes_as or task.allocation for task in self.tasks)
        return sum(len(each.cpu_slots) for each in held) or int(self.spec.amount.cpus)

    @property
    def started_at(self) -> float | None:
        last = self.job.attempts[-1] if self.tasks else None
        return (last.started_at or last.placed_at) if last else None

    @property
    def ends_at(self) -> float | None:
        """When it ended, or will reach its limit."""
        left = self.seconds_left if self.started_at else None
        return self.job.finished_at or (None if left is None else self.cluster.now + left)

    @property
    def seconds(self) -> int:
        if self.job.state is State.QUEUED or not self.job.attempts:
            return 0
        return int(self.job.attempts[-1].run_seconds(self.cluster.now))

    @property
    def seconds_left(self) -> float | None:
        return self.spec.time_seconds and max(0, self.spec.time_seconds - self.seconds)

    @property
    def restarts(self) -> int:
        return len(self.job.attempts) - bool(self.tasks)

    @property
    def script_exit(self) -> str:
        """How its command ended, as `STATUS:SIGNAL`."""
        cause = self.job.attempts[-1].cause if self.tasks and self.job.state.finished else None
        if self.state in ("OUT_OF_MEMORY", "COMPLETED"):
            return "0:0" if self.state == "COMPLETED" else "0:125"
        if cause and cause.signal:
            return f"0:{cause.signal}"
        return f"{(cause and cause.exit_code) or int(self.state == 'FAILED')}:0"

    @property
    def exit(self) -> str:
        return "0:0" if self.state in ("CANCELLED", "TIMEOUT") else self.script_exit

    @property
    def usage(self) -> list[Usage]:
        readings = (self.cluster.nodes.get(task.allocation.node) for task in self.tasks)
        return [
            task.outcome.usage
            if task.outcome
            else (node and node.reading.tasks.get(task.key)) or Usage()
            for task, node in zip(self.tasks, readings, strict=True)
        ]

    def resources(self, cpus: int, gpus: int) -> str:
        memory = size((self.spec.mem_mib or 0) * self.spec.task_count)
        amounts = {"billing": cpus, "cpu": cpus, "gres/gpu": gpus, "mem": memory}
        amounts["node"] = self.node_count
        return ",".join(f"{name}={n}" for name, n in amounts.items() if n not in (0, "0"))

    @property
    def allocated(self) -> str:
        return self.resources(self.cpus, sum(len(t.gpus) for t in self.tasks)) if self.tasks else ""

    @property
    def requested(self) -> str:
        return self.resources(int(self.spec.amount.cpus), self.spec.total_gpus)

    @property
    def dependency(self) -> str:
        given = self.script.given.get("dependency") or ",".join(self.job.awaits)
        parts = re.sub(r"[^,?]+", r"\g<0>(unfulfilled)", given)
        return parts if self.job.awaits else "(null)"

    @property
    def command(self) -> str:
        program, *arguments = self.spec.command or ("",)
        if self.spec.script and not self.script.is_attached:
            if program in ("wrap", "sbatch"):
                return "(null)"
            program = os.path.normpath(os.path.join(self.spec.cwd, program))
        return " ".join([program, *arguments])

    def file(self, pattern: str | None) -> str:
        """The path of its output, or of another of its files. Only a batch script has any."""
        if not self.spec.script or self.script.is_attached:
            return ""
        known = {"JOB_ID": self.numbers[1], "JOB_NAME": self.spec.name, "JOB_USER": self.job.user}
        if element := self.spec.element:
            known |= {"ARRAY_JOB_ID": self.numbers[0], "ARRAY_TASK_ID": element.index}
        node = self.cluster.nodes.get(self.nodes[0]) if self.nodes else None
        pattern = pattern or self.script.output or filenames.usual(element is not None)
        variables = {f"SLURM_{name}": str(value) for name, value in known.items()}
        name = filenames.fill(pattern, variables, node.spec.host if node else "")
        return os.path.join(self.spec.cwd, name)


def rows_of(jobs: Iterable[Job], cluster: Overview, *, joins_arrays: bool) -> list[Row]:
    """In the order of their ids."""
    rows, shared = [], dict[tuple[str, bool], Row]()
    for job in sorted(jobs, key=lambda job: job.slurm_numbers):
        element = job.spec.element
        if not (joins_arrays and element and job.state is State.QUEUED and not job.attempts):
            rows.append(Row(job, cluster))
            continue
        if not (row := shared.get(kind := (ids.array_of(job.id), job.held))):
            rows.append(row := shared.setdefault(kind, Row(job, cluster)))
        row.indices.append(element.index)
    return rows


def matching(rows: Iterable[Row], options: Options) -> list[Row]:
    """Apply the filters that the commands share."""
    job_names, partitions, accounts = (
        set(options.listed(n)) for n in ("name", "partition", "account")
    )
    nodes = set(options.get("nodelist", hostlist.expand) or ())
    if not (job_names or partitions or accounts or nodes):
        return list(rows)
    return [
        row
        for row in rows
        if (not job_names or row.spec.name in job_names)
        and (not partitions or partitions.intersection(row.partition.split(",")))
        and (not accounts or row.script.given.get("account") in accounts)
        and (not nodes or nodes.intersection(row.nodes))
    ]
