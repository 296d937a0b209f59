"""What the options of a batch script mean here. Each of Slurm's nodes becomes a worker."""

import math
import os
import re
import socket
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from mlsched.errors import BadInput
from mlsched.model import values
from mlsched.model.environment import SCRIPT_VARIABLE
from mlsched.model.ids import SLURM_MARK
from mlsched.model.spec import BatchScript
from mlsched.slurm.reading import Directive, read_script
from mlsched.spec.arrays import parse_selection
from mlsched.spec.graph import MAX_TASKS

T = TypeVar("T")

_NAMES = (
    *("job-name", "time", "nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task"),
    *("cpus-per-gpu", "mem", "mem-per-cpu", "mem-per-gpu", "gres", "gpus", "gpus-per-node"),
    *("gpus-per-task", "array", "dependency", "output", "error", "open-mode", "chdir", "export"),
    *("hold", "no-requeue"),
)
_CONDITIONS: dict[str, Literal["any", "failure"] | None] = {
    "afterok": None,
    "afterany": "any",
    "afternotok": "failure",
    "after": "any",
    "aftercorr": None,
}
_STRICTER = {"after": "waits for the end, not the start", "aftercorr": "waits for the whole array"}
_TIME = re.compile(r"(?:(\d{1,4})-)?(\d{1,9})(?::(\d{1,9}))?(?::(\d{1,9}))?")
_count = values.whole(1, 100_000)


class Translation(NamedTuple):
    options: dict[str, Any]
    #: Spec fields that have no option.
    fields: dict[str, Any]
    #: Whether the job waits for its owner's other jobs of the same name.
    singleton: bool
    #: What is ignored or differs, for the user to read.
    notes: list[str]


def translate(path: Path) -> Translation:
    return _Translator(path).run()


def _seconds(text: object) -> int | None:
    if str(text).lower() in ("unlimited", "infinite", "-1"):
        return None
    if not (match := _TIME.fullmatch(str(text))):
        raise ValueError("expected MINUTES, MM:SS, HH:MM:SS or DAYS-HH[:MM[:SS]]")
    parts = [int(part) for part in match.groups()[1:] if part]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    total = int(match[1] or 0) * 86400 + sum(p * u for p, u in zip(parts, units, strict=False))
    return int(values.seconds(total)) or None


def _size(text: object) -> float | None:
    """Parse a size in MiB. Slurm's 0, for all the memory, becomes None, for no limit."""
    return None if re.fullmatch(r"0+[a-zA-Z]*", str(text)) else values.exact_size_mib(text)


def _ignored(given: Directive) -> str:
    close = get_close_matches(given.name, _NAMES, n=1, cutoff=0.9)
    hint = f"; did you mean --{close[0]}?" if close else ""
    return f"ignored on line {given.line}: {given.text}{hint}"


class _Translator:
    def __init__(self, path: Path) -> None:
        self._path, self._script = path, read_script(path, _NAMES)
        self._given = {each.name: each for each in self._script.directives}
        variables = {SCRIPT_VARIABLE: self._script.text, "SLURM_SUBMIT_HOST": socket.gethostname()}
        self._options: dict[str, Any] = {"env": variables}
        self._notes = [
            _ignored(each) for each in self._script.directives if each.name not in _NAMES
        ]

    def _value(self, name: str, parse: Callable[[str], T]) -> T | None:
        if (given := self._given.get(name)) is None:
            return None
        try:
            return parse(given.value)
        except ValueError as error:
            raise BadInput(f"{self._path}, line {given.line}: {given.text}: {error}") from None

    def _note(self, given: Directive, remark: str) -> None:
        self._notes.append(f"line {given.line}, {given.text}: {remark}")

    def run(self) -> Translation:
        options, pattern = self._options, values.text(4096)
        tasks, cpus_per_task, gpus_per_task = self._resources()
        options["name"] = self._value("job-name", values.text(200)) or self._path.name[:200]
        options["time"] = self._value("time", _seconds)
        options["array"] = self._value("array", lambda text: parse_selection(text) and text)
        options["hold"] = "hold" in self._given
        options["preemptible"] = False if "no-requeue" in self._given else None
        if folder := self._value("chdir", pattern):
            options["cwd"], options["env"]["SLURM_SUBMIT_DIR"] = folder, os.getcwd()
        self._value("export", self._export)
        conditions = self._value("dependency", self._dependencies) or {}
        singleton = conditions.pop("singleton", None) is not None
        options["after"] = list(conditions) or None
        script = BatchScript(
            tasks,
            cpus_per_task,
            gpus_per_task,
            self._value("output", pattern),
            self._value("error", pattern),
            self._value("open-mode", values.choice("append", "truncate")) == "append",
            counts_tasks=any(name.startswith("ntasks") for name in self._given)
            or {"gpus", "gpus-per-task"} <= self._given.keys(),
        )
        self._notes += (
            f"ignored on line {each.line}, as it follows a command: {each.text}"
            for each in self._script.late
        )
        fields = {"script": script, "conditions": {j: c for j, c in conditions.items() if c}}
        given = {name: value for name, value in options.items() if value is not None}
        return Translation(given, fields, singleton, self._notes)

    def _gpus(self, name: str) -> int | None:
        def parse(text: str) -> int | None:
            counts = []
            for part in text.split(","):
                words = part.removeprefix("gres/").removeprefix("gres:").split(":")
                if name == "gres" and words.pop(0).lower() != "gpu":
                    self._note(self._given[name], f"{part} is ignored")
                    continue
                has_count = words and (len(words) > 1 or not words[-1][:1].isalpha())
                counts.append(values.whole(0, 100_000)(words.pop()) if has_count else 1)
                if words:
                    hint = f"the type {words[0]} is ignored; choose nodes with --require"
                    self._note(self._given[name], hint)
            return sum(counts) if counts else None

        return self._value(name, parse)

    def _resources(self) -> tuple[int, int | None, int | None]:
        """Returns the number of tasks, and the cores and GPUs of each where those are given."""
        value, options = self._value, self._options
        nodes = value("nodes", lambda text: values.whole(1, MAX_TASKS)(text.partition("-")[0]))
        tasks, per_node = value("ntasks", _count), value("ntasks-per-node", _count)
        nodes = nodes or (math.ceil(tasks / per_node) if tasks and per_node else 1)
        gpus_per_task, total_gpus = self._gpus("gpus-per-task"), self._gpus("gpus")
        gpus = self._gpus("gres") or self._gpus("gpus-per-node") or 0
        gpus = gpus or math.ceil((total_gpus or 0) / nodes)
        if total_gpus and gpus_per_task:
            tasks = tasks or max(1, total_gpus // gpus_per_task)
        tasks = tasks or nodes * (per_node or gpus * (value("ntasks-per-gpu", _count) or 0) or 1)
        nodes = min(nodes, tasks)
        per_node = math.ceil(tasks / nodes)
        gpus = gpus or per_node * (gpus_per_task or 0)
        if total_gpus and gpus * nodes > total_gpus:
            self._note(self._given["gpus"], f"{gpus * nodes} are booked, as all nodes get the same")
        cpus_per_task = value("cpus-per-task", _count)
        cpus = gpus * (value("cpus-per-gpu", _count) or 0) or per_node * (cpus_per_task or 1)
        is_open = gpus and cpus == 1 and not self._given.keys() & {"cpus-per-task", "mem-per-cpu"}
        mem = (
            value("mem", _size)
            or cpus * (value("mem-per-cpu", _size) or 0)
            or gpus * (value("mem-per-gpu", _size) or 0)
        )
        options |= {"gpus": gpus, "cpus": None if is_open else cpus, "mem": math.ceil(mem) or None}
        options["workers"] = nodes if nodes > 1 else None
        return tasks, cpus_per_task, gpus_per_task

    def _export(self, text: str) -> None:
        words = text.split(",")
        if words[0].upper() != "ALL":
            self._options["node_env"] = True
        for word in words:
            name, equals, value = word.partition("=")
            if equals or (name in os.environ and name.upper() not in ("ALL", "NONE")):
                self._options["env"] |= values.pairs({name: value if equals else os.environ[name]})

    def _dependencies(self, text: str) -> dict[str, str | None]:
        conditions: dict[str, str | None] = {}
        for part in text.split(","):
            kind, *job_ids = part.split(":") if not part[:1].isdigit() else ("afterany", part)
            if (kind := kind.lower()) == "singleton":
                conditions[kind] = "any"
                continue
            if kind not in _CONDITIONS or not job_ids or re.search(r"[?+$]", part):
                raise ValueError(
                    "expected afterok, afterany or afternotok with :ID, or singleton; "
                    "delays, `?` and variables are not supported"
                )
            if kind in _STRICTER:
                self._note(self._given["dependency"], f"{kind} {_STRICTER[kind]}")
            # A bare number is a `slurm_id`, and Slurm's name for one job of an array is N_I.
            given = (re.sub(r"(?<=\d)_(?=\d+$)", ".", job) for job in job_ids)
            given = (
                SLURM_MARK + job if job[:1].isdigit() and "-" not in job else job for job in given
            )
            conditions |= dict.fromkeys(given, _CONDITIONS[kind])
        return conditions
