"""The TLS options of the commands that serve HTTP. Off loopback, TLS is the default."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from mlsched.cli.parser import Parser
from mlsched.errors import BadInput
from mlsched.model.addresses import is_loopback


def add_tls_options(parser: Parser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--tls-cert",
        type=Path,
        metavar="FILE",
        help="the certificate, as PEM (default: a self-signed one, unless on loopback)",
    )
    choice.add_argument("--no-tls", action="store_true", help="serve plain HTTP on any address")
    parser.add_argument(
        "--tls-key", type=Path, metavar="FILE", help="its key (default: in --tls-cert)"
    )


def choose_certificate(arguments: Namespace, host: str, default: Callable[[], str]) -> str | None:
    """The certificate and key to serve with, as PEM. None means plain HTTP."""
    from mlsched.local import certificates

    if arguments.tls_cert:
        return certificates.read(arguments.tls_cert, arguments.tls_key)
    if arguments.tls_key:
        raise BadInput("--tls-key goes with --tls-cert")
    return None if arguments.no_tls or is_loopback(host) else default()
