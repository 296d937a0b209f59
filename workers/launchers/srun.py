"""`srun` in a batch script: run a command once for each task, on the job's own workers."""

import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import local, steps

_LETTERS = {
    "n": "ntasks",
    "N": "nodes",
    "w": "nodelist",
    "K": "kill-on-bad-exit",
    "r": "relative",
    "D": "chdir",
}
_SWITCH_LETTERS = "KklOQsuvXZE"
_SWITCHES = (
    *("exclusive", "exact", "overlap", "unbuffered", "label", "kill-on-bad-exit", "verbose"),
    *("quiet", "overcommit", "oversubscribe", "pty", "whole", "no-kill", "preserve-env"),
)
#: Unsupported options that get a warning, since they would change what the command does.
_WARNED_ABOUT = {"mpi", "output", "o", "error", "e", "input", "i", "multi-prog"}


def _parse(words: list[str]) -> tuple[dict[str, str], list[str]]:
    options = {}
    while words and words[0].startswith("-"):
        word, words = words[0], words[1:]
        if word == "--":
            break
        if word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            is_whole = bool(has_value) or name in (*_SWITCHES, "multi-prog")
        else:
            name, value = _LETTERS.get(word[1:2], word[1:2]), word[2:]
            is_whole = bool(value) or word[1:] in _SWITCH_LETTERS
        if not is_whole and words:
            value, words = words[0], words[1:]
        options[name] = value
        if name in _WARNED_ABOUT and value.lower() not in ("all", "none"):
            print(f"srun: mlsched ignores {word}", file=sys.stderr)
    if not words:
        raise OSError("srun: no command to run")
    return options, words


def _number(options: dict[str, str], name: str, default: object = 0) -> int:
    text = options.get(name, str(default)).partition("-")[0].rpartition(":")[2]
    if not (text.isdecimal() and len(text) < 7):
        raise OSError(f"srun: --{name}: expected a number, not {text!r}")
    return int(text)


def _tasks_by_worker(options: dict[str, str]) -> dict[int, int]:
    """How many tasks each worker is to run."""
    variables = os.environ
    hosts = variables["SLURM_JOB_NODELIST"].split(",")
    wanted = options["nodelist"].split(",") if "nodelist" in options else hosts
    workers = [w for w, host in enumerate(hosts) if host in wanted][_number(options, "relative") :]
    nodes = _number(options, "nodes", min(len(workers), len(wanted)))
    if not 0 < nodes <= len(workers):
        raise OSError(f"srun: the job's nodes are {', '.join(hosts)}")
    per_node = _number(options, "ntasks-per-node")
    usual = -(-int(variables.get("SLURM_NTASKS", len(hosts))) * nodes // len(hosts))
    tasks = _number(options, "ntasks", per_node * nodes or usual) or 1
    return dict(zip(workers, steps.spread(tasks, min(nodes, tasks)), strict=False))


class _Step:
    def __init__(self) -> None:
        self._statuses: queue.Queue[int] = queue.Queue()
        self._stoppers: list[Callable[[], None]] = []

    def start_here(self, order: dict[str, Any]) -> None:
        variables = steps.task_variables(order["env"], order["rank"], order["place"], order["gpus"])
        stdin = subprocess.DEVNULL if order["rank"] else None
        process = local.spawn(order["command"], env=variables, stdin=stdin)
        self._watch(lambda: local.status_of(process), process.terminate)

    def start_on(self, worker: int, order: dict[str, Any]) -> None:
        link = steps.connect(worker)
        link.send(order)

        def copy_output() -> int:
            with suppress(OSError, EOFError):
                while (message := link.receive())[0]:
                    local.write_all(message[0], message[1].encode("latin-1"))
                return int(message[1])
            return 1

        self._watch(copy_output, lambda: link.send("stop"))

    def _watch(self, wait: Callable[[], int], stop: Callable[[], None]) -> None:
        self._stoppers.append(stop)
        threading.Thread(target=lambda: self._statuses.put(wait()), daemon=True).start()

    def stop(self, *_: object) -> None:
        for stop in self._stoppers:
            with suppress(OSError):
                stop()

    def wait(self, stops_on_failure: bool) -> int:
        worst = 0
        for _ in self._stoppers:
            status = self._statuses.get()
            if status and stops_on_failure and not worst:
                self.stop()
            worst = worst if worst and stops_on_failure else max(worst, status)
        return worst


def main(arguments: list[str]) -> int:
    options, command = _parse(arguments)
    counts, step = _tasks_by_worker(options), _Step()
    tasks, nodes = str(sum(counts.values())), str(len(counts))
    os.chdir(options.get("chdir", "."))
    exports = (word.partition("=") for word in options.get("export", "").split(","))
    os.environ.update((name, value) for name, equals, value in exports if name and equals)
    common = dict(os.environ, SLURM_STEP_NUM_NODES=nodes, SLURM_NNODES=nodes)
    common |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), tasks)
    common |= {"SLURM_NTASKS_PER_NODE": str(max(counts.values()))}
    common |= {"SLURM_STEP_NODELIST": common["SLURM_JOB_NODELIST"]}
    gpus = _number(options, "gpus-per-task", common.get("SLURM_GPUS_PER_TASK", 0))
    request = {"command": command, "env": common, "cwd": os.getcwd(), "gpus": gpus}
    places = [(worker, place) for worker, count in counts.items() for place in range(count)]
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, step.stop)
    try:
        for rank, (worker, place) in enumerate(places):
            order = {**request, "rank": rank, "place": place}
            step.start_on(worker, order) if worker else step.start_here(order)
    except OSError:
        step.stop()
        raise
    return step.wait(options.get("kill-on-bad-exit", "0") != "0")
