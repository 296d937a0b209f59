"""`nodes`."""

from typing import Any

from mlsched.cli.parser import Parser
from mlsched.cli.terminal import print_json, print_table, say
from mlsched.client.session import Session
from mlsched.client.views import node_view
from mlsched.model.wording import size


def nodes(parser: Parser) -> None:
    arguments = parser.read()
    views = [node_view(node) for node in Session(arguments.url).overview().nodes.values()]
    if arguments.json:
        print_json(views)
        return
    if not views:
        say("no nodes; start one with `mlsched node`")
        return
    print_table(
        ("NODE", "STATE", "JOBS", "CORES", "GPUS", "BOOKED MEM", "CPU", "NOTE"),
        map(_node_row, views),
    )
    if gpus := [_gpu_row(view["name"], device) for view in views for device in view["devices"]]:
        print()
        print_table(("NODE", "GPU", "NAME", "MEMORY", "BUSY", "NOTE"), gpus)


def _node_row(view: dict[str, Any]) -> list[object]:
    booked = view["booked"]
    notes = ["oversubscribed"] * view["oversubscribed"] + [
        f"{k}={v}" for k, v in view["labels"].items()
    ]
    return [
        view["name"],
        view["state"],
        booked["tasks"],
        f"{booked['cpus']}/{view['cpus']}",
        f"{booked['gpus']}/{view['gpus']}",
        f"{size(booked['mem_mib'])}/{size(view['mem_mib'])}",
        f"{view['cpu_percent']:.0f}%",
        " ".join(notes),
    ]


def _stranger(process: dict[str, Any]) -> str:
    who = f"{process['user']}'s {process['command']}" if process["user"] else "an unknown process"
    return f"{who} (pid {process['pid']})" if process["pid"] else who


def _gpu_row(node: str, device: dict[str, Any]) -> list[object]:
    strangers = ", ".join(map(_stranger, device["foreign"]))
    return [
        node,
        device["index"],
        device["name"],
        f"{size(device['used_mib'])}/{size(device['mem_mib'])}" if device["mem_mib"] else None,
        None if device["percent"] is None else f"{device['percent']}%",
        device["error"] or (strangers and f"in use outside the queue by {strangers}"),
    ]
