"""The environment that a task's command gets."""

import math
import os
from collections.abc import Mapping
from pathlib import Path

from mlsched.model import ids
from mlsched.model.environment import Environment, inheritable
from mlsched.model.spec import JobSpec
from mlsched.runtime.reporting import CONTROL_VARIABLE
from mlsched.runtime.startup import ALLOWS_VARIABLE, ORIGIN_VARIABLE, TREE_VARIABLE
from mlsched.runtime.threads import THREAD_VARIABLES, THREADS_VARIABLE
from mlsched.seams import Driver, TaskContext

from ..job_library import python_path
from .gang import gang_variables


def _allows(spec: JobSpec) -> str:
    """Return what a trainer's hook may do besides reporting, such as `stop,save`."""
    restarts = spec.may_run_again
    # At its time limit a job saves for `rerun --resume`.
    saves = restarts or spec.time_seconds or spec.resumes_from
    given = {"stop": spec.has_rule, "save": saves, "restart": restarts}
    return ",".join(name for name, is_allowed in given.items() if is_allowed)


def _thread_variables(cores: int, own: Mapping[str, str]) -> dict[str, str]:
    """Return thread counts for each library. A user's OMP_NUM_THREADS applies to all of them."""
    chosen = own.get("OMP_NUM_THREADS", "").partition(",")[0]
    counts = dict.fromkeys(THREAD_VARIABLES, chosen or str(cores))
    counts["TF_NUM_INTEROP_THREADS"] = str(min(2, cores))
    counts |= {name: own[name] for name in counts if own.get(name)}
    return counts if chosen else counts | {THREADS_VARIABLE: str(cores)}


def _earlier_variables(spec: JobSpec, storage: Path) -> dict[str, str]:
    """Where the jobs of `--after` ran, and where they kept their checkpoints."""
    workdirs = (storage / each.folder / "work" / each.workdir for each in spec.earlier)
    checkpoints = (storage / each.folder / "checkpoints" for each in spec.earlier)
    return {
        "MLSCHED_AFTER_WORKDIR": os.pathsep.join(map(str, workdirs)),
        "MLSCHED_AFTER_CHECKPOINT_DIR": os.pathsep.join(map(str, checkpoints)),
    }


def task_environment(
    driver: Driver,
    task: TaskContext,
    submitted: Environment,
    node_variables: Mapping[str, str],
    *,
    node: str,
    checkpoint_dir: str,
    control_dir: str,
    library: Path,
) -> dict[str, str]:
    """Merge, in rising precedence: inherited variables, defaults, `--env`, the scheduler's."""
    assignment, _, workdir, redis_host, _ = task
    explicit = dict(
        zip(submitted.explicit, task.spec.fill(submitted.explicit.values()), strict=True)
    )
    explicit |= driver.variables(task)
    variables = inheritable(node_variables) if task.spec.node_env else dict(submitted.inherited)
    variables = driver.inherited(task, variables) | driver.defaults(task)
    variables |= _thread_variables(driver.threads(task), submitted.inherited | explicit)
    variables["PYTHONUNBUFFERED"] = "1"
    defaults, gang = gang_variables(assignment, redis_host)
    # How long torchrun lets its other ranks live once one has exited.
    defaults["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(math.ceil(assignment.grace_seconds) + 5)
    # An inherited interface name overrides our default. An inherited port is stale, and must not.
    variables = defaults | variables | explicit | gang
    if assignment.spec.tree and "PYTHONPATH" in variables:  # entries that point into the snapshot
        entries = variables["PYTHONPATH"].split(os.pathsep)
        variables["PYTHONPATH"] = os.pathsep.join(os.path.join(workdir, entry) for entry in entries)
    if (tree := assignment.spec.tree) and tree.origin:
        variables[ORIGIN_VARIABLE] = tree.origin
        variables[TREE_VARIABLE] = os.path.join(os.path.dirname(checkpoint_dir), "work")
    if element := assignment.spec.element:
        variables["MLSCHED_ARRAY_ID"] = ids.array_of(ids.split_task_key(assignment.key)[0])
        variables["MLSCHED_ARRAY_INDEX"] = str(element.index)
    if task.spec.earlier:
        variables |= _earlier_variables(task.spec, Path(checkpoint_dir).parents[1])
    if allows := _allows(assignment.spec):
        variables[ALLOWS_VARIABLE] = allows
    return variables | {
        "PWD": workdir,
        "PYTHONPATH": python_path(variables.get("PYTHONPATH"), library, workdir),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "MLSCHED_JOB_ID": ids.split_task_key(assignment.key)[0],
        "MLSCHED_NODE": node,
        "MLSCHED_ATTEMPT": str(assignment.attempt),
        "MLSCHED_CHECKPOINT_DIR": checkpoint_dir,
        CONTROL_VARIABLE: control_dir,
    }
