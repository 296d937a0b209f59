"""`nodes`, `drain`, `resume` and `forget`."""

from argparse import Namespace
from typing import Any

from mlsched.api import admin
from mlsched.api.nodes import gpu_types, node_view, node_views
from mlsched.api.session import Session
from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import UNANSWERED, clock, print_json, print_table, say
from mlsched.errors import BadInput
from mlsched.model import events, values, wording
from mlsched.model.node import Node, NodeState
from mlsched.model.wording import size


def nodes(parser: Parser) -> None:
    arguments = parser.read()
    views = node_views(Session(arguments.url).overview())
    if arguments.json:
        print_json(views)
        return
    if not views:
        say("no nodes; start one with `mlsched node`")
        return
    print_table(
        ("NODE", "STATE", "JOBS", "CORES", "GPUS", "BOOKED MEM", "CPU", "DISK FREE", "NOTE"),
        map(_node_row, views),
    )
    if gpus := [_gpu_row(view["name"], device) for view in views for device in view["devices"]]:
        print()
        print_table(("NODE", "GPU", "NAME", "CAPABILITY", "WEIGHT", "MEMORY", "BUSY", "NOTE"), gpus)


def drain(parser: Parser) -> None:
    parser.add_argument(
        "--reason",
        type=checked(values.text(200)),
        default="drained by an admin",
        help="the reason that `mlsched nodes` shows",
    )
    arguments, session, node = _read_node(parser)
    running = wording.count(node.booked.tasks, "running job")
    _send(
        session,
        arguments,
        events.NodeDrained(arguments.node, arguments.reason),
        f"takes no new jobs, and has {running}; those that allow it will move",
    )


def resume(parser: Parser) -> None:
    arguments, session, _ = _read_node(parser)
    _send(session, arguments, events.NodeDrained(arguments.node, None), "is open to jobs")


def forget(parser: Parser) -> None:
    arguments, session, node = _read_node(parser)
    if node.state is NodeState.UP:
        raise BadInput(f"{arguments.node} is up; drain it, stop its node, and then forget it")
    lost = wording.count(node.booked.tasks - len(node.stale), "job")
    _send(
        session,
        arguments,
        events.NodeForgotten(arguments.node),
        f"is forgotten, and {lost} on it given up",
    )


def _read_node(parser: Parser) -> tuple[Namespace, Session, Node]:
    parser.add_argument("node", metavar="NODE", help="the node's name")
    arguments = parser.read()
    session = Session(arguments.url)
    session.require_admin(parser.prog)
    known = session.overview().nodes
    if arguments.node not in known:
        hint = values.suggest(arguments.node, known) if known else "none has joined"
        raise BadInput(f"no node {wording.excerpt(arguments.node)}; {hint}")
    return arguments, session, known[arguments.node]


def _send(session: Session, arguments: Namespace, event: events.AdminEvent, effect: str) -> None:
    say(f"{arguments.node} {effect}" if admin.send(session, event) else UNANSWERED)
    if arguments.json:
        cluster = session.overview()
        node = cluster.nodes.get(arguments.node)
        print_json(
            node_view(node, cluster, gpu_types(cluster))
            if node
            else {"name": arguments.node, "state": "forgotten"}
        )


def _node_row(view: dict[str, Any]) -> list[object]:
    booked, ways = view["booked"], sum(cache["ways"] for cache in view["caches"])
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
        None if view["storage_free_mib"] is None else size(view["storage_free_mib"]),
        "; ".join(
            filter(
                None,
                [
                    view["reason"],
                    view["overloaded"] and f"overloaded: {', '.join(view['overloaded'])}",
                    booked["ways"] and f"{booked['ways']} of {ways} cache ways booked",
                    *map(_describe_booking, view["bookings"][:1]),
                    view["owner"] and f"only for {view['owner']}",
                    " ".join(notes),
                ],
            )
        ),
    ]


def _describe_booking(booking: dict[str, Any]) -> str:
    span = f"from {clock(booking['start_at'])} until {clock(booking['end_at'])}"
    return f"booked for {booking['user'] or 'maintenance'} {span}"


def _describe_foreign(process: dict[str, Any]) -> str:
    who = f"{process['user']}'s {process['command']}" if process["user"] else "an unknown process"
    return f"{who} (pid {process['pid']})" if process["pid"] else who


def _gpu_row(node: str, device: dict[str, Any]) -> list[object]:
    foreign = ", ".join(map(_describe_foreign, device["foreign"]))
    return [
        node,
        device["index"],
        device["name"],
        device["capability"],
        f"{device['weight']:g}",
        f"{size(device['used_mib'])}/{size(device['mem_mib'])}" if device["mem_mib"] else None,
        None if device["percent"] is None else f"{device['percent']}%",
        device["error"] or (foreign and f"in use outside the queue by {foreign}"),
    ]
