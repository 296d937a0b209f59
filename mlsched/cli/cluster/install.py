"""`install head` and `install node`: `up` and `node` under systemd."""

import time
from collections.abc import Callable

from mlsched.api import admin
from mlsched.cli.cluster.roles import add_own_node_options, read_node_options
from mlsched.cli.cluster.up import add_up_options, announce, overrides, read_up_options
from mlsched.cli.parser import Parser, run_command
from mlsched.cli.terminal import say
from mlsched.errors import BadInput
from mlsched.local import control, listening, systemd
from mlsched.local.config import load_settings
from mlsched.local.finding import given_url
from mlsched.local.locks import is_locked
from mlsched.registry import SUBCOMMANDS

_LISTEN = "0.0.0.0:6380"


def install(parser: Parser) -> int:
    parser.add_argument("role", choices=("head", "node"), help="each has a --help of its own")
    role, *rest = parser.arguments or [""]
    if ("install", role) not in SUBCOMMANDS:
        parser.read(url=False, json=False)
        parser.error("the role must come first")
    module, summary = SUBCOMMANDS["install", role]
    return run_command(Parser(f"install {role}", summary, rest), module)


def head(parser: Parser) -> None:
    add_up_options(parser)
    arguments = parser.read(url=False, json=False)
    systemd.require()
    arguments.url = url = given_url(None) or systemd.earlier_url(systemd.HEAD)
    if not (url or arguments.listen):
        parser.arguments.append(f"--listen={_LISTEN}")
        arguments.listen = listening.parse(_LISTEN)
    home = systemd.home_of(systemd.HEAD)
    options = read_up_options(arguments, home)
    load_settings(home, options.overrides)
    unit = systemd.install(systemd.HEAD, home, ["up", *parser.arguments], url)
    control.stop(home)  # a cluster that was started by hand; its jobs carry on
    _start(systemd.HEAD, lambda: control.is_ready(home, options))
    say(f"installed {unit}")
    announce(home, options, "mlsched is up", as_json=False, invite=True)


def node(parser: Parser) -> None:
    add_own_node_options(parser)
    arguments = parser.read(url=False, json=False)
    read_node_options(arguments)
    systemd.require()
    home = systemd.home_of(systemd.NODE)
    load_settings(home, overrides(arguments))
    if not (url := given_url(None) or systemd.earlier_url(systemd.NODE)):
        raise BadInput("set MLSCHED_URL to the join URL, which `mlsched install head` prints")
    admin.check_reachable(url)
    unit = systemd.install(systemd.NODE, home, ["node", *parser.arguments], url)

    def running() -> set[str]:
        return {lock.parent.name for lock in home.path.glob("nodes/*/lock") if is_locked(lock)}

    others = running()
    _start(systemd.NODE, lambda: bool(running() - others))
    say(f"installed {unit}; node {', '.join(running() - others)} has joined")


def _start(name: str, is_ready: Callable[[], bool]) -> None:
    run = systemd.start(name)
    while not is_ready():
        systemd.check_running(name, run)
        time.sleep(1)
