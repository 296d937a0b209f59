"""`sacct`: the jobs that have run, and what they used."""

import os
import re
import shlex
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mlsched.api.display import printable
from mlsched.api.session import Session
from mlsched.errors import BadInput
from mlsched.model.job import Job, Reason
from mlsched.model.values import choice
from mlsched.slurm import console, finding, rows, values
from mlsched.slurm.options import Flags, Options, from_variables
from mlsched.slurm.rows import Row, date
from mlsched.slurm.selectors import CLUSTER_NAME

_FLAGS = Flags(f"""
    {console.COMMON} h/help A/account= L/allclusters X/allocations a/allusers array b/brief
    delimiter= D/duplicates E/endtime= o/format= e/helpformat j/jobs= l/long name= noconvert
    n/noheader N/nodelist= p/parsable P/parsable2 r/partition= S/starttime= s/state= T/truncate
    u/user= units=
    accounts>account fields>format uid>user
""")
_USUAL = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_BRIEF = "JobID,State,ExitCode"
_LONG = "JobID,JobIDRaw,JobName,Partition,MaxRSS,AllocCPUS,Elapsed,State,ExitCode,ReqMem,AllocTRES"


class Line(NamedTuple):
    row: Row
    #: Empty for the job itself. A job has one step here, which stands for all of its processes.
    step: str
    units: str

    @property
    def state(self) -> str:
        """A job that lives is RUNNING, since clients take a word they do not know for an end."""
        job, state = self.row.job, self.row.state
        if state in ("COMPLETING", "SUSPENDED"):
            state = "CANCELLED" if job.attempts[-1].stop is Reason.CANCELLED else "RUNNING"
        if self.step:
            return "CANCELLED" if state == "TIMEOUT" else state
        has_culprit = state == "CANCELLED" and job.cancelled_by is not None
        return f"{state} by {job.cancelled_by}" if has_culprit else state

    def memory(self, mib: float, usual: str) -> str:
        if not (unit := self.units or usual):
            return rows.size(int(mib))
        amount = mib * 1024.0 ** (1 - "KMGTP".index(unit))
        return f"{amount:.0f}{unit}" if amount.is_integer() else f"{amount:.2f}{unit}"

    @property
    def peak(self) -> str:
        return self.memory(max((use.mem_mib for use in self.row.usage), default=0), "K")

    @property
    def cpu_time(self) -> str:
        seconds = sum(use.cpu_seconds for use in self.row.usage)
        is_short = 0 < seconds < 3600
        return f"{int(seconds // 60):02}:{seconds % 60:06.3f}" if is_short else _duration(seconds)


class Field(NamedTuple):
    name: str
    #: Negative for a column that is aligned to the left.
    width: int
    value: Callable[[Line], object]


def _duration(seconds: float | None) -> str:
    return rows.duration(seconds and int(seconds), is_padded=True)


def _of_job(value: Callable[[Row], object]) -> Callable[[Line], object]:
    return lambda line: "" if line.step else value(line.row)


def _of_step(value: Callable[[Line], object]) -> Callable[[Line], object]:
    return lambda line: value(line) if line.step else ""


def _given(name: str, absent: str = "") -> Callable[[Line], object]:
    return _of_job(lambda row: row.script.given.get(name, absent))


def _limit_minutes(row: Row) -> object:
    return int(-(-row.spec.time_seconds // 60)) if row.spec.time_seconds else "UNLIMITED"


def _waited(row: Row) -> str:
    return _duration(row.job.waited_seconds(row.cluster.now))


def _started_at(line: Line) -> str:
    return date(line.row.started_at, "None" if line.row.job.state.finished else "Unknown")


#: Slurm's fields that nothing here measures.
_EMPTY = """
    Account AdminComment AssocID AveCPU AveCPUFreq AveDiskRead AveDiskWrite AvePages AveVMSize
    ConsumedEnergy ConsumedEnergyRaw Container Flags GID Layout MaxDiskRead MaxDiskReadNode
    MaxDiskReadTask MaxDiskWrite MaxDiskWriteNode MaxDiskWriteTask MaxPages MaxPagesNode
    MaxPagesTask MaxRSSNode MaxRSSTask MaxVMSize MaxVMSizeNode MaxVMSizeTask McsLabel MinCPU
    MinCPUNode MinCPUTask Priority QOSRAW ReqCPUFreq Reservation ReservationId SystemCPU
    SystemComment TRESUsageInAve TRESUsageInMax TRESUsageInTot UserCPU
"""
_MEASURED = [
    Field("JobID", -12, lambda line: line.row.id + f".{line.step}" * bool(line.step)),
    Field(
        "JobIDRaw", -12, lambda line: f"{line.row.numbers[1]}" + f".{line.step}" * bool(line.step)
    ),
    Field("JobName", 10, lambda line: "batch" if line.step == "batch" else line.row.spec.name),
    Field("State", 10, lambda line: line.state),
    Field("ExitCode", 8, lambda line: line.row.script_exit if line.step else line.row.exit),
    Field("DerivedExitCode", 15, _of_job(lambda _: "0:0")),
    Field("Reason", 22, _of_job(lambda row: row.reason)),
    Field("User", 9, _of_job(lambda row: row.user)),
    Field("UID", 6, _of_job(lambda row: finding.uid_of(row.user))),
    Field("Group", 9, _of_job(lambda row: row.user)),
    Field("Cluster", 10, lambda _: CLUSTER_NAME),
    Field("Partition", 10, _of_job(lambda row: row.partition)),
    Field("QOS", 10, _given("qos", "normal")),
    Field("Comment", 14, _given("comment")),
    Field("Constraints", 19, _given("constraint")),
    Field("WCKey", 10, _given("wckey")),
    Field("WorkDir", 20, _of_job(lambda row: row.spec.cwd)),
    Field("StdOut", 20, _of_job(lambda row: row.file(None))),
    Field("StdErr", 20, _of_job(lambda row: row.file(row.script.error))),
    Field("SubmitLine", 20, _of_job(lambda r: shlex.join([r.script.origin, *r.spec.command]))),
    Field("Restarts", 8, _of_job(lambda row: row.restarts)),
    Field("NodeList", 15, lambda line: line.row.node_list or "None assigned"),
    Field("NNodes", 8, lambda line: line.row.node_count),
    Field("AllocNodes", 10, lambda line: len(line.row.nodes)),
    Field("ReqNodes", 8, lambda line: line.row.spec.task_count),
    Field("NCPUS", 10, lambda line: line.row.cpus),
    Field("AllocCPUS", 10, lambda line: line.row.cpus),
    Field("ReqCPUS", 8, lambda line: int(line.row.spec.amount.cpus)),
    Field("NTasks", 8, _of_step(lambda line: 1 if line.step == "batch" else line.row.script.tasks)),
    Field("AllocTRES", 10, lambda line: line.row.allocated),
    Field("ReqTRES", 10, _of_job(lambda row: row.requested)),
    Field(
        "ReqMem",
        10,
        lambda line: (
            ""
            if line.step
            else line.memory((line.row.spec.mem_mib or 0) * line.row.spec.task_count, "")
        ),
    ),
    Field("MaxRSS", 10, _of_step(lambda line: line.peak)),
    Field("AveRSS", 10, _of_step(lambda line: line.peak)),
    Field("TotalCPU", 10, lambda line: line.cpu_time),
    Field("CPUTime", 10, lambda line: _duration(line.row.cpus * line.row.seconds)),
    Field("CPUTimeRAW", 10, lambda line: line.row.cpus * line.row.seconds),
    Field("Elapsed", 10, lambda line: _duration(line.row.seconds)),
    Field("ElapsedRaw", 10, lambda line: line.row.seconds),
    Field("Timelimit", 10, _of_job(lambda row: _duration(row.spec.time_seconds))),
    Field("TimelimitRaw", 10, _of_job(_limit_minutes)),
    Field("Reserved", 10, _of_job(_waited)),
    Field("Planned", 10, _of_job(_waited)),
    Field("Submit", 19, lambda line: date(line.row.job.submitted_at, "Unknown")),
    Field("Eligible", 19, lambda ln: date(ln.row.spec.begin_at or ln.row.job.submitted_at, "")),
    Field("Start", 19, _started_at),
    Field("End", 19, lambda line: date(line.row.job.finished_at, "Unknown")),
]
FIELDS = sorted(
    [*_MEASURED, *(Field(name, 10, lambda _: "") for name in _EMPTY.split())],
    key=lambda field: field.name.lower(),
)


def _columns(text: str) -> Iterator[Field]:
    for item in filter(None, map(str.strip, text.split(","))):
        name, _, width = item.partition("%")
        meant = [field for field in FIELDS if field.name.lower().startswith(name.lower())]
        if name.lower() == "all":
            yield from FIELDS
        elif not (meant and re.fullmatch(r"(-?[0-9]{1,4})?", width)):
            raise BadInput(f'Invalid field requested: "{item}"')
        else:
            yield meant[0]._replace(width=int(width or meant[0].width))


def _cell(text: str, width: int) -> str:
    if 0 < abs(width) < len(text):
        text = f"{text[: abs(width) - 1]}+"
    return (text.ljust(-width) if width < 0 else text.rjust(width)) + " "


def run(arguments: list[str]) -> None:
    first = from_variables(os.environ, {"SACCT_FORMAT": "format"})
    if not (read := console.read_arguments("sacct", arguments, _FLAGS, first=first)):
        return
    options = read[0]  # Slurm passes over any other word too, and Snakemake gives it some
    if "helpformat" in options:
        console.print_lines(field.name for field in FIELDS)
        return
    usual = _BRIEF if "brief" in options else _LONG if "long" in options else _USUAL
    columns = list(_columns(options.text("format", usual)))
    table = [[field.name for field in columns]] * ("noheader" not in options)
    table += ([str(f.value(line)) for f in columns] for line in _lines(console.connect(), options))
    if "parsable" in options or "parsable2" in options:
        joint = options.text("delimiter", "|")
        end = "" if "parsable2" in options else joint
        texts = (joint.join(map(printable, cells)) + end for cells in table)
        print(*(f"{text}\n" for text in texts), sep="", end="")
        return
    if "noheader" not in options:
        names = [field.name[: abs(field.width) or None] for field in columns]
        table[:1] = [names, ["-" * abs(field.width) for field in columns]]
    widths = [field.width for field in columns]
    console.print_lines("".join(map(_cell, cells, widths)) for cells in table)


def _lines(session: Session, options: Options) -> Iterator[Line]:
    cluster, job_ids = session.overview(), finding.parse_ids(options.texts("jobs"))
    start, end = (
        options.get(name, lambda text: values.moment(text, cluster.now, ahead=False))
        for name in ("starttime", "endtime")
    )
    states, users = rows.states_named(options, "state"), options.listed("user")
    if not (users or job_ids or session.may_act_for("")):
        users = [session.user]
    is_wanted = (
        finding.owners(users, session, cluster) if users and "allusers" not in options else None
    )
    if start is None and not job_ids:
        start = cluster.now if states else values.moment("today", time.time(), ahead=False)
    #: By job, the steps that are asked for. An empty name is the job with all its steps.
    steps: dict[str, set[str]] = {}
    if job_ids:
        found = finding.find(session, job_ids)
        for each, jobs in found.items():
            for job in jobs:
                steps.setdefault(job.id, set()).add(each.step or "")
        jobs = [job for job in finding.all_of(found) if not is_wanted or is_wanted(job.user)]
    else:
        jobs = session.select(start, is_wanted)
    units = options.get("units", lambda text: choice(*"kmgtp")(text).upper()) or ""
    within = (job for job in jobs if _overlaps(job, start, end))
    joins = "array" not in options and not any(each.indices for each in job_ids)
    for row in rows.matching(rows.rows_of(within, cluster, joins_arrays=joins), options):
        line, asked = Line(row, "", units), steps.get(row.job.id, {""})
        if states and line.state.split()[0] not in states:
            continue
        if "" in asked or "allocations" in options:
            yield line
        step = {"srun": "0", "salloc": None}.get(row.script.origin, "batch")
        if step and row.tasks and "allocations" not in options and asked & {"", step}:
            yield line._replace(step=step)


def _overlaps(job: Job, start: float | None, end: float | None) -> bool:
    has_ended_before = start and job.finished_at and job.finished_at < start
    return not (has_ended_before or (end and int(job.submitted_at) > end))
