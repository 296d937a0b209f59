"""`show`: the details of one job or array."""

import shlex
from collections.abc import Iterator
from typing import Any

from mlsched.api.display import printable
from mlsched.api.forecasts import hindsight_view
from mlsched.api.nodes import nodes_up
from mlsched.api.output import last_lines
from mlsched.api.session import Session
from mlsched.api.views import driver_rows, history_view, job_view, progress_text, value_text
from mlsched.cli.jobs.table import HEADER, job_rows
from mlsched.cli.parser import Parser
from mlsched.cli.terminal import clock, print_json, print_table, shorten
from mlsched.model import wording
from mlsched.model.job import Job
from mlsched.model.spec import DIFF_FILE
from mlsched.scheduling.reasons import describe_request

Row = tuple[str, object]


def show(parser: Parser) -> None:
    parser.add_argument("id", metavar="ID", help="a job or an array")
    arguments = parser.read()
    session = Session(arguments.url)
    job = session.load(arguments.id)
    cluster = session.overview()
    if job.spec.expands:
        _show_array(session, job, arguments.json)
        return
    may_read = session.may_act_for(job.user)
    tail = last_lines(session, job, nodes_up(cluster)) if may_read else []
    view: dict[str, Any] = job_view(job, cluster)
    view |= {"history": history_view(job), "log_tail": tail}
    view["hindsight"] = hindsight_view(job, session.family(job), cluster.now)
    if arguments.json:
        print_json(view)
        return
    print_table(None, (row for row in _details(job, view) if row[1] not in (None, "")))
    if view["log_tail"]:
        print(
            "\nlast output:",
            *(f"  {printable(line.expandtabs())}" for line in view["log_tail"]),
            sep="\n",
        )


def _show_array(session: Session, array: Job, as_json: bool) -> None:
    cluster, jobs = session.overview(), session.expand(array)
    if as_json:
        print_json(job_view(array, cluster) | {"jobs": [job_view(job, cluster) for job in jobs]})
        return
    print(printable(f"{array.id} ({array.spec.name}): {array.message}"), end="\n\n")
    print_table(HEADER, job_rows(jobs, cluster))


def _details(job: Job, view: dict[str, Any]) -> Iterator[Row]:
    yield from (
        (name, view[name]) for name in ("id", "name", "state", "reason", "message", "waiting")
    )
    yield "note", "its node is unreachable; it may well be running" if view["unreachable"] else None
    yield "exit code", job.exit_code
    yield "command", shorten(shlex.join(view["command"]), 2000)
    yield "image", view["image"]
    yield "slurm id", job.slurm_id if job.spec.script else None
    if (tree := job.spec.tree) and tree.commit:
        yield "commit", tree.commit + f", with the edits in {DIFF_FILE}" * tree.has_edits
    yield "resumes", job.spec.resumes_from
    values_given = (view["array"] or {}).get("parameters", {}).items()
    yield "values", " ".join(f"{name}={value}" for name, value in values_given)
    yield "asked for", describe_request(job.spec)
    yield "time limit", job.spec.time_seconds and wording.duration(job.spec.time_seconds)
    yield "not before", clock(job.spec.begin_at)
    yield from (("urgency", job.spec.urgency), ("deadline", clock(job.spec.deadline_at)))
    yield "priority", None if job.state.finished else job.priority.value
    earlier = ", ".join(str(each["reason"]) for each in view["history"][:-1][-10:])
    yield "attempts", f"{len(job.attempts)} (before: {earlier})" if earlier else len(job.attempts)
    yield "suspensions", view["suspensions"] or None
    yield from ((name, clock(view[f"{name}_at"])) for name in ("submitted", "started", "finished"))
    yield "ran", wording.duration(view["run_seconds"]) if job.started_at else None
    yield "idle for", view["idle_seconds"] and wording.duration(view["idle_seconds"])
    yield "progress", progress_text(view)
    if latest := value_text(view):
        best = "" if view["best"] is None else f", best {view['best']:.4g}"
        yield "metric", f"{latest} at step {view['value_step']:.15g}{best}"
    yield "stop rule", view["stop_withheld"] or _saving(view)
    yield "GPU type", view["gpu_type"]
    yield "batch size", job.spec.batch
    yield from driver_rows(view)
    for rank, task in enumerate(view["tasks"]):
        gpus = f", GPUs {task['gpus']}" if task["gpus"] else ""
        label = f"rank {rank}" if job.spec.worker_range else "node"
        name = f" ({job.spec.graph[rank].name})" if job.spec.graph else ""
        yield label + name, task["node"] + (f", cores {task['cpus']}{gpus}" if task["cpus"] else "")
    yield "cache", view["cache"] and _cache(view["cache"])
    for task in view["tasks"][:1]:
        yield "workdir", task["workdir"]
        yield (
            "checkpoints",
            task["checkpoint_dir"] if job.storage or not job.state.finished else None,
        )
        yield "memory limit", task["mem_enforcement"] and f"enforced by {task['mem_enforcement']}"
        yield "usage", _usage(task["usage"]) if task["usage"] and task["pid"] else None


def _saving(view: dict[str, Any]) -> str | None:
    if (found := view["hindsight"]) and found["step"] is None:
        so_far = "" if view["finished_at"] else " so far"
        return f"none; --stop converged would have saved nothing{so_far}"
    if found:
        return (
            f"none; --stop converged would have ended it near step {found['step']} with a best of "
            f"{found['best']:.4g}, and saved about {wording.duration(found['saved_seconds'])}"
        )
    seconds = view["saved_seconds"]
    return f"saved about {wording.duration(seconds)}" if seconds else None


def _cache(cache: dict[str, Any]) -> str:
    ways = wording.count(cache["ways"], "way") if cache["ways"] else "the common ways"
    bandwidth = f" and {cache['bandwidth_gb_s']:.1f} GB/s" if cache["bandwidth_gb_s"] else ""
    note = ", alone while it is profiled" if cache["profiling"] else ", alone" * cache["alone"]
    return f"{ways}{bandwidth}{note}; {cache['enforcement']}"


def _usage(usage: dict[str, Any]) -> str:
    cpu, memory = wording.duration(usage["cpu_seconds"]), wording.size(usage["mem_mib"])
    gpu = f", {wording.size(usage['gpu_mem_mib'])} on GPUs" if usage["gpu_mem_mib"] else ""
    return f"{cpu} of CPU, {memory} of memory{gpu}"
