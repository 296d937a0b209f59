"""Slurm's jobs: the variables that they expect, and what `launchers/slurm.py` is told of them."""

import json
import math
import socket
from contextlib import suppress

from mlsched.model import ids
from mlsched.model.addresses import LOOPBACK
from mlsched.model.environment import SCRIPT_VARIABLE
from mlsched.model.job import first_slurm_ids
from mlsched.model.node import MAIN_PARTITION
from mlsched.model.spec import BatchScript
from mlsched.seams import Driver, TaskContext
from mlsched.slurm import filenames, hostlist, programs, values
from mlsched.slurm.selectors import CLUSTER_NAME

from ..launchers.local import PROGRAM
from ..launchers.steps.allocation import Job, Worker
from .gang import hosts_of

#: The options that Slurm repeats in variables, as they were given.
_REPEATED = ("ntasks-per-node", "ntasks-per-gpu", "cpus-per-gpu", "gpus", "gpus-per-node")


class ScriptDriver(Driver):
    def command(self, task: TaskContext) -> list[str]:
        return [*PROGRAM, "slurm", *super().command(task)]

    def defaults(self, task: TaskContext) -> dict[str, str]:
        script, workers = _script(task), _workers(task)
        given = _of_job(task, script, workers) | _of_options(task, script) | _of_array(task)
        if script.origin == "submit":  # these too, whatever the script asks for
            given |= {"CPUS_PER_TASK": _cores_per_task(task)}
            given |= {"NTASKS_PER_NODE": workers[0].tasks if script.counts_tasks else None}
            given |= {"GPUS": task.spec.total_gpus or None, "GPUS_PER_NODE": task.spec.gpus or None}
            given |= {"MEM_PER_NODE": task.spec.mem_mib}
        variables = {f"SLURM_{name}": str(v) for name, v in given.items() if v is not None}
        variables["SLURMD_NODENAME"] = workers[task.rank].node
        return variables | ({} if script.is_attached else {"ENVIRONMENT": "BATCH"})

    def threads(self, task: TaskContext) -> int:
        return min(super().threads(task), _cores_per_task(task))

    def files(self, task: TaskContext, variables: dict[str, str]) -> dict[str, str]:
        script, element = _script(task), task.spec.element

        def name(pattern: str | None) -> str | None:
            filled = pattern and filenames.fill(pattern, variables, socket.gethostname())
            return filled and task.spec.fill([filled])[0]

        usual = "/dev/null" if script.is_attached else filenames.usual(element is not None)
        job = Job(
            rank=task.rank,
            workers=_workers(task),
            mem_mib=task.spec.mem_mib,
            cpus_per_task=script.cpus_per_task,
            gpus_per_task=script.gpus_per_task,
            has_open_cores=task.spec.cpus is None,
            given=script.given,
            is_attached=script.is_attached,
            input=name(script.input),
            output=name(script.output or usual) or usual,
            error=name(script.error),
            append=script.append or task.assignment.attempt > 1,
            needs_files=bool(script.output or script.error),
        )
        text = variables.pop(SCRIPT_VARIABLE, "")
        return {programs.JOB_FILE: json.dumps(job), programs.SCRIPT_FILE: "" if task.rank else text}

    def hosts(self, task: TaskContext) -> dict[str, str]:
        workers, found = _workers(task), {}
        for worker in workers if [w.host for w in workers] != [socket.gethostname()] else ():
            with suppress(OSError, UnicodeError):
                found[worker.host] = str(socket.getaddrinfo(worker.address, None)[0][4][0])
        return found


def _script(task: TaskContext) -> BatchScript:
    return task.spec.script or BatchScript()


def _workers(task: TaskContext) -> list[Worker]:
    if len(hosts := task.assignment.hosts) != task.spec.workers:
        raise ValueError("the scheduler did not name the job's nodes; upgrade and restart it")
    addresses = [LOOPBACK] if len(hosts) == 1 else hosts_of([h[1] for h in hosts], task.redis_host)
    each, more = divmod(max(_script(task).tasks, len(hosts)), len(hosts))
    workers: list[Worker] = []
    for rank, ((node, _, cores), address) in enumerate(zip(hosts, addresses, strict=True)):
        host = f"{node}-w{rank}" if any(other.node == node for other in workers) else node
        workers.append(Worker(node, host, address, cores, each + (rank < more)))
    return workers


def _cores_per_task(task: TaskContext) -> int:
    own = _workers(task)[task.rank]
    return _script(task).cpus_per_task or max(1, own.cores // own.tasks)


def _of_job(task: TaskContext, script: BatchScript, workers: list[Worker]) -> dict[str, object]:
    assignment, job = task.assignment, ids.split_task_key(task.assignment.key)[0]
    tasks = [worker.tasks for worker in workers]
    return {
        **dict.fromkeys(("JOB_ID", "JOBID"), (assignment.slurm_ids or first_slurm_ids(job))[1]),
        **dict.fromkeys(("JOB_NUM_NODES", "NNODES"), len(workers)),
        **dict.fromkeys(("NTASKS", "NPROCS"), sum(tasks) if script.counts_tasks else None),
        **dict.fromkeys(("PROCID", "LOCALID", "GTIDS"), 0),
        "JOB_NAME": task.spec.name,
        "JOB_USER": ids.owner(job),
        "CLUSTER_NAME": CLUSTER_NAME,
        "SUBMIT_DIR": task.workdir,
        "NODEID": task.rank,
        "TASKS_PER_NODE": hostlist.repeats(tasks),
        "CPUS_ON_NODE": workers[task.rank].cores,
        "JOB_CPUS_PER_NODE": hostlist.repeats(worker.cores for worker in workers),
        "RESTART_COUNT": assignment.attempt - 1 or None,
        "GPUS_ON_NODE": len(task.gpus) or None,
        "JOB_GPUS": ",".join(str(gpu.index) for gpu in task.gpus) or None,
    }


def _of_options(task: TaskContext, script: BatchScript) -> dict[str, object]:
    given = script.given
    found: dict[str, object] = {n.upper().replace("-", "_"): given.get(n) for n in _REPEATED}
    found |= {f"JOB_{name.upper()}": given.get(name) for name in ("account", "qos", "dependency")}
    for unit in ("cpu", "gpu"):
        if size := given.get(f"mem-per-{unit}"):
            found[f"MEM_PER_{unit.upper()}"] = math.ceil(values.size_mib(size) or 0)
    return found | {
        "JOB_PARTITION": given.get("partition", "").partition(",")[0] or MAIN_PARTITION,
        "CPUS_PER_TASK": script.cpus_per_task,
        "GPUS_PER_TASK": script.gpus_per_task,
        "MEM_PER_NODE": None
        if given.keys() & {"mem-per-cpu", "mem-per-gpu"}
        else task.spec.mem_mib,
    }


def _of_array(task: TaskContext) -> dict[str, object]:
    if not (element := task.spec.element):
        return {}
    job = ids.split_task_key(task.assignment.key)[0]
    return {
        **dict(
            zip(
                ("ARRAY_TASK_MIN", "ARRAY_TASK_MAX", "ARRAY_TASK_COUNT"),
                element.extent,
                strict=True,
            )
        ),
        "ARRAY_JOB_ID": (task.assignment.slurm_ids or first_slurm_ids(job))[0],
        "ARRAY_TASK_ID": element.index,
        "ARRAY_TASK_STEP": element.step,
    }
