"""`squeue`: the jobs that wait or run."""

import math
import os
import time
from collections.abc import Callable
from operator import attrgetter

from mlsched.api.session import Session
from mlsched.errors import UnknownJob
from mlsched.model.job import State
from mlsched.model.values import whole
from mlsched.slurm import console, finding, rows
from mlsched.slurm.options import Flags, Options, from_variables
from mlsched.slurm.rows import STATES, Row, date, duration
from mlsched.slurm.selectors import CLUSTER_NAME
from mlsched.slurm.tables import Field, Table

_FLAGS = Flags(f"""
    {console.COMMON} A/account= a/all r/array array-unique o/format= O/Format= hide i/iterate=
    j/jobs? l/long me n/name= noconvert h/noheader w/nodelist= p/partition= P/priority S/sort=
    start t/states= u/user= only-job-state
    accounts>account names>name nodes>nodelist partitions>partition users>user
""")
_VARIABLES = {
    **{
        f"SQUEUE_{name.upper()}": name
        for name in ("format", "sort", "states", "partition", "array")
    },
    "SQUEUE_FORMAT2": "Format",
    "SQUEUE_USERS": "user",
    "SQUEUE_NAMES": "name",
}
_USUAL = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_STARTS = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"
#: The fields in which the waiting jobs of one job class and partition agree.
_ALIKE = "uUPtTrRNBDM"
_SHOWN = {"PENDING", "RUNNING", "SUSPENDED", "COMPLETING"}


def _given(name: str, absent: str = "(null)") -> Callable[[Row], str]:
    return lambda row: row.script.given.get(name) or absent


def _gres(count: int | None) -> str:
    return f"gres:gpu:{count}" if count else "N/A"


def _starts_at(row: Row) -> float | None:
    wait = row.cluster.waits.get(row.job.job_class or "")
    expected = wait.expected_start if wait and wait.job == row.job.id else None
    return row.started_at or row.job.not_before or expected


def _memory(row: Row) -> str:
    is_per_cpu = "mem-per-cpu" in row.script.given
    return rows.size((row.spec.mem_mib or 0) // ((row.spec.cpus or 1) if is_per_cpu else 1))


def _where(row: Row) -> str:
    return f"({row.reason})" if row.job.state in (State.QUEUED, State.FAILED) else row.node_list


def _priority(row: Row) -> int:
    """Slurm's are whole numbers, and 0 means held. This keeps the order of ours."""
    value = row.job.priority.value
    return 0 if row.job.held else round(1e6 * (2 + math.atan(value / 10)))


FIELDS: list[Field[Row]] = [
    Field("i jobarrayid", "JOBID", attrgetter("id")),
    Field("A jobid", "JOBID", lambda row: row.numbers[1]),
    Field("F arrayjobid", "ARRAY_JOB_ID", lambda row: row.numbers[0]),
    Field("K arraytaskid", "ARRAY_TASK_ID", lambda row: row.index or "N/A"),
    Field("j name", "NAME", attrgetter("spec.name")),
    Field("u username", "USER", attrgetter("user")),
    Field("U userid", "UID", lambda row: finding.uid_of(row.user)),
    Field("g groupname", "GROUP", attrgetter("user")),
    Field("P partition", "PARTITION", attrgetter("partition")),
    Field("t statecompact", "ST", lambda row: STATES[row.state]),
    Field("T state", "STATE", attrgetter("state")),
    Field("r reason", "REASON", attrgetter("reason")),
    Field("R reasonlist", "NODELIST(REASON)", _where),
    Field("N nodelist", "NODELIST", attrgetter("node_list")),
    Field("B batchhost", "EXEC_HOST", lambda row: (*row.nodes, "n/a")[0]),
    Field("n reqnodes", "REQ_NODES", _given("nodelist", "")),
    Field("x excnodes", "EXC_NODES", _given("exclude", "")),
    Field("Y schednodes", "SCHEDNODES", lambda _: "(null)"),
    Field("D numnodes", "NODES", attrgetter("node_count")),
    Field("C numcpus", "CPUS", attrgetter("cpus")),
    Field("c mincpus", "MIN_CPUS", lambda row: row.spec.cpus or 1),
    Field("numtasks", "TASKS", attrgetter("script.tasks")),
    Field("cpus-per-task", "CPUS_PER_TASK", lambda row: row.script.cpus_per_task or 1),
    Field("m minmemory", "MIN_MEMORY", _memory, lambda row: row.spec.mem_mib or 0),
    Field("d mintmpdisk", "MIN_TMP_DISK", lambda _: 0),
    Field("b gres tres-per-node", "TRES_PER_NODE", lambda row: _gres(row.spec.gpus)),
    Field("tres-per-job", "TRES_PER_JOB", lambda row: _gres(row.spec.total_gpus)),
    Field("tres-per-task", "TRES_PER_TASK", lambda row: _gres(row.script.gpus_per_task)),
    Field("tres tres-alloc", "TRES_ALLOC", lambda row: row.allocated or row.requested),
    Field("M timeused", "TIME", lambda row: duration(row.seconds), attrgetter("seconds")),
    Field(
        "l timelimit",
        "TIME_LIMIT",
        lambda row: duration(row.spec.time_seconds),
        lambda row: row.spec.time_seconds or math.inf,
    ),
    Field(
        "L timeleft",
        "TIME_LEFT",
        lambda row: duration(row.seconds_left),
        lambda row: math.inf if row.seconds_left is None else row.seconds_left,
    ),
    Field("V submittime", "SUBMIT_TIME", lambda row: date(row.job.submitted_at, "N/A")),
    Field("S starttime", "START_TIME", lambda row: date(_starts_at(row), "N/A")),
    Field("e endtime", "END_TIME", lambda row: date(row.ends_at, "N/A")),
    Field("pendingtime", "PENDING_TIME", lambda row: int(row.job.waited_seconds(row.cluster.now))),
    Field("Q prioritylong", "PRIORITY", _priority, _priority),
    Field("p priority", "PRIORITY", lambda row: f"{_priority(row) / 2**32:.14f}", _priority),
    Field("y nice", "NICE", lambda _: 0),
    Field("E dependency", "DEPENDENCY", attrgetter("dependency")),
    Field("f feature", "FEATURES", _given("constraint")),
    Field("k comment", "COMMENT", _given("comment")),
    Field("a account", "ACCOUNT", _given("account")),
    Field("q qos", "QOS", _given("qos", "normal")),
    Field("w wckey", "WCKEY", _given("wckey")),
    Field("v reservation", "RESERVATION", lambda _: "(null)"),
    Field("W licenses", "LICENSES", lambda _: "(null)"),
    Field("h oversubscribe", "OVER_SUBSCRIBE", lambda row: "NO" if row.spec.exclusive else "OK"),
    Field("O contiguous", "CONTIGUOUS", lambda _: 0),
    Field("X corespec", "CORE_SPEC", lambda _: "N/A"),
    Field("z sct", "S:C:T", lambda _: "*:*:*"),
    Field("H sockets", "SOCKETS_PER_NODE", lambda _: "*"),
    Field("I cores", "CORES_PER_SOCKET", lambda _: "*"),
    Field("J threads", "THREADS_PER_CORE", lambda _: "*"),
    Field("o command", "COMMAND", attrgetter("command")),
    Field("Z workdir", "WORK_DIR", attrgetter("spec.cwd")),
    Field("stdout", "STDOUT", lambda row: row.file(None)),
    Field("stderr", "STDERR", lambda row: row.file(row.script.error)),
    Field("stdin", "STDIN", lambda row: row.file(row.script.input or os.devnull)),
    Field("restartcnt", "RESTART_COUNT", attrgetter("restarts")),
    Field("requeue", "REQUEUE", lambda row: int(row.spec.may_requeue)),
    Field("batchflag", "BATCH_FLAG", lambda row: int(not row.script.is_attached)),
    Field("exit_code", "EXIT_CODE", attrgetter("exit")),
    Field("cluster", "CLUSTER", lambda _: CLUSTER_NAME),
]


def run(arguments: list[str]) -> None:
    first = from_variables(os.environ, _VARIABLES)
    if not (read := console.read_arguments("squeue", arguments, _FLAGS, first=first)):
        return
    options, words = read
    if words and "jobs" not in options:
        raise UnknownJob(f"Unrecognized option: {words[0]}")
    table = Table(FIELDS)
    if "Format" in options:
        table.use_names(options.text("Format"))
    else:
        usual = _STARTS if "start" in options else _LONG if "long" in options else _USUAL
        table.use_letters(options.text("format", usual))
    job_ids, session = finding.parse_ids([options.text("jobs"), *words]), console.connect()
    while True:
        found = _rows(session, options, job_ids)
        table.sort(found, options.text("sort"))
        has_header = "noheader" not in options
        title = [time.ctime()] * (has_header and ("long" in options or "iterate" in options))
        console.print_lines(title + table.lines(found, has_header, _kinds(found), _ALIKE))
        if not (seconds := options.get("iterate", whole(1, 10**9))):
            return
        print(flush=True)
        time.sleep(seconds)


def _kinds(found: list[Row]) -> list[object]:
    firsts = {wait.job for wait in found[0].cluster.waits.values()} if found else set()
    return [
        job.id
        if job.attempts or not job.job_class or job.id in firsts
        else (job.job_class, row.partition, row.state)
        for row in found
        for job in (row.job,)
    ]


def _rows(session: Session, options: Options, job_ids: list[finding.JobId]) -> list[Row]:
    cluster = session.overview()
    states = rows.states_named(options, "states") or ({"PENDING"} if "start" in options else _SHOWN)
    users = options.listed("user") + [session.user] * ("me" in options)
    is_wanted = finding.owners(users, session, cluster) if users else None
    if not job_ids:
        since = None if states <= _SHOWN else cluster.now - rows.KEPT_SECONDS
        jobs = session.select(since, is_wanted)
    elif (jobs := finding.all_of(finding.find(session, job_ids))) or len(job_ids) > 1:
        jobs = [job for job in jobs if not is_wanted or is_wanted(job.user)]
    else:
        raise UnknownJob(f"slurm_load_jobs error: {finding.UNKNOWN}")
    joins = "array" not in options and not any(each.indices for each in job_ids)
    found = (row for row in rows.rows_of(jobs, cluster, joins_arrays=joins) if row.state in states)
    found_rows = rows.matching(found, options)
    found_rows.sort(key=lambda row: (row.partition, STATES[row.state], -row.job.priority.value))
    return found_rows
