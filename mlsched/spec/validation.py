"""Checking that a job's spec is valid."""

import re
import shlex

from msgspec import json
from msgspec.structs import replace

from mlsched.errors import BadInput
from mlsched.model import arrays, values, wording
from mlsched.model.spec import MOST_COUNTERPARTS, JobSpec
from mlsched.registry import DRIVERS
from mlsched.spec import mpirun
from mlsched.spec.arrays import check_array
from mlsched.spec.graph import MAX_TASKS
from mlsched.spec.options import OPTIONS, parse_options

MAX_COMMAND_CHARACTERS = 256 * 1024
#: The limit on the total size of the specs of an array's jobs.
MAX_ARRAY_BYTES = 32 * 1024 * 1024
#: By option, the field of the spec that it fills.
FIELDS = {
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


def validate(spec: JobSpec) -> None:
    """Raise BadInput unless the spec is valid. The scheduler repeats the client's check."""
    parse_command(spec.command)
    parse_options({name: getattr(spec, field) for name, field in FIELDS.items()})
    if spec.deadline_at is not None and not 0 < spec.deadline_at < 1e12:
        raise BadInput("--deadline is out of range")
    if spec.begin_at is not None and not 0 < spec.begin_at < 1e12:
        raise BadInput("--begin is out of range")
    if spec.exclusive and spec.gpu_mem_mib:
        raise BadInput("--exclusive takes whole GPUs, so it cannot go with --gpu-mem")
    if list(spec.conditions.values()).count("same_index") > MOST_COUNTERPARTS:
        raise BadInput(f"aftercorr takes at most {MOST_COUNTERPARTS} arrays")
    if not all(re.fullmatch(r"\w{0,64}", digest) for digest in spec.blobs):
        raise BadInput("the environment or the snapshot has an invalid name")
    if spec.stop == "target" and spec.target is None:
        raise BadInput("--stop target needs --target VALUE")
    if spec.under_load == "target" and spec.target is None:
        raise BadInput("--under-load target needs --target VALUE")
    _validate_tasks(spec)
    _validate_array(spec)
    again = spec.preemptible or spec.retries
    if spec.pty and (spec.expands or spec.worker_range or spec.script or spec.driver or again):
        raise BadInput(
            "--pty is for one run of one command: not for arrays, --workers, batch scripts, "
            "--preemptible or --retries"
        )
    if spec.script and spec.script.is_attached and (spec.expands or again):
        raise BadInput(
            f"{spec.script.origin} runs its command once: no arrays, retries or preemption"
        )
    if spec.script and not 1 <= spec.script.tasks <= 100_000:
        raise BadInput("a batch script has from 1 to 100000 tasks")
    if spec.script and (spec.launcher or spec.graph or spec.servers or spec.is_elastic):
        raise BadInput("a batch script cannot go with --launcher, --servers, `tasks` or ranges")
    if spec.image and (spec.script or spec.launcher or spec.driver):
        raise BadInput("--image is for a command, and not for a batch script or --launcher")
    if spec.mounts and not spec.image:
        raise BadInput("--mount needs --image; without a container, a job sees every folder")
    if spec.launcher:
        _validate_launcher(spec)
    if spec.driver and spec.driver not in DRIVERS:
        raise BadInput(f"unknown driver {wording.excerpt(spec.driver)}")
    if spec.books_nothing and (spec.gpus or spec.cpus or spec.mem_mib or not spec.persistent):
        raise BadInput("only a service's proxy runs without hardware of its own")
    if spec.persistent and (spec.worker_range or spec.task_count > 1 or spec.preemptible):
        raise BadInput("a service is one task, and is not preemptible")
    if spec.gpu_mem_mib and not spec.gpus:
        raise BadInput("--gpu-mem books memory on a GPU, so it cannot go with --gpus 0")
    if spec.gpu_types and not spec.gpus:
        raise BadInput("--gpu-type chooses among GPUs, so it cannot go with --gpus 0")
    if spec.mix_gpus and spec.is_elastic:
        raise BadInput("a job with a range is sized for one type of GPU, so it cannot --mix-gpus")
    if spec.on_gpu_type is not None:
        raise BadInput("only the scheduler ties a job to one type of GPU; use --gpu-type")
    if spec.steps and spec.min_steps > spec.steps:
        raise BadInput(f"--min-steps {spec.min_steps} is more than --steps {spec.steps}")
    if spec.tree and "\0" in spec.tree.origin:
        raise BadInput("the snapshot's folder has an invalid name")
    if spec.tree and (
        spec.tree.subfolder.startswith("/") or ".." in spec.tree.subfolder.split("/")
    ):
        raise BadInput("the snapshot's folder lies outside the snapshot")


def _validate_array(spec: JobSpec) -> None:
    if spec.element or (spec.expands and spec.persistent):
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
        check_array(spec.expands)
    except ValueError as error:
        raise BadInput(f"--array: {error}") from None
    each = len(json.encode(replace(spec, expands=None, storages={}))) + len(
        json.encode(spec.expands.names)
    )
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
