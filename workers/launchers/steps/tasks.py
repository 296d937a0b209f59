"""The tasks of a step: each one's command, variables and devices."""

import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from mlsched.errors import BadInput
from mlsched.runtime.threads import THREAD_VARIABLES, THREADS_VARIABLE
from mlsched.slurm import hostlist, values
from mlsched.slurm.options import Options

from .allocation import Job
from .layout import Share, Wish
from .process import Order

#: What a task keeps of its job's variables, whatever `--export` says.
_ALWAYS = re.compile(r"(SLURMD?|MLSCHED)_.*|CUDA_DEVICE_ORDER|TMPDIR")


class Task(NamedTuple):
    rank: int
    worker: int
    order: Order


class Binding(NamedTuple):
    """Which of its step's GPUs on a node each task sees."""

    kind: str = "none"
    numbers: Sequence[int] = ()

    def choose(self, gpus: list[int], place: int) -> list[int]:
        if self.kind == "none" or not gpus:
            return gpus
        first, count = {
            "per_task": (place * self.numbers[0], self.numbers[0]),
            "single": (place // max(1, self.numbers[0]), 1),
            "map_gpu": (self.numbers[place % len(self.numbers)], 1),
        }[self.kind]
        return list(
            dict.fromkeys(gpus[(first + n) % len(gpus)] for n in range(min(count, len(gpus))))
        )


def _binding(text: str) -> Binding:
    kind, _, numbers = text.lower().removeprefix("verbose,").partition(":")
    if kind in ("none", "closest", "verbose"):
        return Binding()
    if kind not in ("per_task", "single", "map_gpu") or not re.fullmatch(r"\d+(,\d+)*", numbers):
        raise ValueError("expected none, closest, per_task:N, single:N or map_gpu:A,B")
    return Binding(kind, [int(number) for number in numbers.split(",")])


def _is_cyclic(text: str) -> bool:
    if (across_nodes := re.split("[:,]", text.lower())[0]) not in ("block", "cyclic", "*", "pack"):
        raise ValueError("expected block or cyclic")
    return across_nodes == "cyclic"


def _commands(options: Options, command: list[str], tasks: int) -> list[list[str]]:
    if "multi-prog" not in options:
        return [command] * tasks
    found: dict[int, list[str]] = {}
    try:
        with open(command[0], encoding="utf-8-sig") as file:
            lines = [shlex.split(line, comments=True) for line in file]
        for ranks, *words in filter(None, lines):
            listed = range(tasks) if ranks == "*" else map(int, hostlist.expand(f"[{ranks}]"))
            for offset, rank in enumerate(rank for rank in listed if rank not in found):
                filled = (w.replace("%t", str(rank)).replace("%o", str(offset)) for w in words)
                found[rank] = [*filled, *command[1:]] if words else []
    except (OSError, ValueError) as error:
        raise BadInput(f"--multi-prog {command[0]}: {error}") from None
    if missing := [rank for rank in range(tasks) if not found.get(rank)]:
        raise BadInput(f"--multi-prog {command[0]}: no program for task {missing[0]}")
    return [found[rank] for rank in range(tasks)]


class Blueprint:
    """All that can be checked before the step has its devices."""

    def __init__(self, options: Options, command: list[str], wish: Wish, job: Job) -> None:
        self._options, self._wish, self._job = options, wish, job
        self._commands = _commands(options, command, wish.tasks)
        self._is_cyclic = options.get("distribution", _is_cyclic)
        per_gpu = options.get("ntasks-per-gpu", values.count)
        implied = Binding("single", [per_gpu]) if per_gpu else Binding()
        implied = Binding("per_task", [wish.gpus_per_task]) if wish.gpus_per_task else implied
        self._binding = options.get("gpu-bind", _binding) or implied
        keeps_all, named = options.get("export", values.export) or (True, {})
        kept = {k: v for k, v in os.environ.items() if keeps_all or _ALWAYS.fullmatch(k)}
        self._variables = kept | named
        self._folder = os.path.abspath(options.text("chdir", "."))

    def tasks(self, number: int, shares: Sequence[Share]) -> list[Task]:
        seats = [(node, place) for node, s in enumerate(shares) for place in range(s.tasks)]
        seats.sort(key=lambda seat: seat[::-1] if self._is_cyclic else seat)
        ranks: list[list[int]] = [[] for _ in shares]
        for rank, (node, _) in enumerate(seats):
            ranks[node].append(rank)
        common, tasks = self._variables | self._of_step(number, shares), []
        for rank, (node, place) in enumerate(seats):
            share, worker = shares[node], self._job.workers[shares[node].worker]
            gpus = [worker.gpus[each] for each in self._binding.choose(share.gpus, place)]
            own = {
                "SLURM_PROCID": rank,
                "SLURM_LOCALID": place,
                "SLURM_NODEID": node,
                "SLURM_GTIDS": ",".join(map(str, ranks[node])),
                "SLURM_CPUS_ON_NODE": len(share.cores),
                "SLURM_GPUS_ON_NODE": len(share.gpus) or None,
                "SLURM_STEP_GPUS": ",".join(worker.gpus[each][1] for each in share.gpus) or None,
                "SLURMD_NODENAME": worker.node,
                "CUDA_VISIBLE_DEVICES": ",".join(name for name, _ in gpus),
            }
            variables = {k: str(v) for k, v in (common | own).items() if v is not None}
            order = Order(self._commands[rank], variables, self._folder, self._cores(share, place))
            tasks.append(Task(rank, share.worker, order))
        return tasks

    def _cores(self, share: Share, place: int) -> list[int]:
        """A task has cores to itself only if they divide evenly, as under Slurm."""
        each, binding = self._wish.cpus_per_task, self._options.text("cpu-bind").split(",")
        if share.tasks * each != len(share.cores) or {"no", "none"}.intersection(binding):
            return share.cores
        return share.cores[place * each : (place + 1) * each]

    def _of_step(self, number: int, shares: Sequence[Share]) -> dict[str, object]:
        wish, variables = self._wish, self._variables
        counts = hostlist.repeats(share.tasks for share in shares)
        hosts = (self._job.workers[share.worker].host for share in shares)
        given: dict[str, object] = {
            **dict.fromkeys(("STEP_ID", "STEPID"), number),
            **dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), wish.tasks),
            **dict.fromkeys(("NNODES", "STEP_NUM_NODES"), len(shares)),
            **dict.fromkeys(("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"), counts),
            "STEP_NODELIST": hostlist.compress(hosts),
            "LAUNCH_NODE_IPADDR": self._job.workers[0].address,
            "SRUN_COMM_HOST": self._job.workers[0].address,
        }
        if wish.per_node or "SLURM_NTASKS_PER_NODE" in variables:
            given["NTASKS_PER_NODE"] = max(share.tasks for share in shares)
        if "cpus-per-task" in self._options:
            given["CPUS_PER_TASK"] = wish.cpus_per_task
        found = {f"SLURM_{name}": value for name, value in given.items()}
        if wish.is_exact and (usual := variables.get(THREADS_VARIABLE)):
            ours = (n for n in (*THREAD_VARIABLES, THREADS_VARIABLE) if variables.get(n) == usual)
            found |= dict.fromkeys(ours, min(wish.cpus_per_task, len(os.sched_getaffinity(0))))
        return found
