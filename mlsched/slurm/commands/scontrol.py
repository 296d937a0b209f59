"""`scontrol`: showing jobs, nodes and partitions, and changing them."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from mlsched.api.session import Session
from mlsched.api.updates import require_current
from mlsched.errors import BadInput, MlschedError, UnknownJob
from mlsched.model import events, ids
from mlsched.model.job import Job, State
from mlsched.model.values import text
from mlsched.slurm import changes, console, finding, hostlist, nodes, records, rows, values
from mlsched.slurm.options import Flags, Options

_FLAGS = Flags(f"{console.COMMON} h/help a/all d/details hide o/oneliner Q/quiet")
_USAGE = """COMMAND
  show job|node|partition [NAME], show config, show hostnames|hostlist|hostlistsorted [LIST]
  hold|release|requeue|requeuehold|suspend|resume JOBS, ping
  update JobId=ID [TimeLimit=[+|-]TIME] [JobName=NAME]
  update NodeName=NODES State=DRAIN|RESUME [Reason=TEXT]"""
_LISTS = ("hostnames", "hostlist", "hostlistsorted")


def _meant(word: str, choices: tuple[str, ...], problem: str) -> str:
    """Keywords may be cut short, in any case."""
    if not (word and (found := [each for each in choices if each.startswith(word.lower())])):
        raise BadInput(f"{problem}: {word}; mlsched has {', '.join(choices)}")
    return found[0]


def run(arguments: list[str]) -> None:
    if not (read := console.read_arguments("scontrol", arguments or ["-h"], _FLAGS, _USAGE)):
        return
    options, (typed, *words) = read[0], read[1] or [""]
    command = _meant(typed, ("show", "ping", "version", "update", *_ON_JOBS), "invalid keyword")
    if command == "show":
        console.print_lines(_show(options, *"=".join(words[:2]).partition("=")[::2]))
    elif command == "version":
        run(["--version"])
    elif command == "ping":
        is_up = console.connect().overview().scheduler_running
        print(f"Slurmctld(primary) at mlsched is {'UP' if is_up else 'DOWN'}", flush=True)
        if not is_up:
            raise MlschedError("the scheduler is not running")
    elif command == "update":
        _update(console.connect(), words)
    else:
        session = console.connect()
        job_ids = (re.sub("(?i)^job(id)?(=|$)", "", word) for word in words)
        _ON_JOBS[command](session, finding.require(session, job_ids))


def _show(options: Options, typed: str, name: str) -> list[str]:
    kinds = ("jobs", "jobid", "nodes", "nodename", "partitions", "partitionname", "configuration")
    if (kind := _meant(typed, (*kinds, *_LISTS), "invalid entity")) in _LISTS:
        return _hosts(kind, name)
    session = console.connect()
    cluster = session.overview()
    if kind == "configuration":
        return records.configuration(cluster)
    if kind.startswith("job"):
        jobs = (
            finding.require(session, [name])
            if name
            else session.select(cluster.now - rows.KEPT_SECONDS)
        )
        found = list(map(records.of_job, rows.rows_of(jobs, cluster, joins_arrays=True)))
    elif kind.startswith("node"):
        known = {member.node.spec.name: member for member in nodes.members(cluster)}
        found = [records.of_node(_named(known, each, "Node")) for each in _expand(name) or known]
    else:
        all_of = nodes.partitions(cluster)
        names = [name] if name else all_of
        found = [records.of_partition(n, _named(all_of, n, "Partition")) for n in names]
    lines = []
    for record in found:
        first, *rest = (
            " ".join(f"{key}={value}" for key, value in line.items()) for line in record
        )
        is_one = "oneliner" in options
        lines += [" ".join([first, *rest])] if is_one else [first, *(f"   {e}" for e in rest), ""]
    return lines or ["No jobs in the system"] * kind.startswith("job")


def _named(known: dict[str, Any], name: str, kind: str) -> Any:
    if name not in known:
        raise BadInput(f"{kind} {name} not found")
    return known[name]


def _expand(listed: str) -> list[str]:
    try:
        return hostlist.expand(listed)
    except ValueError as error:
        raise BadInput(f"Invalid hostlist: {error}") from None


def _hosts(kind: str, listed: str) -> list[str]:
    listed = listed or os.environ.get("SLURM_JOB_NODELIST") or os.environ.get("SLURM_NODELIST", "")
    if listed.startswith("/") and kind != "hostnames":
        with open(listed, encoding="utf-8-sig", errors="replace") as file:
            listed = file.read(1 << 22)
    if not (names := _expand(listed)):
        raise BadInput("host list is empty")
    names = sorted(names, key=hostlist.natural_order) if kind == "hostlistsorted" else names
    return names if kind == "hostnames" else [hostlist.compress(names)]


def _amend(session: Session, jobs: list[Job], **fields: Any) -> None:
    if not (names := changes.targets(session, jobs)):
        raise UnknownJob(f"Job has already finished for job {jobs[0].slurm_id}")
    session.change([events.Amended(name, **fields) for name in names])


def _requeue(session: Session, jobs: list[Job], hold: bool = False) -> None:
    if refusing := next(
        (job for job in jobs if not job.spec.may_requeue or job.reason == "rejected"), None
    ):
        raise BadInput(f"Requested operation is presently disabled for job {refusing.slurm_id}")
    if all(job.state is State.QUEUED for job in jobs):
        raise BadInput(f"Job is pending execution for job {jobs[0].slurm_id}")
    changes.require_own(session, jobs)
    require_current(jobs)
    running = changes.targets(session, [job for job in jobs if job.attempt])
    finished: defaultdict[str, list[str]] = defaultdict(list)
    for job in (job for job in jobs if job.state.finished):
        finished[ids.array_of(job.id)].append(job.id)
    requests = [events.RequeueRequested(name, hold) for name in running]
    requests += (events.RequeueRequested(name, hold, (*own,)) for name, own in finished.items())
    session.change(requests)


def _suspend(session: Session, jobs: list[Job]) -> None:
    from mlsched.api import updates

    if not (running := changes.targets(session, [job for job in jobs if job.attempt])):
        raise BadInput(f"Job is not running for job {jobs[0].slurm_id}")
    for job in updates.pause(session, running):
        if problem := updates.why_not_paused(job):
            raise MlschedError(problem)


_ON_JOBS: dict[str, Callable[[Session, list[Job]], None]] = {
    "hold": lambda session, jobs: _amend(session, jobs, held=True),
    "uhold": lambda session, jobs: _amend(session, jobs, held=True),
    "release": lambda session, jobs: _amend(session, jobs, held=False),
    "resume": lambda session, jobs: _amend(session, jobs, held=False),
    "requeue": _requeue,
    "requeuehold": lambda session, jobs: _requeue(session, jobs, hold=True),
    "suspend": _suspend,
}


def _update(session: Session, words: list[str]) -> None:
    if len(words) > 1 and "=" not in words[0]:
        words = [f"{words[0]}={words[1]}", *words[2:]]
    fields = {key.lower(): value for key, _, value in (word.partition("=") for word in words)}
    try:
        if job_id := fields.pop("jobid", None) or fields.pop("job", None):
            _update_jobs(session, finding.require(session, [job_id]), fields)
        else:
            _update_nodes(session, fields.pop("nodename", "") or fields.pop("node", ""), fields)
    except ValueError as error:
        raise BadInput(str(error)) from None


def _update_jobs(session: Session, jobs: list[Job], fields: dict[str, str]) -> None:
    if not fields or fields.keys() - {"timelimit", "jobname", "name"}:
        raise BadInput("of a job, TimeLimit and JobName can be changed; see `mlsched update` too")
    name, seconds = fields.get("jobname", fields.get("name")), None
    if limit := fields.get("timelimit"):
        require_current(jobs)
        before = jobs[0].spec.time_seconds
        sign = {"+": 1, "-": -1}.get(limit[0], 0) if limit != "-1" else 0
        seconds = float(values.seconds(limit[abs(sign) :]) or 0)
        if sign and (seconds := (before or 0) + sign * seconds if before else 0) <= 0:
            raise BadInput("the job has no time limit to add to, or none would be left")
    _amend(session, jobs, time_seconds=seconds, name=name and text(200)(name))


def _update_nodes(session: Session, listed: str, fields: dict[str, str]) -> None:
    from mlsched.api import admin

    state = fields.get("state", "").lower()
    if not listed or state not in ("drain", "resume", "undrain", "idle"):
        raise BadInput("give JobId=ID, or NodeName=NODES with State=DRAIN or State=RESUME")
    session.require_admin("scontrol update NodeName")
    reason = text(200)(fields.get("reason") or "drained by an admin") if state == "drain" else None
    names, known = _expand(listed), session.overview().nodes
    for node in [_named(known, name, "Node") for name in names]:
        admin.send(session, events.NodeDrained(node.spec.name, reason))
