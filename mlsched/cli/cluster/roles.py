"""`scheduler`, `node`, `flower` and `web`: one role in the foreground."""

import re
from argparse import Namespace
from pathlib import Path

from mlsched.cli.cluster.up import add_node_options, overrides
from mlsched.cli.extras import need_linux
from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import say
from mlsched.cli.tls_options import add_tls_options, choose_certificate
from mlsched.errors import BadInput
from mlsched.local import roles
from mlsched.local.config import load_settings
from mlsched.local.finding import find_url, read_password
from mlsched.local.home import Home
from mlsched.model import ids, values
from mlsched.model.settings import Settings


def _add_daemon_options(parser: Parser) -> None:
    parser.add_settings()
    parser.add_argument(
        "--health-file",
        type=Path,
        metavar="FILE",
        help="touch this file every few seconds while all is well",
    )


def scheduler(parser: Parser) -> None:
    _add_daemon_options(parser)
    arguments = parser.read(json=False)
    need_linux()
    settings = load_settings(Home.find(), arguments.set)
    roles.run_scheduler(find_url(arguments.url), settings, arguments.health_file)


def _share(value: object) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,4})/([0-9]{1,4})", str(value))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError("expected I/N, such as 1/2")
    return int(match[1]) - 1, int(match[2])


def add_own_node_options(parser: Parser) -> None:
    parser.add_argument("--name", help="the node's name (default: its credential's or host's)")
    add_node_options(parser)
    parser.add_argument(
        "--label",
        action="append",
        default=[],
        metavar="K=V",
        help="a label for --require to match; may be repeated",
    )
    division = parser.add_mutually_exclusive_group()
    division.add_argument(
        "--share",
        type=checked(_share),
        default=(0, 1),
        metavar="I/N",
        help="take part I of N of this machine",
    )
    division.add_argument(
        "--replica",
        action="store_true",
        help="divide the machine with the other replicas of this home, and number the name",
    )
    _add_daemon_options(parser)


def read_node_options(arguments: Namespace) -> roles.NodeOptions:
    try:
        labels = values.pairs(arguments.label)
    except ValueError as error:
        raise BadInput(f"--label: {error}") from None
    name = arguments.name and ids.check_name(arguments.name, "node")
    return roles.NodeOptions(
        name, arguments.cpus, arguments.gpus, labels, arguments.share, arguments.replica
    )


def node(parser: Parser) -> None:
    add_own_node_options(parser)
    arguments = parser.read(json=False)
    need_linux()
    options = read_node_options(arguments)
    settings = load_settings(Home.find(), overrides(arguments))
    roles.run_node(find_url(arguments.url), settings, options, arguments.health_file)


def _add_address(parser: Parser, port: int) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="where to listen (default 127.0.0.1)")
    parser.add_argument(
        "--port",
        type=checked(values.whole(1, 65535)),
        default=port,
        help=f"the port (default {port})",
    )


def flower(parser: Parser) -> None:
    _add_address(parser, Settings().flower_port)
    parser.add_argument(
        "--password-file", metavar="FILE", help="ask for this password, with the user name mlsched"
    )
    arguments = parser.read(json=False)
    password = read_password(arguments.password_file) if arguments.password_file else None
    from mlsched.web.flower import run

    run(find_url(arguments.url), arguments.host, arguments.port, password)


def web(parser: Parser) -> None:
    _add_address(parser, Settings().web_port)
    parser.add_argument(
        "--login", action="store_true", help="ask for a login on loopback too, as behind a proxy"
    )
    add_tls_options(parser)
    arguments = parser.read(json=False)
    from mlsched.local import certificates, tls
    from mlsched.web.server import run

    def own_certificate() -> str:
        (home := Home.find()).create()
        say(f"its certificate is self-signed, with the SHA-256 {tls.fingerprint(home)}")
        return tls.certificate(home).read_text()

    pem = choose_certificate(arguments, arguments.host, own_certificate)
    context = certificates.server_context(pem) if pem else None
    run(find_url(arguments.url), arguments.host, arguments.port, arguments.login, context)
