"""Slurm batch scripts: the variables that they expect, and the names of their output files."""

import json
import re
import socket
from itertools import groupby

from mlsched.model import ids
from mlsched.model.addresses import LOOPBACK
from mlsched.model.job import Assignment, first_slurm_ids
from mlsched.model.spec import BatchScript
from mlsched.seams import Driver, TaskContext

from ..launchers.local import PROGRAM
from ..launchers.steps import spread
from ..launchers.variables import FILES_VARIABLE
from .gang import hosts_of

#: Slurm's value for the array index of a job that is in no array.
_NO_INDEX = "4294967294"


class ScriptDriver(Driver):
    def command(self, task: TaskContext) -> list[str]:
        return [*PROGRAM, "slurm", *super().command(task)]

    def defaults(self, task: TaskContext) -> dict[str, str]:
        return _variables(task, task.spec.script or BatchScript())

    def threads(self, task: TaskContext) -> int:
        per_task = cores_per_task(task.assignment, task.spec.script or BatchScript())
        return min(super().threads(task), per_task)


def cores_per_task(assignment: Assignment, script: BatchScript) -> int:
    per_node = spread(script.tasks, assignment.spec.workers)[0]
    return script.cpus_per_task or max(1, len(assignment.cpus) // per_node)


def _variables(task: TaskContext, script: BatchScript) -> dict[str, str]:
    assignment, gpus, workdir, redis_host, _ = task
    spec, host = assignment.spec, socket.gethostname()
    job, _, rank = ids.split_task_key(assignment.key)
    number, job_number = assignment.slurm_ids or first_slurm_ids(job)
    peers = hosts_of(assignment.peers, redis_host)
    hosts = [host] if spec.workers == 1 else peers or [LOOPBACK] * spec.workers
    tasks = spread(script.tasks, spec.workers)
    given: dict[str, object] = {
        **dict.fromkeys(("JOB_ID", "JOBID"), job_number),
        **dict.fromkeys(("JOB_NODELIST", "NODELIST"), ",".join(hosts)),
        **dict.fromkeys(("JOB_NUM_NODES", "NNODES"), spec.workers),
        **dict.fromkeys(("NTASKS", "NPROCS"), sum(tasks) if script.counts_tasks else None),
        **dict.fromkeys(("PROCID", "LOCALID"), 0),
        "JOB_NAME": spec.name,
        "JOB_USER": ids.owner(job),
        "CLUSTER_NAME": "mlsched",
        "SUBMIT_DIR": workdir,
        "NODEID": rank,
        "NTASKS_PER_NODE": tasks[0] if script.counts_tasks else None,
        "TASKS_PER_NODE": _runs(tasks),
        "CPUS_PER_TASK": cores_per_task(assignment, script),
        "CPUS_ON_NODE": max(spec.cpus or 1, len(assignment.cpus)),
        "JOB_CPUS_PER_NODE": _runs([spec.cpus or len(assignment.cpus)] * spec.workers),
        "MEM_PER_NODE": spec.mem_mib,
        "RESTART_COUNT": assignment.attempt - 1 or None,
    }
    if gpus:
        given |= dict.fromkeys(("GPUS_ON_NODE", "GPUS_PER_NODE"), spec.gpus)
        given |= {"GPUS": spec.total_gpus, "GPUS_PER_TASK": script.gpus_per_task}
        given["JOB_GPUS"] = ",".join(str(gpu.index) for gpu in gpus)
    if spec.element:
        names = ("ARRAY_TASK_MIN", "ARRAY_TASK_MAX", "ARRAY_TASK_COUNT")
        given |= dict(zip(names, spec.element.extent, strict=True))
        given |= {"ARRAY_JOB_ID": number, "ARRAY_TASK_ID": spec.element.index}
    variables = {f"SLURM_{name}": str(value) for name, value in given.items() if value is not None}
    variables["SLURMD_NODENAME"] = host
    usual = "slurm-%A_%a.out" if spec.element else "slurm-%j.out"
    fill = spec.element.fill if spec.element else str
    files = {
        "output": fill(_file_name(script.output or usual, variables)),
        "error": script.error and fill(_file_name(script.error, variables)),
        "append": script.append or assignment.attempt > 1,
        "required": bool(script.output or script.error),
    }
    return variables | {FILES_VARIABLE: json.dumps(files)}


def _runs(counts: list[int]) -> str:
    """Run-length encode the counts as Slurm does: `2(x3),1`."""
    runs = ((count, len(list(same))) for count, same in groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)


def _file_name(pattern: str, variables: dict[str, str]) -> str:
    job = variables["SLURM_JOB_ID"]
    meanings = {
        "%": "%",
        "j": job,
        "J": job,
        "n": "0",
        "t": "0",
        "s": "batch",
        "A": variables.get("SLURM_ARRAY_JOB_ID", job),
        "a": variables.get("SLURM_ARRAY_TASK_ID", _NO_INDEX),
        "x": variables["SLURM_JOB_NAME"].replace("/", "_"),
        "u": variables["SLURM_JOB_USER"],
        "N": variables["SLURMD_NODENAME"].partition(".")[0],
    }

    def fill(field: re.Match[str]) -> str:
        text = meanings.get(field[2], field[0])
        return text.zfill(min(10, int(field[1] or 0))) if text.isdigit() else text

    return re.sub(r"%([0-9]{0,2})(.)", fill, pattern)
