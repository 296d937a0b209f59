"""`up`, `down`, `restart` and `info`."""

import os
import signal
import sys
from argparse import Namespace
from typing import Any

from msgspec.structs import replace

import mlsched
from mlsched.api import admin
from mlsched.api.session import Session
from mlsched.cli.extras import need_linux
from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import print_json, print_table, say
from mlsched.errors import BadInput
from mlsched.local import control, listening
from mlsched.local.finding import given_url, host_name
from mlsched.local.home import Home
from mlsched.local.shutdown import shut_down
from mlsched.local.up_options import UpOptions
from mlsched.model import values
from mlsched.model.urls import public_url
from mlsched.scheduling.reasons import describe_node


def overrides(arguments: Namespace) -> tuple[str, ...]:
    """Return the values of `--set`, and of the flags that stand for settings."""
    owner = [f"owner={arguments.owner}"] if arguments.owner else []
    return (*arguments.set, *owner, *["trust_all=true"] * arguments.trust_all)


def add_node_options(parser: Parser) -> None:
    whose = parser.add_mutually_exclusive_group()
    whose.add_argument("--owner", metavar="USER", help="take only this user's jobs")
    whose.add_argument(
        "--trust-all",
        action="store_true",
        help="if not root: take everyone's jobs, all as this account",
    )
    parser.add_argument(
        "--cpus",
        type=checked(values.whole(1, 4096)),
        metavar="N",
        help="declare this many cores per node",
    )
    parser.add_argument(
        "--gpus",
        type=checked(values.whole(0, 256)),
        metavar="N",
        help="declare this many GPUs per node",
    )


def add_up_options(parser: Parser) -> None:
    parser.add_argument(
        "--nodes",
        type=checked(values.whole(0, 64)),
        default=1,
        metavar="N",
        help="divide the machine into this many nodes (default 1)",
    )
    add_node_options(parser)
    parser.add_argument(
        "--listen",
        type=checked(listening.parse),
        metavar="HOST:PORT",
        help="let other machines and accounts connect, with credentials",
    )
    parser.add_argument("--no-tls", action="store_true", help="with --listen: do not encrypt")
    parser.add_argument("--flower", action="store_true", help="start Flower too, on loopback")
    parser.add_argument("--web", action="store_true", help="start the dashboard too, on loopback")
    parser.add_settings()


def read_up_options(arguments: Namespace, home: Home) -> UpOptions:
    host = host_name()
    options = UpOptions(
        nodes=tuple(host if n == 1 else f"{host}-{n}" for n in range(1, arguments.nodes + 1)),
        cpus=arguments.cpus,
        gpus=arguments.gpus,
        flower=arguments.flower,
        web=arguments.web,
        listen=arguments.listen,
        overrides=overrides(arguments),
        url=given_url(arguments.url),
    )
    if options.listen and options.url:
        raise BadInput("--listen is for the Redis that `up` starts, and MLSCHED_URL names another")
    return replace(options, own_tls=listening.needs_own_tls(home, options, arguments.no_tls))


def up(parser: Parser) -> int:
    parser.add_argument("-d", "--detach", action="store_true", help="return once jobs can run")
    add_up_options(parser)
    arguments = parser.read()
    need_linux()
    options = read_up_options(arguments, home := Home.find())
    manager = control.start(home, options, say, to_files=arguments.detach, detach=arguments.detach)
    announce(
        home,
        options,
        "mlsched is up" if manager else "mlsched was up already",
        arguments.json,
        invite=True,
    )
    if manager is None or arguments.detach:
        return 0
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: manager.terminate())
    status = manager.wait()
    say("mlsched is down; jobs that were running carry on, and the next `up` takes them back")
    return 1 if status else 0


def announce(home: Home, options: UpOptions, headline: str, as_json: bool, *, invite: bool) -> None:
    session = Session(options.url or (control.running(home) or {}).get("url"))
    about = _describe(session, home)
    say(f"{headline}, with its data in {home.path}")
    for name, node in session.overview().nodes.items():
        if name in options.nodes:
            say(
                f"  node {name}: {describe_node(node.spec)}"
                + ", oversubscribed" * node.spec.oversubscribed
            )
    if about["web_url"]:
        say(f"  dashboard: {about['web_url']}")
    if about["flower_url"]:
        say(f"  Flower: {about['flower_url']}")
    if invite := invite and options.listen is not None:
        about["join_command"] = admin.invite_nodes(session, home, options)
        say("to add a machine, run this on it (the URL is a secret):")
    if as_json:
        print_json(about)
    elif invite and "JOURNAL_STREAM" in os.environ and not sys.stdout.isatty():
        say("  it is kept out of the journal; repeat the command in a terminal to see it")
    elif invite:
        print(about["join_command"])
    sys.stdout.flush()
    session.close()


def down(parser: Parser) -> None:
    parser.add_argument("--cancel", action="store_true", help="cancel running jobs first")
    arguments = parser.read(url=False)
    home = Home.find()
    cancelled = shut_down(home, arguments.cancel, say)
    say(f"no cluster was running from {home.path}" if cancelled is None else "mlsched is down")
    if arguments.json:
        print_json({"stopped": cancelled is not None, "cancelled": cancelled or []})


def restart(parser: Parser) -> None:
    arguments = parser.read(url=False)
    home = Home.find()
    announce(
        home, control.restart(home, say), "mlsched has restarted", arguments.json, invite=False
    )


def _describe(session: Session, home: Home) -> dict[str, Any]:
    cluster, state = session.overview(), control.running(home) or {}
    if state.get("url") != session.url:
        state = {}
    return {
        "version": cluster.version or mlsched.__version__,
        "policy": cluster.settings.policy,
        "policy_error": cluster.policy_error,
        "scheduler_running": cluster.scheduler_running,
        "set_aside": admin.rejected_events(session),
        "url": public_url(session.url),
        "user": session.user,
        "home": str(home.path) if state else None,
        "processes": [
            {"role": c["role"], "pid": c["pid"]} for c in state.get("children", ()) if c["pid"]
        ],
        "flower_url": state.get("flower_url"),
        "web_url": state.get("web_url"),
    }


def info(parser: Parser) -> None:
    arguments = parser.read()
    about = _describe(Session(arguments.url), Home.find())
    if arguments.json:
        print_json(about)
        return
    about["processes"] = ", ".join(f"{each['role']} {each['pid']}" for each in about["processes"])
    problems = [("set_aside", problem) for problem in about.pop("set_aside")[:10]]
    print_table(None, [row for row in about.items() if row[1] not in (None, "")] + problems)
