"""A job's graph of tasks, from the `tasks` of a job file."""

import json
from collections.abc import Mapping
from typing import Any

from mlsched.model import values, wording

MAX_TASKS = 4096
_KEYS = ("name", "command", "size", "sends", "server")


def parse_tasks(value: object) -> list[dict[str, Any]]:
    """Checks the tables, and gives each its `size` as a share and its `sends` by index, in MB."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError("expected a list of tasks, as JSON or in a job file") from None
    if not (isinstance(value, list | tuple) and 0 < len(value) <= MAX_TASKS):
        raise ValueError(f"expected a list of 1 to {MAX_TASKS} tasks")
    tasks = [_task(table, index) for index, table in enumerate(value)]
    indices = {task["name"]: index for index, task in enumerate(tasks)}
    if len(indices) < len(tasks):
        raise ValueError("two tasks have the same name")
    if tasks[0]["server"] or sorted(tasks, key=lambda task: task["server"]) != tasks:
        raise ValueError("list the workers first, and the servers after them")
    total = sum(task["size"] for task in tasks)
    for index, task in enumerate(tasks):
        for peer in task["sends"]:
            if peer not in indices:
                raise ValueError(
                    f"{task['name']} sends to {wording.excerpt(peer)}; "
                    + values.suggest(peer, indices)
                )
            if indices[peer] <= index:
                raise ValueError(f"{task['name']} sends to {peer}, so list {peer} after it")
        task["sends"] = {indices[peer]: mb for peer, mb in task["sends"].items()}
        task["size"] /= total
    return tasks


def _task(table: object, index: int) -> dict[str, Any]:
    if not isinstance(table, Mapping):
        raise ValueError(f"task {index}: expected a table with {', '.join(_KEYS)}")
    given = {values.key_name(key): item for key, item in table.items()}
    key = "name"
    try:
        for key in given.keys() - set(_KEYS):
            raise ValueError(f"unknown key; {values.suggest(key, _KEYS)}")
        name = values.text(64)(given.get(key := "name", str(index)))
        size = values.exact_size_mib(given.get(key := "size", 1))
        server = values.boolean(given.get(key := "server", False))
        peers = values.pairs(given.get(key := "sends", {}))
        sends = {peer: values.exact_size_mib(mb) for peer, mb in peers.items()}
    except ValueError as error:
        raise ValueError(f"task {index}, {key}: {error}") from None
    return {
        "name": name,
        "command": given.get("command"),
        "size": size,
        "sends": sends,
        "server": server,
    }
